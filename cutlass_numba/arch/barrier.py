"""Ways to wait: named barriers, mbarriers, clusters, flags in global memory, and the kernel before."""

from typing import Any

import numpy as np

from cutlass_numba.compiler import Pointer, current_target, device_function, inline_ptx

MBARRIER_BYTES = 8

named_barrier_sync = inline_ptx("bar.sync $0, $1;", "r,n")  # (barrier, threads); syncthreads is barrier 0
named_barrier_arrive = inline_ptx("bar.arrive $0, $1;", "r,n")

mbarrier_init = inline_ptx("mbarrier.init.shared::cta.b64 [$0], $1;", "r,r")  # (barrier, arrivals in a phase)
mbarrier_init_fence = inline_ptx("fence.mbarrier_init.release.cluster;", "")
mbarrier_arrive = inline_ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", "r")
mbarrier_arrive_remote = inline_ptx("mbarrier.arrive.shared::cluster.b64 _, [$0];", "r")
mbarrier_expect_bytes = inline_ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "r,r")
mbarrier_wait = inline_ptx(  # (barrier, parity of the phase that must be over)
    "{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra WAIT; }", "r,r"
)

cluster_arrive = inline_ptx("barrier.cluster.arrive;", "")
cluster_arrive_relaxed = inline_ptx("barrier.cluster.arrive.relaxed;", "")  # publishes no earlier write
cluster_wait = inline_ptx("barrier.cluster.wait;", "")
_mapa = inline_ptx("mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", pure=True)

threadfence = inline_ptx("fence.acq_rel.gpu;", "")
atomic_increment = inline_ptx("atom.relaxed.gpu.global.add.u32 $0, [$1], 1;", "=r,l")  # gives the old value

_wait_for_previous = inline_ptx("griddepcontrol.wait;", "")
_launch_next = inline_ptx("griddepcontrol.launch_dependents;", "")


@device_function
def cluster_sync() -> None:
    """Waits for every thread of the cluster, and sees what they wrote."""
    cluster_arrive()
    cluster_wait()


@device_function
def map_to_rank(pointer: Pointer, rank: Any) -> Pointer:
    """The same place in the shared memory of the cluster's block `rank`."""
    return Pointer(pointer.dtype, np.int32(_mapa(pointer, rank)), "shared")


@device_function
def wait_for_previous_kernel() -> None:
    """Must come before a kernel's first access to global memory, if it is launched to overlap the one before."""
    if current_target().has_clusters:
        _wait_for_previous()


@device_function
def allow_next_kernel() -> None:
    """Lets the next kernel start to set itself up. It still waits for all of this one's results."""
    if current_target().has_clusters:
        _launch_next()
