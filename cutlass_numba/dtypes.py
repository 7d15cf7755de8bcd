"""Element types. Each is a `numpy.dtype`; those that NumPy lacks come from ml_dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

from cutlass_numba.errors import DTypeError

DType = np.dtype[Any]

boolean: DType = np.dtype(np.bool_)
uint1: DType = np.dtype(ml_dtypes.uint1)
int4: DType = np.dtype(ml_dtypes.int4)
uint4: DType = np.dtype(ml_dtypes.uint4)
int8: DType = np.dtype(np.int8)
uint8: DType = np.dtype(np.uint8)
int16: DType = np.dtype(np.int16)
uint16: DType = np.dtype(np.uint16)
int32: DType = np.dtype(np.int32)
uint32: DType = np.dtype(np.uint32)
int64: DType = np.dtype(np.int64)
uint64: DType = np.dtype(np.uint64)
float4_e2m1fn: DType = np.dtype(ml_dtypes.float4_e2m1fn)
float8_e8m0fnu: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
float8_e4m3fn: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex32: DType = np.dtype(ml_dtypes.complex32)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)

SUB_BYTE = {uint1: 1, int4: 4, uint4: 4, float4_e2m1fn: 4}
SIGNED = (int4, int8, int16, int32, int64)
UNSIGNED = (uint1, uint4, uint8, uint16, uint32, uint64)
FLOAT8 = (float8_e4m3fn, float8_e5m2)
# Kernels read these and never write them. Beside each is the narrowest type with instructions that holds its values.
READ_ONLY = {float4_e2m1fn: float8_e4m3fn, float8_e8m0fnu: bfloat16}
FLOATS = (*READ_ONLY, *FLOAT8, float16, bfloat16, float32, float64)
COMPLEX = (complex32, complex64, complex128)
REAL_PART = {complex32: float16, complex64: float32, complex128: float64}
BY_NAME = {dtype.name: dtype for dtype in (boolean, *SIGNED, *UNSIGNED, *FLOATS, *COMPLEX)}

# Printing a dtype to find its name is slow, and the host asks often.
_BY_IDENTITY = {id(key): dtype for dtype in BY_NAME.values() for key in (dtype, dtype.type)}
BITS = {dtype: SUB_BYTE.get(dtype, 8 * dtype.itemsize) for dtype in BY_NAME.values()}

_PTX_NAMES = {
    uint1: "b1",
    float4_e2m1fn: "e2m1",
    float8_e8m0fnu: "ue8m0",
    float8_e4m3fn: "e4m3",
    float8_e5m2: "e5m2",
    bfloat16: "bf16",
}


def as_dtype(value: Any) -> DType:
    """The element type that `value` names: a NumPy type, a string, or a framework's own dtype object."""
    if (known := _BY_IDENTITY.get(id(value))) is not None:
        return known
    name = value if isinstance(value, str) else str(value).removeprefix("torch.")
    if name not in BY_NAME and value is not None:
        try:
            name = np.dtype(value).name
        except (TypeError, ValueError):
            name = repr(value)
    if name not in BY_NAME:
        raise DTypeError(f"{name} is not a supported element type; use one of {', '.join(BY_NAME)}")
    return BY_NAME[name]


def sizeof_bits(dtype: Any) -> int:
    """The bits that one element takes in packed storage."""
    return BITS[as_dtype(dtype)]


def is_integer(dtype: DType) -> bool:
    return dtype in SIGNED or dtype in UNSIGNED


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def is_complex(dtype: DType) -> bool:
    return dtype in COMPLEX


def ptx_name(dtype: DType) -> str:
    """PTX's name for a real type, such as `s8` or `bf16`."""
    letter = "f" if is_float(dtype) else "s" if dtype in SIGNED else "u"
    return _PTX_NAMES.get(dtype, f"{letter}{sizeof_bits(dtype)}")
