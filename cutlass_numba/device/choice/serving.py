"""Some kernels do in one launch what others need two for. The cost model does not know of that."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from cutlass_numba.device.choice.hierarchy import Hierarchy, Machine
from cutlass_numba.device.choice.search import hierarchies
from cutlass_numba.device.config import GemmConfig
from cutlass_numba.device.problem import Extent, Form, Problem
from cutlass_numba.errors import ConfigError

_WIDE_WARP_ROWS, _WIDE_WARPS, _WIDEST_WARP = 32, 4, 128  # a warp of `mma.sync` has registers for 32 x 128


def fuses_blocks(problem: Problem, hierarchy: Hierarchy) -> bool:
    """Whether the multiply can run this problem's epilogue."""
    return not problem.block or (hierarchy.holds_blocks(problem.block) and not problem.reductions)


def serving(problem: Problem, hierarchy: Hierarchy) -> Hierarchy:
    """The form of `hierarchy` that runs this problem."""
    hierarchy = hierarchy.for_depth(problem.k)
    paired = problem.b_halves and hierarchy.paired
    return paired if paired and fuses_blocks(problem, paired) else hierarchy


def _shortcomings(problem: Problem, hierarchy: Hierarchy) -> int:
    """How many launches more than one it takes, for a pair and for blocks."""
    own = serving(problem, hierarchy)
    return (bool(problem.b_halves) and not own.is_paired) + (not fuses_blocks(problem, own))


def _with_wide_warps(best: Hierarchy, block: int, given: GemmConfig) -> Iterator[GemmConfig]:
    """The usual warps of `mma.sync` are square, and narrower than a head of 128."""
    if best.config.op_class == "tensorop" and 0 < block <= _WIDEST_WARP and given.threadblock is given.warp is None:
        warp = _WIDE_WARP_ROWS, block, best.config.threadblock[2]
        yield replace(given, op_class="tensorop", threadblock=(_WIDE_WARPS * warp[0], *warp[1:]), warp=warp)


def choose_for(problem: Problem, form: Form, extent: Extent, given: GemmConfig, machine: Machine) -> Hierarchy:
    """Within the best class of instructions, the cheapest hierarchy of those that take the fewest launches."""
    ranked = hierarchies(form, extent, given, machine, problem.alignments)
    best = next(ranked)
    if not (problem.block or problem.b_halves) or not (least := _shortcomings(problem, best)):
        return best
    op_class = best.config.op_class
    for other in takewhile(lambda x: x.config.op_class == op_class, ranked):
        if (own := _shortcomings(problem, other)) < least:
            best, least = other, own
        if not least:
            return best
    for config in _with_wide_warps(best, problem.block, given):
        with contextlib.suppress(ConfigError):
            if _shortcomings(problem, other := next(hierarchies(form, extent, config, machine))) < least:
                return other
    return best
