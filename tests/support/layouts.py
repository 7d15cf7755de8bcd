"""Every layout class, with a range of its parameters."""

from cutlass_numba import layout


def _swizzled(name, variants):
    return {prefix + name: variants for prefix in ("", "RowMajor", "ColumnMajor")}


_ORDERS = ("RowMajor", "ColumnMajor")
_INTERLEAVED = [{"interleave": n} for n in (3, 1, 4, 32)]
_BLOCKS = [{"block_rows": r, "block_columns": c} for r, c in ((2, 3), (4, 4), (1, 8))]
_BITS = (16, 1, 4, 8, 32, 64, 128)
_VOLTA = [{"element_bits": bits} for bits in _BITS]
_TURING = [{"element_bits": bits, "crosswise": n * 128 // bits} for bits in _BITS for n in (4, 1, 2, 8)]

_PARAMETERS = {
    **{name: [{}] for name in ("RowMajor", "ColumnMajor", "PitchLinear", "TensorNHWC", "TensorNCHW")},
    **dict.fromkeys(("RowMajorInterleaved", "ColumnMajorInterleaved", "TensorNCxHWx", "TensorCxRSKx"), _INTERLEAVED),
    **dict.fromkeys(("RowMajorBlockLinear", "ColumnMajorBlockLinear"), _BLOCKS),
    "ContiguousMatrix": [{"order": order} for order in _ORDERS],
    "GeneralMatrix": [{"order": order, **more} for order in _ORDERS for more in _INTERLEAVED],
    **_swizzled("VoltaTensorOpMultiplicandCongruous", _VOLTA),
    **_swizzled("VoltaTensorOpMultiplicandBCongruous", _VOLTA),
    **_swizzled("VoltaTensorOpMultiplicandCrosswise", [{**bits, "kblock": 32} for bits in _VOLTA[:-1]]),
    "TensorOpMultiplicand": _TURING,
    **_swizzled("TensorOpMultiplicandCongruous", _TURING),
    **_swizzled("TensorOpMultiplicandCrosswise", _TURING),
}
PARAMETERS = {getattr(layout, name): variants for name, variants in _PARAMETERS.items()}
