"""The rates of shared memory, the caches and device memory, under regular and random accesses."""

import numpy as np
from case import launch

import cutlass_numba as cn
from micro.common import KIB, MIB, RESULTS, SMS, keep, words

cuda, arch = cn.cuda, cn.arch
CASES = {}


@cn.jit
def sweep(x, out, access, step: cn.Constant, lane_bytes, warp_bytes, mask, trips):
    """Each thread makes eight accesses `step` bytes apart, moves on past them, and wraps round at `mask`."""
    at = np.int32(cuda.threadIdx.x % 32 * lane_bytes + cuda.grid(1) // 32 * warp_bytes)
    total = np.uint32(0)
    for _ in cn.rolled(trips):
        at &= mask
        for word in [access(x, at, i * step) for i in cn.unroll(8)]:
            total ^= word
        at += 8 * step
    keep(out, total)


@cn.device_function
def folded(loaded):
    return loaded[0] ^ loaded[-1] ^ loaded[1] ^ loaded[2] if len(loaded) == 4 else loaded[0] + loaded[-1]


def accesses(size):
    """Ways to move `size` bytes, each a function of an array, an offset and a constant offset."""

    def far(x, at, offset):
        return cn.pointer_to(x).offset_bytes(at).offset_bytes(offset)

    def near(x, at, offset):
        return cn.shared_memory().offset_bytes(at).offset_bytes(offset)

    def writing(store, place):
        def write(*where):
            store(place(*where), cn.Fragment.of(np.uint32, [where[1]] * (size // 4)), size)
            return np.uint32(0)

        return write

    def update(*where):
        loaded = arch.global_load(far(*where), size)
        arch.global_store(far(*where), cn.Fragment.of(np.uint32, [word + np.uint32(1) for word in loaded]), size)
        return np.uint32(0)

    add_far = cn.inline_ptx("red.global.add.f32 [$0], $1;", "l,r")
    count_far = cn.inline_ptx("red.global.add.u32 [$0], $1;", "l,r")
    add_near_float = cn.inline_ptx("red.shared.add.f32 [$0], 0f3F800000;", "r")
    count_near = cn.inline_ptx("red.shared.add.u32 [$0], 1;", "r")
    add_near = cn.inline_ptx("red.shared.add.u32 [$0], $1;", "r,r")
    return {
        "load": lambda *where: folded(arch.global_load(far(*where), size)),
        "load past L1": lambda *where: folded(arch.global_load(far(*where), size, bypass_l1=True)),
        "store": writing(arch.global_store, far),
        "update": update,
        "atomic": writing(lambda place, value, _: add_far(place, value), far),
        "integer atomic": writing(lambda place, value, _: count_far(place, value), far),
        "shared float atomic": writing(lambda place, value, _: add_near_float(place), near),
        "shared count": writing(lambda place, value, _: count_near(place), near),
        "shared load": lambda *where: folded(arch.shared_load(near(*where), size)),
        "shared store": writing(arch.shared_store, near),
        "shared atomic": writing(lambda place, value, _: add_near(place, value), near),
        "shared ldmatrix": lambda *where: folded(arch.ldmatrix(near(*where))),
    }


ACCESSES = {size: accesses(size) for size in (4, 8, 16)}


def sweep_case(kind, size, lane_bytes, step, warp_bytes, span, trips, blocks=SMS * 4, rotates=False):
    then = ACCESSES[size][kind], step, *np.int32([lane_bytes, warp_bytes, span - 1, trips])
    arrays = words(span + 8 * step, below=1 if kind == "atomic" else None), RESULTS
    shared_bytes = span + 8 * step if kind.startswith("shared") else 0
    return launch(sweep, blocks, 256, *arrays, shared_bytes=shared_bytes, then=then, rotates=rotates)


def add_sweeps(where, patterns, case):
    for kind, size, lane_bytes in patterns:
        CASES[f"{where}: {kind} of {size} bytes, {lane_bytes} apart"] = case(kind, size, lane_bytes)


add_sweeps(
    "on the multiprocessor",
    [("shared load", *pair) for pair in ((4, 4), (4, 128), (8, 8), (16, 16), (8, 0), (16, 0))]
    + [("shared store", 4, 4), ("shared store", 16, 16), ("shared ldmatrix", 16, 16)]
    + [("shared atomic", 4, 4), ("shared atomic", 4, 0), ("shared count", 4, 0)]
    + [("shared float atomic", 4, 4), ("shared float atomic", 4, 8)]
    + [("load", 4, apart) for apart in (0, 4, 8, 32, 128, 132, 160)]
    + [("load", 16, 16), ("load", 16, 144)],
    lambda kind, size, lane_bytes: sweep_case(kind, size, lane_bytes, 512, 0, 16 * KIB, 128),
)
CASES["L1: load of 4 bytes down a column"] = sweep_case("load", 4, 16 * KIB, 4, 0, 512 * KIB, 64)


def streaming(kind, size, lane_bytes, span, laps, blocks, rotates=False):
    """Each warp has a stretch of its own, and together they go `laps` times through the array."""
    step, warps = 32 * lane_bytes, 8 * blocks
    trips = laps * span // (8 * step * warps)
    return sweep_case(kind, size, lane_bytes, step, span // warps, span, trips, blocks, rotates)


add_sweeps(
    "L2",
    [(kind, *pair) for kind in ("load past L1", "store") for pair in ((16, 16), (4, 4), (4, 32), (4, 128))]
    + [("atomic", 4, 4), ("atomic", 4, 32), ("update", 16, 16)],
    lambda *pattern: streaming(*pattern, 8 * MIB, 64, 1024),
)
add_sweeps(
    "L2 from eight multiprocessors",
    [(kind, *pair) for kind in ("load past L1", "store") for pair in ((16, 16), (4, 32), (4, 128))],
    lambda *pattern: streaming(*pattern, MIB, 64, 8),
)
CASES["L2: store of 4 bytes down a column"] = sweep_case("store", 4, 16 * KIB, 4, 512 * KIB + 32, 8 * MIB, 16)
CASES["L2: atomics on one word"] = sweep_case("atomic", 4, 0, 0, 0, KIB, 1, blocks=SMS)
CASES["L2: atomics on one line"] = sweep_case("atomic", 4, 4, 0, 0, KIB, 4, blocks=SMS)
for lines in 2, 8, 64:
    CASES[f"L2: atomics on {lines} lines"] = sweep_case("atomic", 4, 4, 0, 128, 128 * lines, 8, blocks=SMS)
for span in 16, 32, 64:
    CASES[f"L2: laps of {span} MiB"] = streaming("load past L1", 16, 16, span * MIB, 16, 512)
add_sweeps(
    "device memory",
    [(kind, *pair) for kind in ("load", "store") for pair in ((16, 16), (4, 4), (4, 32), (4, 64), (4, 128))]
    + [("update", 16, 16)],
    lambda *pattern: streaming(*pattern, 256 * MIB, 1, 1024, rotates=True),
)
for kind in "load", "store":
    CASES[f"device memory: {kind} of 4 bytes, scattered"] = sweep_case(
        kind, 4, 8 * MIB, 128, KIB, 256 * MIB, 1, 1024, True
    )
for kind, size in ("load", 4), ("load", 16), ("store", 4), ("store", 16), ("update", 4), ("update", 16):
    CASES[f"device memory: {kind} of {size} bytes, warps side by side"] = sweep_case(
        kind, size, size, 1024 * 256 * size, 32 * size, 256 * MIB, 128 // size, 1024, True
    )
for span in 1, 4, 16, 64:
    for kind in "load", "store":
        CASES[f"device memory: {kind} of {span} MiB"] = streaming(kind, 16, 16, span * MIB, 1, 32 * span, rotates=True)


@cn.jit
def stray(x, out, access, mask, trips):
    """Each thread makes eight accesses at a time, to words that follow no pattern."""
    state, total = np.uint32(cuda.grid(1) + 1), np.uint32(0)
    for _ in cn.rolled(trips):
        places = []
        for _ in cn.unroll(8):
            state = np.uint32(np.uint32(state ^ state >> np.uint32(15)) * np.uint32(0x9E3779B1))
            places.append(np.int32(state >> np.uint32(3)) & mask)
        for word in [access(x, at, 0) for at in places]:
            total ^= word
    keep(out, total)


def stray_case(kind, span, trips):
    then, shared_bytes = (ACCESSES[4][kind], *np.int32([span - 4, trips])), span * kind.startswith("shared")
    arrays = words(span, below=1 if kind == "atomic" else None), RESULTS
    return launch(stray, SMS * 4, 256, *arrays, shared_bytes=shared_bytes, then=then, rotates=span > 8 * MIB)


for kind, spans in {
    "load": (64 * KIB, MIB, 16 * MIB, 32 * MIB, 64 * MIB, 256 * MIB),
    "store": (MIB, 32 * MIB, 256 * MIB),
    "atomic": (64, 256, KIB, 4 * KIB, 64 * KIB, MIB, 256 * MIB),
    "integer atomic": (4, 64, 256, KIB, 4 * KIB, 64 * KIB),
    "shared float atomic": (4, 64, KIB, 16 * KIB),
    "shared count": (64, 16 * KIB),
}.items():
    for span in spans:
        CASES[f"at random: {kind} in {span:,} bytes"] = stray_case(kind, span, 16 if span >= 16 * KIB else 1)


@cn.jit
def reread(x, out):
    """Every row of the grid reads the whole array."""
    at = 16 * (cuda.blockIdx.x * 1024 + cuda.threadIdx.x)
    keep(out, sum([ACCESSES[16]["load"](x, at, 4096 * i) for i in cn.unroll(4)]))


for span in 16, 32, 64, 128:
    CASES[f"rows of blocks that read {span} MiB"] = launch(reread, (64 * span, 8), 256, words(span * MIB), RESULTS)
