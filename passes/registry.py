"""Our passes by name, for pipeline text and `--help`."""

from narrowfloat.passes.base import Pass
from narrowfloat.passes.pipeline import Lower
from narrowfloat.passes.to_llvm import ToLlvm
from narrowfloat.passes.to_rocdl import ToRocdl

_STAGES = [type(stage) for target in ("gfx942", "x86-64") for stage in Lower(target).stages()]

PASSES: dict[str, type[Pass]] = {each.name: each for each in (Lower, *_STAGES, ToLlvm, ToRocdl)}
