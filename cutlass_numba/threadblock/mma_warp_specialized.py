"""Hopper's main loop: one thread feeds a ring of stages by TMA, and warpgroups multiply them by `wgmma`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cutlass_numba.arch.async_copy import cp_async_arrive
from cutlass_numba.arch.barrier import mbarrier_expect_bytes, named_barrier_sync
from cutlass_numba.arch.tma import fence_async_proxy
from cutlass_numba.arch.warp import WARP_THREADS, WARPGROUP_THREADS, WARPGROUP_WARPS
from cutlass_numba.arch.wgmma import WGMMA_M, pin_registers, wgmma_wait
from cutlass_numba.compiler import Component, Fragment, Pointer, device_function, rolled, unroll
from cutlass_numba.errors import ConfigError
from cutlass_numba.threadblock.block_scales import PlainSum, Rule, ScaledSum
from cutlass_numba.threadblock.mma import warp_counts
from cutlass_numba.threadblock.pipeline import GatheringPipeline, PipelineState, TmaPipeline
from cutlass_numba.threadblock.storage import SWIZZLE_ALIGNMENT, SharedStorage
from cutlass_numba.transform.gather import GatherLoader
from cutlass_numba.transform.tma_loader import TmaLoader, TmaTensor
from cutlass_numba.warp.accumulator import Accumulator, AccumulatorLayout
from cutlass_numba.warp.tiles.tile import BARRIER
from cutlass_numba.warp.warpgroup_mma import WARP_ROWS, WarpgroupMma


@dataclass(frozen=True)
class MmaWarpSpecialized(Component):
    """The two halves of the main loop, `produce` and `consume`, which different warps run at once.

    The blocks of a cluster's row share each tile of A, and those of a column each tile of B. With `promote`, each
    tile's product is formed apart, and an accumulation `Rule` adds it to the sum.

    A `GatherLoader` may stand in for one loader. A warpgroup then produces: all its threads copy that operand, and
    one starts TMA for the other.
    """

    loader_a: TmaLoader
    loader_b: TmaLoader
    warpgroup: WarpgroupMma
    stages: int
    promote: bool = False

    def __post_init__(self) -> None:
        if self.warpgroups[2] != 1:
            raise ConfigError(f"with wgmma, warp={self.warpgroup.shape} must have the K of threadblock={self.shape}")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.loader_a.shape[0], self.loader_b.shape[0], self.loader_a.shape[1]

    @property
    def cluster(self) -> tuple[int, int]:
        return self.loader_b.sharers, self.loader_a.sharers

    @property
    def gathered(self) -> int | None:
        """The position of the operand whose loader gathers, if there is one."""
        return next((i for i, x in enumerate((self.loader_a, self.loader_b)) if isinstance(x, GatherLoader)), None)

    @cached_property
    def warpgroups(self) -> tuple[int, int, int]:
        return warp_counts(self.shape, self.warpgroup.shape)

    @property
    def consumer_warps(self) -> int:
        return WARPGROUP_WARPS * self.warpgroups[0] * self.warpgroups[1]

    @property
    def threads(self) -> int:
        """Those that multiply, which are the block's first."""
        return WARP_THREADS * self.consumer_warps

    @property
    def layout(self) -> AccumulatorLayout:
        return self.warpgroup.layout

    @cached_property
    def stage(self) -> SharedStorage:
        return SharedStorage((self.loader_a.tile.size_bytes, self.loader_b.tile.size_bytes), SWIZZLE_ALIGNMENT)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage.stride_bytes

    @device_function
    def pipeline(self, barriers: Pointer, rank: Any) -> TmaPipeline:
        blocks = self.cluster[0] * self.cluster[1]
        fields = self.stages, self.consumer_warps, blocks, barriers, rank - rank % blocks
        return TmaPipeline(*fields) if self.gathered is None else GatheringPipeline(*fields, WARPGROUP_THREADS + 1)

    @device_function
    def warpgroup_origin(self, warp: Any) -> tuple[Any, Any]:
        group, (down, across, _), shape = warp // WARPGROUP_WARPS, self.warpgroups, self.warpgroup.shape
        return group % down * shape[0], group // down % across * shape[1]

    @device_function
    def origin_of(self, warp: Any) -> tuple[Any, Any]:
        """The first (row, column) of the tile that `warp` holds."""
        row, column = self.warpgroup_origin(warp)
        return row + warp % WARPGROUP_WARPS * WARP_ROWS, column

    @device_function
    def k_range(self, work: Any) -> tuple[Any, Any, int]:
        """Where the tiles of `work` start along K.

        A `k_span` is read through maps whose last axis moves the start of K, so that TMA puts zeros for whatever
        lies before the span. Its last tile ends where it does, and so no neighbour's element is ever read.
        """
        depth = self.shape[2]
        if work.k_span is None:
            return work.k_first * depth, (work.k_first + work.k_tiles) * depth, depth
        length = work.k_span[1] - work.k_span[0]
        return length - work.k_tiles * depth, length, depth

    @device_function
    def shares(self, ring: TmaPipeline, rank: Any) -> tuple:
        """For A and for B: the part of a tile that this block loads, and the mask of the blocks that get it."""
        down, across = self.cluster
        row, column = rank % down, rank // down % across
        same_row = sum([1 << (i * down) for i in unroll(across)]) << (ring.first_rank + row)
        same_column = ((1 << down) - 1) << (ring.first_rank + column * down)
        return (column, same_row), (row, same_column)

    @device_function
    def produce(
        self, shared: Pointer, ring: TmaPipeline, state: PipelineState, a: TmaTensor, b: TmaTensor, work: Any, rank: Any
    ) -> None:
        """Loads the tiles of `work`, each as soon as a stage is free. One thread runs this."""
        share_a, share_b = self.shares(ring, rank)
        batch_a, batch_b = a.batch_coord(work.batch), b.batch_coord(work.batch)
        if work.k_span is not None:
            batch_a = batch_b = work.k_span[:1]
        size_bytes = self.loader_a.delivered_bytes(a) + self.loader_b.delivered_bytes(b)
        for k in rolled(*self.k_range(work)):
            full = ring.acquire(state, size_bytes)
            to_a, to_b = self.stage.buffers(shared.offset_bytes(state.stage * self.stage.stride_bytes))
            self.loader_a.load(a, (work.row, k), batch_a, to_a, full, *share_a)
            self.loader_b.load(b, (work.column, k), batch_b, to_b, full, *share_b)
            state.advance()

    @device_function
    def produce_gathering(
        self, shared: Pointer, ring: TmaPipeline, state: PipelineState, operands: tuple, work: Any, rank: Any
    ) -> None:
        """As `produce`, where one of the `operands` is `gathered`. A warpgroup runs this."""
        own, other = (0, 1) if self.gathered == 0 else (1, 0)
        loaders: tuple = self.loader_a, self.loader_b
        corner, depths = (work.row, work.column), self.k_range(work)
        matrix = operands[own].of_batch(work.batch)
        lines = loaders[own].iterator(matrix, (corner[own], depths[0]), operands[own].extent)
        batch, share = operands[other].batch_coord(work.batch), self.shares(ring, rank)[other]
        for k in rolled(*depths):
            full = ring.wait_until_empty(state)
            buffers = self.stage.buffers(shared.offset_bytes(state.stage * self.stage.stride_bytes))
            if loaders[own].thread() == 0:
                mbarrier_expect_bytes(full, loaders[other].delivered_bytes(operands[other]))
                loaders[other].load(operands[other], (corner[other], k), batch, buffers[other], full, *share)
            loaders[own].start(lines, buffers[own])
            cp_async_arrive(full)
            state.advance()

    @device_function
    def clear_unloaded(self, shared: Pointer, operands: tuple, threads: int) -> None:
        """Zeros what `produce` never writes. The block's first `threads` run this once, before they consume."""
        for i, loader in enumerate((self.loader_a, self.loader_b)):
            if i != self.gathered and loader.delivered_bytes(operands[i]) < loader.tile.size_bytes:
                for stage in rolled(self.stages):
                    buffers = self.stage.buffers(shared.offset_bytes(stage * self.stage.stride_bytes))
                    loader.clear_unloaded(operands[i], buffers[i], threads)
                fence_async_proxy()
                named_barrier_sync(BARRIER, threads)

    @device_function
    def tiles_at(self, shared: Pointer, stage: Any, row: Any, column: Any) -> tuple[Pointer, Pointer]:
        """Where that row of A and that column of B start in a stage."""
        a, b = self.stage.buffers(shared.offset_bytes(stage * self.stage.stride_bytes))
        return (
            a.offset_bytes(self.warpgroup.a.distance_bytes(row, 0)),
            b.offset_bytes(self.warpgroup.b.distance_bytes(column, 0)),
        )

    @device_function
    def multiply(self, registers: Fragment, shared: Pointer, stage: Any, warp: Any, accumulate: bool) -> None:
        self.warpgroup.multiply(registers, *self.tiles_at(shared, stage, *self.warpgroup_origin(warp)), accumulate)

    @device_function
    def consume(self, shared: Pointer, ring: TmaPipeline, state: PipelineState, warp: Any, k_tiles: Any) -> Accumulator:
        """The product of the next `k_tiles` stages, of which there is at least one."""
        registers = self.layout.zeros()
        pin_registers(registers)
        if self.promote or self.stages == 1 or self.warpgroup.gather is not None:
            self.consume_in_turn(registers, shared, ring, state, warp, k_tiles)
        else:
            previous = 0
            for k in rolled(k_tiles):
                ring.wait(state)
                self.multiply(registers, shared, state.stage, warp, True)
                wgmma_wait(1)  # this tile's instructions keep the tensor cores busy while the last one's is released
                if k > 0:
                    ring.release(previous)
                previous = state.stage
                state.advance()
            wgmma_wait(0)
            pin_registers(registers)
            ring.release(previous)
        return Accumulator(self.layout, registers, self.origin_of(warp))

    @device_function
    def consume_work(
        self, shared: Pointer, ring: TmaPipeline, state: PipelineState, warp: Any, a: Any, work: Any
    ) -> Accumulator:
        """The counterpart of `produce`, for a main loop that must know where its tiles of `a` come from."""
        return self.consume(shared, ring, state, warp, work.k_tiles)

    @device_function
    def consume_scaled(
        self, shared: Pointer, ring: TmaPipeline, state: PipelineState, warp: Any, k_tiles: Any, rule: ScaledSum
    ) -> Accumulator:
        """As `consume`, for the codes of quantised operands."""
        if not rule.varies:
            return rule.result(self.consume(shared, ring, state, warp, k_tiles))
        self.consume_in_turn(rule.total, shared, ring, state, warp, k_tiles, rule)
        return rule.result(Accumulator(self.layout, rule.total, self.origin_of(warp)))

    @device_function
    def consume_in_turn(
        self,
        registers: Fragment,
        shared: Pointer,
        ring: TmaPipeline,
        state: PipelineState,
        warp: Any,
        k_tiles: Any,
        rule: Rule | None = None,
    ) -> None:
        """Finishes each tile before it starts the next. The sum goes to the `rule`, or else to `registers`."""
        if rule is not None or self.promote:
            self.consume_by_rule(PlainSum(registers) if rule is None else rule, shared, ring, state, warp, k_tiles)
        else:
            for _ in rolled(k_tiles):
                ring.wait(state)
                self.multiply(registers, shared, state.stage, warp, True)
                wgmma_wait(0)
                pin_registers(registers)
                ring.release(state.stage)
                state.advance()

    @cached_property
    def piece(self) -> WarpgroupMma:
        """As much of a warpgroup's tile as one instruction covers, through a whole tile of K."""
        return replace(self.warpgroup, shape=(WGMMA_M, self.warpgroup.atom.n, self.shape[2]))

    @device_function
    def consume_by_rule(
        self, rule: Rule, shared: Pointer, ring: TmaPipeline, state: PipelineState, warp: Any, k_tiles: Any
    ) -> None:
        """Forms one `piece` at a time, so that the sum gets most of the registers. Another warpgroup fills the gaps."""
        product, (row, column), corners = self.piece.layout.zeros(), self.warpgroup_origin(warp), self.warpgroup.corners
        for first in rolled(0, k_tiles, rule.round_tiles):
            rule.begin_round()
            for _ in rolled(min(rule.round_tiles, k_tiles - first)):
                ring.wait(state)
                for i, (down, across) in enumerate(corners):
                    self.piece.multiply(
                        product, *self.tiles_at(shared, state.stage, row + down, column + across), False
                    )
                    if i == 0:
                        tile = rule.next_tile()
                    wgmma_wait(0)
                    pin_registers(product)
                    if i == len(corners) - 1:
                        ring.release(state.stage)
                    rule.add(product, tile, i * len(product))
                state.advance()
