"""Probes: each runs one instruction on bytes from memory, and knows from NumPy what must come back.

`draw(rng)` gives the inputs, the expected output and the allowed error, all with the trial as their first axis.
In the kernel, a probe is called with the thread's number, then byte pointers to its output and to its inputs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from support.products import TRIALS, random_bits, random_product, to_bytes

from cutlass_numba import arch, dtypes
from cutlass_numba.arch.matrix import ldmatrix, stmatrix
from cutlass_numba.arch.permute import prmt
from cutlass_numba.arch.tma import fence_async_proxy
from cutlass_numba.arch.warp import shuffle, shuffle_xor
from cutlass_numba.arch.wgmma import MatrixDescriptor, pin_registers, wgmma_commit, wgmma_fence, wgmma_wait
from cutlass_numba.compiler import Component, Fragment, cuda, device_function, rolled, shared_memory
from cutlass_numba.layout import SwizzledTile
from cutlass_numba.numeric import convert, pack, unpack, widened

LANES = np.arange(32)


class Draw(NamedTuple):
    inputs: list
    dtype: Any  # of the output in memory
    expected: np.ndarray
    bound: Any = 0


@device_function
def read(source, thread, dtype, count):
    return Fragment.of(dtype, [source.cast(dtype)[thread * count + i] for i in range(count)])


@device_function
def write(out, thread, registers):
    for i, value in enumerate(registers):
        out.cast(registers.dtype)[thread * len(registers) + i] = value


@device_function
def copy_words(target, source, count, thread):
    """Every thread takes part, and it is safe whatever came before and comes after."""
    cuda.syncthreads()
    for i in rolled(thread, count, cuda.blockDim.x):
        target.cast(np.uint32)[i] = source.cast(np.uint32)[i]
    cuda.syncthreads()


def owned(matrices, coord, threads, count):
    """Each thread's elements, by an ownership table."""
    return matrices[(..., *coord(*np.indices((threads, count))))]


def in_registers(elements, dtype):
    data = to_bytes(elements)
    return np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, -data.shape[-1] % dtype.itemsize)])


