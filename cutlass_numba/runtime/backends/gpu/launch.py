"""Launching on a GPU with as little host work as Python allows.

The driver takes a configuration and an array of pointers to the parameters, and copies all of it before it returns.
So a launch keeps them in a buffer, and each call rewrites only what its slots give.
"""

import array
import ctypes
import functools
import struct
from collections.abc import Sequence
from operator import add
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.runtime import driver
from cutlass_numba.runtime.backends.base import Dim3, Geometry, Launch
from cutlass_numba.runtime.backends.values import STRUCT_CODES, Scalar, Slot, TensorMap, flatten, picker, resolve
from cutlass_numba.runtime.caching.kernel import Kernel

_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_WORD_BYTES = 8  # each scalar starts a word of its own
_DESCRIPTOR_BYTES, _DESCRIPTOR_ALIGNMENT = 128, 128
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128B = 2  # fetching 256 bytes at a time slows thin products, and rows that start inside a line
_TMA_TYPES = {
    dtypes.int32: 3,
    dtypes.int64: 5,
    dtypes.float16: 6,
    dtypes.float32: 7,
    dtypes.float64: 8,
    dtypes.bfloat16: 9,
}
_TMA_TF32 = 11
_TMA_BITS = {1: 0, 2: 1, 4: 2, 8: 4}  # the unsigned types, by size, move everything else
# A type that `struct` lacks gets a format that no number fits, and so is left to its own encoder.
_WORD_FORMATS = {dtype: f"{code}{_WORD_BYTES - dtype.itemsize}x" for dtype, code in STRUCT_CODES.items()}
_NO_FORMAT = f"{_WORD_BYTES}s"


class Attribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint32 * 16))


class Config(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared_bytes", ctypes.c_uint32),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(Attribute)),
        ("attribute_count", ctypes.c_uint32),
    )


@functools.cache
def _attributes(cluster: Dim3, overlap: bool) -> "ctypes.Array[Attribute]":
    attributes = []
    if cluster != (1, 1, 1):
        attributes.append(Attribute(_CLUSTER_DIMENSION, cluster))
    if overlap:
        attributes.append(Attribute(_PROGRAMMATIC_SERIALIZATION, (1,)))
    return (Attribute * len(attributes))(*attributes)


def configuration(geometry: Geometry) -> Config:
    attributes = _attributes(geometry.cluster, geometry.overlap)
    return Config(geometry.grid, geometry.block, geometry.shared_bytes, 0, attributes or None, len(attributes))


class _Descriptor:
    """The encoding of one tensor map, for the array that it was last pointed at."""

    def __init__(self, tensor_map: TensorMap) -> None:
        self.tensor_map = tensor_map
        self.slot = tensor_map.address.index
        self.base: int | None = None  # what that slot held
        self.memory = array.array("B", bytes(_DESCRIPTOR_BYTES + _DESCRIPTOR_ALIGNMENT))
        start = self.memory.buffer_info()[0]
        self.start = start + -start % _DESCRIPTOR_ALIGNMENT

    def point_at(self, values: Sequence[Any]) -> None:
        address = self.tensor_map.address_for(values)
        described, rank = self.tensor_map, len(self.tensor_map.shape)
        start, pointer = ctypes.c_void_p(self.start), ctypes.c_void_p(address)
        if self.base is not None:
            status = driver.entry_point("cuTensorMapReplaceAddress")(start, pointer)
        else:
            element_type = _TMA_TYPES.get(described.dtype, _TMA_BITS[described.dtype.itemsize])
            status = driver.entry_point("cuTensorMapEncodeTiled")(
                start,
                _TMA_TF32 if described.rounds_to_tf32 else element_type,
                rank,
                pointer,
                (ctypes.c_uint64 * rank)(*described.shape),
                (ctypes.c_uint64 * rank)(*described.strides_bytes),
                (ctypes.c_uint32 * rank)(*described.box),
                (ctypes.c_uint32 * rank)(*[1] * rank),
                0,  # no interleaving
                _SWIZZLES[described.swizzle_bytes],
                _L2_PROMOTION_128B,
                0,  # zeros beyond the edges
            )
        if status:
            raise driver.failure(f"encoding {described} at {address:#x}", status)
        self.base = values[self.slot]


def _words(encodings: Sequence[bytes]) -> "array.array[int]":
    return array.array("Q", b"".join([encoding.ljust(_WORD_BYTES, b"\0") for encoding in encodings]))


class _Buffer:
    """All that the driver reads for one launch. One thread uses it at a time."""

    def __init__(self, geometry: Geometry, parameters: list[Any], varying: list[int]) -> None:
        """`words` has one for each of the `varying` parameters, so that they are written together, then one for all."""
        self.config = configuration(geometry)
        self.config_pointer = ctypes.byref(self.config)
        fixed = [b"" if type(x) is TensorMap or type(x.value) is Slot else x.encode(x.value) for x in parameters]
        self.words = _words([b""] * len(varying) + fixed)
        start, count = self.words.buffer_info()
        addresses = range(start, start + _WORD_BYTES * count, _WORD_BYTES)
        self.pointers = array.array("Q", addresses[len(varying) :])
        for position, address in zip(varying, addresses, strict=False):
            self.pointers[position] = address
        self.descriptors: list[_Descriptor] = []
        for position, parameter in enumerate(parameters):
            if type(parameter) is TensorMap:
                self.descriptors.append(_Descriptor(parameter))
                self.pointers[position] = self.descriptors[-1].start
        self.parameters_pointer = ctypes.c_void_p(self.pointers.buffer_info()[0])


class GpuLaunch(Launch):
    def __init__(self, kernel: Kernel, geometry: Geometry, arguments: tuple[Any, ...], function: int) -> None:
        super().__init__(kernel, geometry)
        self._function, self._launch = ctypes.c_void_p(function), driver.entry_point("cuLaunchKernelEx")
        self._parameters: list[Any] = flatten(arguments)
        self._positions = [i for i, x in enumerate(self._parameters) if type(x) is Scalar and type(x.value) is Slot]
        varying: list[Any] = [self._parameters[position] for position in self._positions]
        self._varying = varying
        self._pick = picker([x.value.index for x in varying])
        # Adding -0.0 changes no float, while adding 0 would turn -0.0 into 0.0.
        self._offsets = [-0.0 if x.dtype.kind == "f" else x.value.offset for x in varying]
        self._has_offsets = any(self._offsets)
        self._pack_into = struct.Struct("".join([_WORD_FORMATS.get(x.dtype, _NO_FORMAT) for x in varying])).pack_into
        self._spare: list[_Buffer] = []

    def run(self, values: Sequence[Any], site: int) -> None:
        """Queues the kernel on the stream `site`. The back end's context must be current."""
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = _Buffer(self.geometry, self._parameters, self._positions)
        try:
            given = self._pick(values)
            self._pack_into(buffer.words, 0, *map(add, given, self._offsets) if self._has_offsets else given)
        except (struct.error, OverflowError):
            words = _words([x.encode(resolve(x.value, values)) for x in self._varying])
            buffer.words[: len(words)] = words
        for descriptor in buffer.descriptors:
            if values[descriptor.slot] != descriptor.base:
                descriptor.point_at(values)
        buffer.config.stream = site
        status = self._launch(buffer.config_pointer, self._function, buffer.parameters_pointer, None)
        self._spare.append(buffer)
        if status:
            raise driver.failure(f"launching {self.kernel.name}", status)
