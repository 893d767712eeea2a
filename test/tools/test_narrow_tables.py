"""`narrow formats` and `narrow layout`."""

import re
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest


def rows(text):
    cells = (re.split(r"  +", line) for line in text.splitlines())
    return {label: rest for label, *rest in cells}


def test_formats_side_by_side(narrow):
    table = rows(narrow("formats").succeeded())
    assert table[""] == ["f8E4M3FNUZ", "f8E5M2FNUZ", "bf16", "f8E4M3FN", "f8E5M2"]
    assert table["largest"] == ["240", "57344", "3.38953e+38", "448", "57344"]
    assert table["NaN"] == ["0x80", "0x80", "±0x7F81-0x7FFF", "0x7F, 0xFF", "±0x7D-0x7F"]
    assert table["infinity"] == ["none", "none", "0x7F80, 0xFF80", "none", "0x7C, 0xFC"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("f8E4M3FNUZ", ml_dtypes.float8_e4m3fnuz),
        ("float8_e5m2", ml_dtypes.float8_e5m2),
        ("mine, 3, 4, 3, ieee", ml_dtypes.float8_e3m4),
    ],
)
def test_one_format_lists_its_values(narrow, name, dtype):
    listing = narrow("formats", name).succeeded().split("\n\n")[1]
    listed = dict(re.findall(r"0x(\w\w) +(\S+)", listing))
    values = [float(listed[f"{code:02X}"]) for code in range(256)]
    np.testing.assert_array_equal(values, np.arange(256, dtype="u1").view(dtype).astype("f4"))


def test_every_builtin_format(narrow):
    assert {"f4E2M1FN", "f64"} < set(rows(narrow("formats", "all").succeeded())[""])


@pytest.mark.parametrize(
    ("name", "phrase"),
    [("f8E4M3FNUX", "did you mean"), ("x,4,3", "exponent_bits"), ("x,9,9,1,fn", "16 bits")],
)
def test_a_bad_format(narrow, name, phrase):
    narrow("formats", name).failed_with(phrase)


def test_layout(narrow):
    instruction = "v_mfma_f32_32x32x16_fp8_fp8"
    assert "lane" in narrow("layout", instruction).succeeded()
    narrow("layout", instruction, "-o", "a.svg").succeeded()
    assert ElementTree.parse("a.svg").getroot().tag.endswith("svg")
    narrow("layout", "v_mfma_f32_1x1").failed_with("32x32x16")