@dataclass(frozen=True)
class AtomProbe(Component):
    atom: Any

    @property
    def opcode(self):
        return self.atom.opcode

    def draw(self, rng):
        atom = self.atom
        product = random_product(rng, atom, 32 // atom.threads)
        a = owned(product.a, atom.a_coord, atom.threads, atom.a_elements)
        b = owned(product.b, atom.b_coord, atom.threads, atom.b_elements)
        c, expected, bound = (owned(x, atom.c_coord, atom.threads, atom.c_elements) for x in product[2:])
        return Draw([in_registers(a, atom.a_dtype), in_registers(b, atom.b_dtype), c], c.dtype, expected, bound)

    @device_function
    def __call__(self, thread, out, a, b, c):
        atom = self.atom
        c = read(c, thread, atom.c_dtype, atom.c_registers)
        atom(c, read(a, thread, atom.a_dtype, atom.a_registers), read(b, thread, atom.b_dtype, atom.b_registers))
        write(out, thread, c)


@dataclass(frozen=True)
class WmmaProbe(Component):
    """C is loaded in B's layout and stored in A's. Operands have padded strides."""

    atom: Any
    through_shared: bool = False

    @property
    def opcode(self):
        return self.atom.opcode

    def stride(self, rows, columns, layout, dtype):
        unit = 256 // dtypes.sizeof_bits(dtype)
        return ((columns if layout == "row" else rows) // unit + 1) * unit

    def padded(self, rng, matrices, layout):
        lines = matrices if layout == "row" else matrices.swapaxes(1, 2)
        stride = self.stride(*matrices.shape[1:], layout, matrices.dtype)
        storage = random_bits(rng, (*lines.shape[:2], stride), matrices.dtype)
        storage[..., : lines.shape[2]] = lines
        return to_bytes(storage)

    def draw(self, rng):
        atom, product = self.atom, random_product(rng, self.atom)
        inputs = list(map(self.padded, [rng] * 3, product[:3], (atom.a_layout, atom.b_layout, atom.b_layout)))
        expected, bound = (x if atom.a_layout == "row" else x.swapaxes(1, 2) for x in product[3:])
        return Draw(inputs, atom.accumulator, expected, bound)

    @device_function
    def __call__(self, thread, out, a, b, c):
        atom, (m, n, k) = self.atom, self.atom.shape
        a_stride, d_stride = self.stride(m, k, atom.a_layout, atom.a), n if atom.a_layout == "row" else m
        if self.through_shared:
            lines = m if atom.a_layout == "row" else k
            copy_words(shared_memory(), a, lines * a_stride * dtypes.sizeof_bits(atom.a) // 32, thread)
            a = shared_memory()
        c = atom.load_c(c, self.stride(m, n, atom.b_layout, atom.accumulator), atom.b_layout)
        atom(c, atom.load_a(a, a_stride), atom.load_b(b, self.stride(k, n, atom.b_layout, atom.b)))
        if self.through_shared:
            cuda.syncthreads()
            atom.store(shared_memory(), d_stride, c, atom.a_layout)
            copy_words(out, shared_memory(), m * n * atom.accumulator.itemsize // 4, thread)
        else:
            atom.store(out, d_stride, c, atom.a_layout)


@dataclass(frozen=True)
class WgmmaProbe(Component):
    """Multiplies the last K slice of tiles whose lines along K are `line_bytes` long."""

    atom: Any
    line_bytes: int = 128
    a_in_registers: bool = False

    @property
    def opcode(self):
        return self.atom.opcode

    @property
    def first_k(self):
        return self.line_bytes // self.atom.a.itemsize - self.atom.shape[2]

    def descriptor(self, extent, k_major):
        shape = self.first_k + self.atom.shape[2], extent
        return MatrixDescriptor(SwizzledTile(shape if k_major else shape[::-1], 8 * self.atom.a.itemsize), k_major)

    def in_tile(self, rng, matrices, k_major):
        tile, size = self.descriptor(matrices.shape[1], k_major).tile, matrices.itemsize
        storage = random_bits(rng, (TRIALS, tile.size_bytes // size), matrices.dtype)
        mn, k = np.indices(matrices.shape[1:])
        coord = (self.first_k + k, mn) if k_major else (mn, self.first_k + k)
        storage[:, tile.offset_bytes(*coord) // size] = matrices
        return storage

    def draw(self, rng):
        atom, product = self.atom, random_product(rng, self.atom)
        if self.a_in_registers:
            each_warp = arch.MmaAtom((16, 8, atom.shape[2]), atom.a, atom.b, atom.accumulator)
            a = owned(product.a.reshape(TRIALS, 4, 16, -1), each_warp.a_coord, 32, each_warp.a_elements)
        else:
            a = self.in_tile(rng, product.a, atom.a_k_major)
        b = self.in_tile(rng, product.b.swapaxes(1, 2), atom.b_k_major)
        c, expected, bound = (owned(x, atom.c_coord, 128, atom.c_elements) for x in product[2:])
        return Draw([a, b, c], c.dtype, expected, bound)

    @device_function
    def staged(self, thread, source, start, descriptor):
        copy_words(start, source, descriptor.tile.size_bytes // 4, thread)
        return descriptor(start, 0, self.first_k)

    @device_function
    def __call__(self, thread, out, a, b, c):
        atom = self.atom
        if self.a_in_registers:
            a = read(a, thread, np.uint32, 4)
        else:
            a = self.staged(thread, a, shared_memory(), self.descriptor(64, atom.a_k_major))
        b = self.staged(thread, b, shared_memory() + 8192, self.descriptor(atom.n, atom.b_k_major))
        c = read(c, thread, atom.c_dtype, atom.c_registers)
        fence_async_proxy()
        cuda.syncthreads()
        pin_registers(c)
        wgmma_fence()
        atom(c, a, b)
        wgmma_commit()
        wgmma_wait(0)
        pin_registers(c)
        write(out, thread, c)


@dataclass(frozen=True)
class PrmtProbe(Component):
    opcode = "prmt.b32"

    def draw(self, rng):
        """A digit's low three bits choose a byte. Its top bit asks for that byte's sign, in all eight bits."""
        words = random_bits(rng, (TRIALS, 32, 4), np.uint32)
        digits = words[..., 2:3] >> 4 * np.arange(4) & 15
        chosen = np.take_along_axis(words.view(np.int8), digits & 7, axis=-1)
        return Draw([words], np.int8, np.where(digits & 8, chosen >> 7, chosen))

    @device_function
    def __call__(self, thread, out, source):
        words = read(source, thread, np.uint32, 4)
        out.cast(np.uint32)[thread] = prmt(words[0], words[1], words[2])


@dataclass(frozen=True)
class ShuffleProbe(Component):
    butterfly: bool

    @property
    def opcode(self):
        return f"shfl.sync.{'bfly' if self.butterfly else 'idx'}.b32"

    def draw(self, rng):
        words, lanes = random_bits(rng, (TRIALS, 32), np.uint32), rng.integers(0, 32, (TRIALS, 32), np.uint32)
        return Draw([words, lanes], np.uint32, np.take_along_axis(words, lanes ^ LANES * self.butterfly, axis=1))

    @device_function
    def __call__(self, thread, out, words, lanes):
        instruction = shuffle_xor if self.butterfly else shuffle
        out.cast(np.uint32)[thread] = instruction(words.cast(np.uint32)[thread], lanes.cast(np.int32)[thread])


@dataclass(frozen=True)
class MatrixProbe(Component):
    """`ldmatrix` or `stmatrix`, with the rows in a random order in shared memory."""

    store: bool
    count: int
    transpose: bool

    @property
    def opcode(self):
        return f"{'st' if self.store else 'ld'}matrix.sync.aligned.m8n8.x{self.count}{'.trans' * self.transpose}.shared"

    def draw(self, rng):
        rows = random_bits(rng, (TRIALS, 8 * self.count, 8), np.uint16)
        places = rng.permutation(8 * self.count).astype(np.int32)
        matrices = rows[:, places].reshape(TRIALS, self.count, 8, 8)
        matrices = matrices.swapaxes(2, 3) if self.transpose else matrices
        registers = matrices.reshape(TRIALS, self.count, 32, 2).swapaxes(1, 2)
        source, expected = (registers, rows) if self.store else (rows, registers)
        return Draw([source, np.resize(places, (TRIALS, 32))], np.uint16, expected)

    @device_function
    def __call__(self, thread, out, source, places):
        row = shared_memory() + 16 * places.cast(np.int32)[thread]
        if self.store:
            cuda.syncthreads()
            stmatrix(row, read(source, thread, np.uint32, self.count), self.transpose)
            copy_words(out, shared_memory(), 32 * self.count, thread)
        else:
            copy_words(shared_memory(), source, 32 * self.count, thread)
            write(out, thread, ldmatrix(row, self.count, self.transpose))


def _without_nan(values):
    """NumPy and a GPU give different NaNs, so neither is the other's reference there."""
    with np.errstate(invalid="ignore"):
        return np.where(values != values, np.zeros_like(values), values)


@dataclass(frozen=True)
class PackProbe(Component):
    """The `cvt` forms that narrow, on a mix of random bits and values near the range of the result."""

    source: Any
    dtype: Any
    opcode: str

    def draw(self, rng):
        values = _without_nan(random_bits(rng, (TRIALS, 32, 8), self.source))
        values[1:] = np.round(rng.normal(0, 8, values[1:].shape) * 64) * 2.0 ** rng.integers(-12, 4, values[1:].shape)
        return Draw([values], np.uint8, to_bytes(convert(values, self.dtype)))

    @device_function
    def __call__(self, thread, out, source):
        write(out, thread, pack(read(source, thread, self.source, 8), self.dtype))


@dataclass(frozen=True)
class UnpackProbe(Component):
    """The `cvt` forms that widen."""

    dtype: Any
    opcode: str

    def draw(self, rng):
        values = _without_nan(random_bits(rng, (TRIALS, 32, 4), self.dtype))
        return Draw([values], np.uint8, to_bytes(values.astype(widened(self.dtype))))

    @device_function
    def __call__(self, thread, out, source):
        values = unpack(read(source, thread, np.uint32, self.dtype.itemsize), self.dtype, 4)
        write(out, thread, Fragment.of(widened(self.dtype), values))
