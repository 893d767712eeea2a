"""Casts all 2^32 f32 inputs to the three main formats, and compares the bits with ml_dtypes."""

import sys

import numpy as np
from tqdm import tqdm

import narrowfloat as nf

CHUNK = 1 << 22


def main():
    mismatches = dict.fromkeys((nf.f8E4M3FNUZ, nf.f8E5M2FNUZ, nf.bf16), 0)
    offsets = np.arange(CHUNK, dtype=np.uint32)
    for start in tqdm(range(0, 1 << 32, CHUNK), unit="input", unit_scale=CHUNK):
        x = (offsets + np.uint32(start)).view(np.float32)
        for format in mismatches:
            with np.errstate(all="ignore"):
                expected = x.astype(format.dtype).view(format.code_dtype)
            mismatches[format] += np.count_nonzero(
                nf.cast(x, format).view(format.code_dtype) != expected
            )
    for format, count in mismatches.items():
        print(f"f32 -> {format}: {count} mismatches in {1 << 32} inputs")
    return 1 if any(mismatches.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
