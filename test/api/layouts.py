"""The ways in which a matrix can lie in memory. Some change its values, alike for any dtype."""

import numpy as np


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


LAYOUTS = {
    "row_major": np.copy,
    "fortran": np.asfortranarray,
    "padded_rows": lambda array: np.tile(array, 2)[:, : array.shape[1]],
    "sliced": lambda array: array.repeat(3, axis=1)[:, ::3],
    "reversed": lambda array: array[::-1, ::-1],
    "broadcast_rows": lambda array: np.broadcast_to(array[1:2], array.shape),
    "broadcast_columns": lambda array: np.broadcast_to(array[:, 1:2], array.shape),
    "unaligned": unaligned,
    "big_endian": lambda array: array.byteswap().view(array.dtype.newbyteorder(">")),
    "read_only": read_only,
    "one_row": lambda array: array[::-1][:1],
    "empty": lambda array: array[:0],
}
