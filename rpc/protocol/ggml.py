"""The values of ggml.h's enums in the pinned llama.cpp. Only the members that this project uses are listed."""

import enum


class GgmlType(enum.IntEnum):
    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    IQ4_NL = 20
    I32 = 26
    I64 = 27
    BF16 = 30


class GgmlOp(enum.IntEnum):
    NONE = 0
    MUL_MAT = 28
    MUL_MAT_ID = 29
    RESHAPE = 35
    VIEW = 36
    PERMUTE = 37
    TRANSPOSE = 38
    FLASH_ATTN_EXT = 71


OUTPUT_FLAG, COMPUTE_FLAG = 2, 16
NOOPS = frozenset({GgmlOp.NONE, GgmlOp.RESHAPE, GgmlOp.VIEW, GgmlOp.PERMUTE, GgmlOp.TRANSPOSE})
"""The operations that compute nothing: a leaf, and the four kinds of view."""
ELEMENT_BYTES = {GgmlType.F32: 4, GgmlType.F16: 2, GgmlType.I32: 4, GgmlType.I64: 8, GgmlType.BF16: 2}
