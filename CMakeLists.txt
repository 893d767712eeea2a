# narrowfloat is Python, so there is nothing to compile. This gives LLVM users what they expect:
#
#   cmake -B build/cmake                    # against the MLIR wheels, in a venv of its own
#   cmake -B build/cmake -DMLIR_DIR=<llvm-build>/lib/cmake/mlir     # against your MLIR 22
#   cmake --build build/cmake --target check-narrow
#   cmake --build build/cmake && cmake --install build/cmake --prefix <prefix>
#   mlir-opt --irdl-file=<prefix>/share/narrowfloat/narrow.irdl.mlir in.mlir
cmake_minimum_required(VERSION 3.20)
project(narrowfloat LANGUAGES NONE)

set(CMAKE_INSTALL_DATADIR share CACHE PATH "Where the IRDL file goes, under the prefix")
set(MLIR_DIR "" CACHE PATH "lib/cmake/mlir of an MLIR 22 built with its Python bindings")
set(NARROW_MLIR_PYTHON_DIR "" CACHE PATH "The folder that holds that build's `mlir` package")

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

set(bindings "${NARROW_MLIR_PYTHON_DIR}")
if(MLIR_DIR AND NOT bindings)
  # An installed MLIR keeps them in the first place, a build tree in the second.
  find_path(bindings_found mlir/ir.py NO_CACHE NO_DEFAULT_PATH PATHS
    "${MLIR_DIR}/../../../python_packages/mlir_core"
    "${MLIR_DIR}/../../../tools/mlir/python_packages/mlir_core")
  set(bindings "${bindings_found}")
endif()
if((MLIR_DIR OR NARROW_MLIR_PYTHON_DIR) AND NOT EXISTS "${bindings}/mlir/ir.py")
  message(FATAL_ERROR "This MLIR has no Python bindings. Build it with "
    "-DMLIR_ENABLE_BINDINGS_PYTHON=ON, or name their folder in NARROW_MLIR_PYTHON_DIR.")
endif()

set(venv "${CMAKE_BINARY_DIR}/venv")
set(pip "${venv}/bin/python" -m pip install --quiet --disable-pip-version-check)
if(bindings)
  message(STATUS "Using the MLIR bindings in ${bindings}")
  # Everything that pyproject.toml requires but the MLIR wheels.
  execute_process(
    COMMAND "${Python3_EXECUTABLE}" -c [[
import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
needs = project["dependencies"] + project["optional-dependencies"]["test"]
print(*(each for each in needs if not each.startswith("xtc-")), sep=";", end="")]]
    WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}" OUTPUT_VARIABLE requirements COMMAND_ERROR_IS_FATAL ANY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
  set(install_package
    COMMAND ${pip} ${requirements}
    COMMAND ${pip} --no-deps --editable "${CMAKE_SOURCE_DIR}")
  set(environment "PYTHONPATH=${bindings}")
else()
  message(STATUS "Using the MLIR wheels")
  set(install_package COMMAND ${pip} --editable "${CMAKE_SOURCE_DIR}[test]")
endif()
set(in_venv "${CMAKE_COMMAND}" -E env ${environment})

add_custom_command(OUTPUT "${venv}/.installed"
  COMMAND "${Python3_EXECUTABLE}" -m venv "${venv}"
  ${install_package}
  COMMAND "${CMAKE_COMMAND}" -E touch "${venv}/.installed"
  DEPENDS pyproject.toml
  COMMENT "Installing narrowfloat into ${venv}" VERBATIM)
add_custom_target(narrow-venv DEPENDS "${venv}/.installed")

set(irdl "${CMAKE_BINARY_DIR}/narrow.irdl.mlir")
add_custom_command(OUTPUT "${irdl}"
  COMMAND ${in_venv} "${venv}/bin/narrow-opt" --print-irdl -o "${irdl}"
  DEPENDS dialect/definition.py narrow-venv
  COMMENT "Writing the narrow dialect's IRDL definition" VERBATIM)
add_custom_target(narrow-irdl ALL DEPENDS "${irdl}")
install(FILES "${irdl}" DESTINATION "${CMAKE_INSTALL_DATADIR}/narrowfloat")

add_custom_target(check-narrow
  COMMAND ${in_venv} "${venv}/bin/lit" -sv "${CMAKE_SOURCE_DIR}/test/lit"
    "--param=output=${CMAKE_BINARY_DIR}/test"
  DEPENDS narrow-venv
  COMMENT "Running the narrow regression tests" USES_TERMINAL VERBATIM)
