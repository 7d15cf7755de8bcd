"""Happens-before between the actors of a cluster, as one vector clock for each warp.

An actor is a warp, or an asynchronous unit: a warp's bulk stores, a warpgroup's wgmma, the copies that complete on one
mbarrier. An access is stamped with its time, its actor and its lane:

    | pending: bit 62 | time: from bit 16 | actor: bits 5 to 15 | lane: bits 0 to 4 |

It happens before whatever warp w does next if `stamp < known[w, actor]`. A warp's own entry moves only when it
synchronises, which is what exposes races between its lanes. A second half of each clock says which of the accesses
that it knows have also been through a `fence.proxy.async`.
"""

import numpy as np

from cutlass_numba.emulator.geometry import WARP, Array, Geometry

TIME_SHIFT = 16
ACTOR_SHIFT = 5
ACTOR_MASK = (1 << TIME_SHIFT - ACTOR_SHIFT) - 1
PENDING = 1 << 62
MBARRIER_ACTORS = 64


class Clocks:
    """What each warp of a wave knows to have happened."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.cluster_warps = warps = geometry.block_warps * geometry.cluster_blocks
        # Actors 0 to `warps` are the warps. A warpgroup's wgmma has the number of its first warp, past `first_wgmma`.
        self.first_bulk, self.first_wgmma, self.first_mbarrier = warps, 2 * warps, 3 * warps
        self.actors = 3 * warps + MBARRIER_ACTORS
        self.width = self.actors + warps
        self.known = np.ones((geometry.warps, self.width), np.int64)
        self.actor_of_warp = np.arange(geometry.warps) % warps
        self.identity_of = geometry.lanes % (warps * WARP)
        self.row_of = geometry.lanes // WARP * self.width
        self.time = 1

    @property
    def now(self) -> int:
        """Later than every stamp so far, and no later than any to come."""
        return self.time << TIME_SHIFT

    def empty(self, *shape: int) -> Array:
        """Clocks that know nothing."""
        return np.zeros((*shape, self.width), np.int64)

    def released(self, warps: Array) -> Array:
        """What each of `warps` passes on to those that synchronise with it."""
        rows = self.known[warps]
        rows[np.arange(len(warps)), self.actor_of_warp[warps]] = self.now
        return rows

    def release(self, warps: Array, into: Array, index: Array) -> None:
        """Join each warp's clock into `into[index]`. `index` is sorted."""
        starts = np.flatnonzero(np.concatenate(([True], index[1:] != index[:-1])))
        rows = index[starts]
        into[rows] = np.maximum(into[rows], np.maximum.reduceat(self.released(warps), starts))

    def acquire(self, warps: Array, clocks: Array) -> None:
        self.known[warps] = np.maximum(self.known[warps], clocks)

    def sync_warps(self, warps: Array) -> None:
        self.known[warps, self.actor_of_warp[warps]] = self.now

    def fence_proxy(self, warps: Array) -> None:
        self.known[warps, self.actors :] = self.released(warps)[:, : self.cluster_warps]

    def learn(self, warps: Array | int, actors: Array | int, until: Array | int) -> None:
        """The warps have waited for the accesses of asynchronous actors that are stamped below `until`."""
        self.known[warps, actors] = np.maximum(self.known[warps, actors], until)
