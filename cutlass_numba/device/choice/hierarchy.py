"""A full configuration, with its family and its kernel."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from cutlass_numba.arch.warp import WARP_THREADS
from cutlass_numba.device.problem import Form
from cutlass_numba.dtypes import DType, float32
from cutlass_numba.epilogue.base import EpilogueBase
from cutlass_numba.epilogue.blocks import BlockEpilogue, holds_blocks
from cutlass_numba.epilogue.staged import SLAB_COLUMNS, Epilogue
from cutlass_numba.epilogue.tma import TmaEpilogue
from cutlass_numba.errors import ConfigError
from cutlass_numba.runtime import Memo, Template
from cutlass_numba.runtime.backends.base import MAX_PORTABLE_CLUSTER, MAX_THREADS, Backend
from cutlass_numba.target import Target
from cutlass_numba.threadblock.paired import PairedTmaLoader, first_half, interleaved, paired
from cutlass_numba.warp.accumulator import AccumulatorLayout

if TYPE_CHECKING:
    from cutlass_numba.device.choice.family import Family

RESERVED_SHARED_BYTES = 1024  # the system's, for each block
_MANY_WARPS = 8  # more get narrower slabs, or their epilogue's shared memory would cost the main loop a stage


class Machine(NamedTuple):
    """What a kernel may use: the instructions of `target`, on a GPU of this size."""

    target: Target
    shared_bytes: int
    multiprocessors: int
    model: str | None = None  # of a real GPU

    @staticmethod
    def of(backend: Backend, target: Target) -> Machine:
        model = None if backend.device_name == "emulator" else backend.device_name
        return Machine(target, min(target.shared_bytes, backend.target.shared_bytes), backend.multiprocessors, model)

    def shared_bytes_each(self, blocks: int) -> int:
        """The most that lets that many blocks share a multiprocessor."""
        return (self.shared_bytes + RESERVED_SHARED_BYTES) // blocks - RESERVED_SHARED_BYTES

    def blocks_that_fit(self, shared_bytes: int) -> int:
        return (self.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES)


class Store(NamedTuple):
    """What an epilogue must be able to write."""

    width: int = 1  # the longest run of columns that every output takes in one access
    parts: int = 1  # how many columns of the product make one of the outputs
    is_transposed: bool = False
    reduces: bool = False
    bulk_dtypes: tuple[DType, ...] | None = None  # the outputs', if TMA could write them all
    block: int = 0  # as in `Problem`


@dataclass(frozen=True)
class Hierarchy:
    """`config` has every field filled. It and `form` are in the kernel's own order of A and B."""

    config: Any
    family: Family
    form: Form
    machine: Machine
    mainloop: Any = field(compare=False)
    _templates: Memo[tuple[Store, str], Template] = field(compare=False, default_factory=lambda: Memo(64))

    @cached_property
    def teams(self) -> int:
        """How many sets of warps a block has, each of which runs the main loop on tiles of its own."""
        return self.family.teams(self)

    @property
    def warps(self) -> int:
        """Those that hold accumulators."""
        return int(self.teams * self.mainloop.threads // WARP_THREADS)

    @property
    def layout(self) -> AccumulatorLayout:
        """That of the sums which an epilogue gets. Scales make floats of them."""
        own = interleaved(self.mainloop.layout) if self.is_paired else self.mainloop.layout
        return own if self.form.scale_k is None else own.holding(float32)

    @property
    def is_paired(self) -> bool:
        return isinstance(self.mainloop.loader_b, PairedTmaLoader)

    @cached_property
    def paired(self) -> Hierarchy | None:
        """The same tiling, with each half of B's tile loaded from a matrix of its own, if that can be."""
        loop = None if self.config.swap_operands else paired(self.mainloop)
        return None if loop is None else replace(self, mainloop=loop, _templates=Memo(64))

    def staged_epilogue(self, store: Store) -> Epilogue:
        """The path through shared memory, which serves any store."""
        down, across, deep = self.config.cluster
        slices = self.config.threadblock[2] // self.config.warp[2]
        writes = store.width, store.parts, store.is_transposed
        sharing = slices, deep, down * across
        columns = SLAB_COLUMNS // 2 if self.teams > 1 or self.warps > _MANY_WARPS else SLAB_COLUMNS
        return Epilogue(self.layout, self.warps, *writes, *sharing, store.reduces, most_columns=columns)

    @property
    def results_layout(self) -> AccumulatorLayout:
        return first_half(self.mainloop.layout) if self.is_paired else self.layout

    def holds_blocks(self, size: int) -> bool:
        """Whether an epilogue can work along blocks of that many columns on the accumulators' own registers."""
        return not (self.config.swap_operands or self.shares_k) and holds_blocks(self.results_layout, size)

    def epilogue(self, store: Store) -> EpilogueBase:
        usual = self.family.epilogue(self, store)
        if not store.block:
            return usual
        bulk = usual if isinstance(usual, TmaEpilogue) else None
        pair = self.layout if self.is_paired else None
        return BlockEpilogue(self.results_layout, self.warps, store.block, bulk, pair)

    def kernel(self, epilogue: EpilogueBase | None = None) -> Any:
        """By default the one that needs the least."""
        return self.family.kernel(self, epilogue or self.staged_epilogue(Store()))

    def template(self, store: Store, prefix: str = "gemm") -> Template:
        """The kernel that ends in this store."""
        if (template := self._templates.get((store, prefix))) is None:
            kernel = self.kernel(self.epilogue(store))
            name = "{}_{}_{}x{}x{}".format(prefix, self.config.op_class, *self.config.threadblock)
            template = Template(kernel, name, self.machine.target, self.family.min_blocks(self, kernel))
            self._templates.keep((store, prefix), template)
        return template

    @property
    def shares_k(self) -> bool:
        """Whether K is divided among a block's warps, or within a cluster."""
        return bool(self.config.cluster[2] > 1 or self.config.threadblock[2] > self.config.warp[2])

    def with_split(self, split_k: int, mode: str) -> Hierarchy:
        """The same kernels, with K cut into that many slices."""
        config = replace(self.config, split_k=split_k, split_k_mode=mode)
        if self.shares_k and (mode == "stream_k" or (mode == "serial" and split_k > 1)):
            raise ConfigError(
                f"split_k_mode={mode!r} cannot follow a division of K among warps or within a cluster "
                f"(warp={config.warp}, threadblock={config.threadblock}, cluster={config.cluster}); use 'parallel'"
            )
        return replace(self, config=config)

    def for_depth(self, k: int) -> Hierarchy:
        """Only the tensor cores saturate, and partial sums would wrap. So a K that can overflow is not divided."""
        arithmetic = self.form.arithmetic
        if arithmetic.math != "saturate" or k << 2 * self.form.bits < 2**31:
            return self
        if self.shares_k:
            raise ConfigError(f"math='saturate' cannot divide a K of {k} among warps or blocks, as {self.config} does")
        return self.with_split(1, "parallel")

    def check(self) -> None:
        """Raises `ConfigError` unless this can run."""
        config, target = self.config, self.machine.target
        if prod(config.cluster) > 1 and not target.has_clusters:
            raise ConfigError(f"cluster={config.cluster} needs sm_90 or later, not {target.name}; drop it")
        if prod(config.cluster[:2]) > 1 and not self.family.multicasts:
            raise ConfigError(
                f"cluster={config.cluster} shares loads by TMA, which this main loop does not use; drop it"
            )
        if prod(config.cluster) > MAX_PORTABLE_CLUSTER:
            raise ConfigError(
                f"cluster={config.cluster} has more than the {MAX_PORTABLE_CLUSTER} blocks that one may have"
            )
        kernel = self.kernel()
        if kernel.threads > MAX_THREADS:
            raise ConfigError(
                f"threadblock={config.threadblock} in tiles of warp={config.warp} takes {kernel.threads} threads, "
                f"and a block has at most {MAX_THREADS}; use a larger warp tile"
            )
        needed, room = self.family.accumulator_registers(self), self.family.room_for_accumulators(self)
        if needed > room:
            raise ConfigError(
                f"warp={config.warp} needs {needed} registers in each thread for its accumulators, "
                f"and {kernel.threads} threads leave room for {room}; use a smaller tile"
            )
        if kernel.shared_bytes > self.machine.shared_bytes:
            raise ConfigError(
                f"threadblock={config.threadblock} with stages={config.stages} needs {kernel.shared_bytes} bytes of "
                f"shared memory, and {target.name} has {self.machine.shared_bytes}; use fewer stages or a smaller tile"
            )
