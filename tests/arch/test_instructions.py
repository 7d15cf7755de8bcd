"""Every instruction, on random bits: against NumPy on this back end, and the GPU against the emulator.

A kernel holds all the probes of one family and generation, and has one threadblock for each trial.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import pytest
from support import probes
from support.products import TRIALS, to_bytes

from cutlass_numba import dtypes
from cutlass_numba.arch import MMA_ATOMS, SCALAR_ATOMS, WMMA_ATOMS
from cutlass_numba.arch.wgmma import WGMMA_TYPES, WgmmaAtom
from cutlass_numba.compiler import assemble, cuda, pointer_to
from cutlass_numba.runtime import jit, options
from cutlass_numba.target import target_named

SHARED_BYTES = 16384
ALIGNMENT = 256


@dataclass(frozen=True)
class Batch:
    arch: str
    probes: tuple
    threads: int = 32


def by_generation(family, atoms, probe):
    groups = {}
    for atom in atoms:
        groups.setdefault(f"sm_{max(75, atom.min_sm)}", []).append(probe(atom))
    return {f"{family}-{arch}": Batch(arch, tuple(group)) for arch, group in groups.items()}


def wgmma_probes():
    for i, types in enumerate(WGMMA_TYPES):
        yield probes.WgmmaProbe(
            WgmmaAtom(8 + 8 * (i % 3), *types), (128, 64, 32)[i // 3 % 3], a_in_registers=i % 2 == 1
        )
    for n, a_k_major, b_k_major in ((64, False, False), (32, True, False), (16, True, False), (8, False, True)):
        yield probes.WgmmaProbe(WgmmaAtom(n, *WGMMA_TYPES[0], a_k_major, b_k_major))


def matrix_probes(store):
    return tuple(probes.MatrixProbe(store, *form) for form in product((1, 2, 4), (False, True)))


CONVERSIONS = (
    probes.PackProbe(dtypes.float32, dtypes.float16, "cvt.rn.f16x2.f32"),
    probes.PackProbe(dtypes.float32, dtypes.bfloat16, "cvt.rn.bf16x2.f32"),
    probes.PackProbe(dtypes.float32, dtypes.float8_e4m3fn, "cvt.rn.satfinite.e4m3x2.f32"),
    probes.PackProbe(dtypes.float32, dtypes.float8_e5m2, "cvt.rn.satfinite.e5m2x2.f32"),
    probes.PackProbe(dtypes.float32, dtypes.int32, "cvt.rni.s32.f32"),
    probes.PackProbe(dtypes.float64, dtypes.float32, "cvt.rn.f32.f64"),
    probes.PackProbe(dtypes.int32, dtypes.float32, "cvt.rn.f32.s32"),
    *(
        probes.PackProbe(dtypes.int32, dtype, f"cvt.pack.sat.{dtypes.ptx_name(dtype)}.s32")
        for dtype in (dtypes.int16, dtypes.uint16, dtypes.int8, dtypes.uint8, dtypes.int4, dtypes.uint4)
    ),
    probes.UnpackProbe(dtypes.float16, "cvt.f32.f16"),
    probes.UnpackProbe(dtypes.float8_e4m3fn, "cvt.rn.f16x2.e4m3x2"),
)

BATCHES = {
    **by_generation("mma", MMA_ATOMS, probes.AtomProbe),
    **by_generation("scalar", SCALAR_ATOMS, probes.AtomProbe),
    **by_generation("wmma", WMMA_ATOMS, lambda atom: probes.WmmaProbe(atom, WMMA_ATOMS.index(atom) % 7 == 0)),
    "wgmma": Batch("sm_90a", tuple(wgmma_probes()), threads=128),
    "movement": Batch("sm_75", (probes.PrmtProbe(), *map(probes.ShuffleProbe, (False, True)), *matrix_probes(False))),
    "stmatrix": Batch("sm_90", matrix_probes(True)),
    "cvt": Batch("sm_89", CONVERSIONS),
}


class Experiment:
    """A batch's data and its kernel. Each trial has one row of bytes, with every output and input in it."""

    def __init__(self, batch):
        rng = np.random.default_rng(0)
        self.batch, self.draws = batch, [probe.draw(rng) for probe in batch.probes]
        pieces, self.starts, size = [], [], 0
        for draw in self.draws:
            poison = np.full((TRIALS, draw.expected[0].size * np.dtype(draw.dtype).itemsize), 0xFF, np.uint8)
            self.starts.append([])
            for array in (poison, *draw.inputs):
                data = to_bytes(array).reshape(TRIALS, -1)
                pieces.append(np.pad(data, [(0, 0), (0, -data.shape[1] % ALIGNMENT)]))
                self.starts[-1].append(size)
                size += pieces[-1].shape[1]
        self.memory = np.concatenate(pieces, axis=1)
        calls = tuple(zip(batch.probes, map(tuple, self.starts), strict=True))

        def kernel(memory):
            row = pointer_to(memory) + cuda.blockIdx.x * size
            for probe, starts in calls:
                probe(cuda.threadIdx.x, *[row + start for start in starts])

        self.kernel = jit(kernel)

    def aligned_memory(self):
        spare = np.empty(self.memory.size + ALIGNMENT, np.uint8)
        memory = spare[-spare.ctypes.data % ALIGNMENT :][: self.memory.size]
        memory[:] = self.memory.ravel()
        return memory

    def ptx(self):
        with options(arch=self.batch.arch):
            return self.kernel.ptx(self.aligned_memory())

    def outputs(self, backend):
        memory = self.aligned_memory()
        with options(backend=backend, arch=self.batch.arch):
            self.kernel[TRIALS, self.batch.threads, 0, SHARED_BYTES](memory)
        for draw, (start, *_) in zip(self.draws, self.starts, strict=True):
            data = memory.reshape(TRIALS, -1)[:, start:].view(draw.dtype)[:, : draw.expected[0].size]
            yield data.reshape(draw.expected.shape)

    def mismatches(self, outputs, references):
        """A line for each probe whose output is further from its reference than the probe allows."""
        lines = []
        for probe, draw, output, reference in zip(self.batch.probes, self.draws, outputs, references, strict=True):
            if np.any(draw.bound):
                wrong = ~(abs(output.astype(draw.expected.dtype) - reference) <= draw.bound)
            else:
                wrong = output != reference
            if wrong.any():
                first = tuple(np.argwhere(wrong)[0].tolist())
                found = f"{wrong.sum()} of {wrong.size} differ; at {first}, {output[first]} != {reference[first]}"
                lines.append(f"{probe.opcode}: {found}, in {probe}")
        return "\n".join(lines)


@cache
def experiment_named(name):
    return Experiment(BATCHES[name])


@pytest.fixture(params=BATCHES)
def experiment(request):
    return experiment_named(request.param)


def test_instructions_agree_with_numpy(experiment, backend_name):
    wrong = experiment.mismatches(experiment.outputs(backend_name), [draw.expected for draw in experiment.draws])
    assert not wrong, wrong


@pytest.mark.gpu
def test_the_gpu_and_the_emulator_agree_on_the_same_ptx(experiment):
    wrong = experiment.mismatches(experiment.outputs("gpu"), experiment.outputs("emulator"))
    assert not wrong, wrong


def test_instructions_assemble_for_their_first_generation_and_for_hopper(experiment):
    ptx = experiment.ptx()
    assert [probe.opcode for probe in experiment.batch.probes if probe.opcode not in ptx] == []
    for arch in {experiment.batch.arch, "sm_90a"}:
        assert assemble(ptx, target_named(arch)).code
