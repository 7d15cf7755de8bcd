"""How the lanes of an atomic instruction get in each other's way."""

from typing import NamedTuple

import numpy as np

from cutlass_numba.emulator.geometry import WARP, Array
from cutlass_numba.emulator.report import SECTOR_BYTES
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.timing.probes import Look
from cutlass_numba.emulator.timing.requests import run_starts
from cutlass_numba.emulator.timing.sites import lane_bytes, opcode_of

_SLICE_BYTES = 512  # so many neighbouring bytes are kept by one slice of L2
_WARP_SHIFT = 40


class Queues(NamedTuple):
    """The means of one execution on global memory. Lanes that update the same word need a turn each."""

    turns: float = 0  #: at all its sectors
    at_busiest_slice: float = 0
    at_busiest_float: float = 0


def _is_float(site: Instruction) -> bool:
    return "f" in opcode_of(site).type


def is_swap_loop(site: Instruction) -> bool:
    """Shared memory updates only 32-bit integers. For the rest, a lane compares and swaps until it succeeds."""
    return _is_float(site) or lane_bytes(site) > 4


def _updates(look: Look) -> tuple[Array, Array, Array]:
    """The warp, the address and the number of lanes of each different update, in order."""
    places, lanes = np.unique(look.lanes // WARP << _WARP_SHIFT | look.address, return_counts=True)
    warp, address = np.divmod(places, 1 << _WARP_SHIFT)
    return warp, address, lanes


def shared_passes(site: Instruction, look: Look) -> float:
    warp, address, lanes = _updates(look)
    if not is_swap_loop(site) and site.operands[-1] == 1:  # the lanes on a word are counted, and it is updated once
        lanes = np.ones_like(lanes)
    first = run_starts(warp)
    banks = np.zeros((first.sum(), WARP))
    np.add.at(banks, (first.cumsum() - 1, address // 4 % WARP), lanes)
    # Each swap that fails is tried again, and meanwhile spoils those of other warps. The power is a measured one.
    retries = np.sqrt(np.maximum.reduceat(lanes, np.flatnonzero(first))) if is_swap_loop(site) else 1
    return float((banks.max(axis=1) * retries).sum())


def _largest_total(places: Array, amounts: Array) -> float:
    return float(np.bincount(np.unique(places, return_inverse=True)[1], amounts).max())


def queues(site: Instruction, looks: list[Look]) -> Queues:
    warp, address, lanes = map(np.concatenate, zip(*map(_updates, looks), strict=True))
    sectors = np.flatnonzero(run_starts(warp, address // SECTOR_BYTES))
    turns, warps = np.maximum.reduceat(lanes, sectors), sum(look.warps for look in looks)
    return Queues(
        turns=float(turns.sum()) / warps,
        at_busiest_slice=_largest_total(address[sectors] // _SLICE_BYTES, turns) / warps,
        at_busiest_float=_largest_total(address, lanes) / warps * _is_float(site),
    )
