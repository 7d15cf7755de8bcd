"""`estimate`. Expected values come from the H100's data sheet, and from counting by hand."""

import linecache
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.timed import of_gemm, of_scale, of_transpose, scale

import cutlass_numba as cn
from cutlass_numba.emulator import estimate

cuda = cn.cuda
PEAK_BYTES, PEAK_FLOAT32, PEAK_FLOAT16 = 3.35e12, 67e12, 989e12


@cn.jit
def horner(x, turns):
    value = x[cuda.grid(1)]
    for _ in range(turns[0]):
        for _ in cn.unroll(16):
            value = value * value + np.float32(0.25)
    x[cuda.grid(1)] = value


@cn.jit
def count_up(turns, by):
    cuda.atomic.add(turns, 0, by)


def test_a_stream_is_bound_by_device_memory_and_its_bytes_and_operations_are_counted():
    e = of_scale()
    assert (e.bound, e.occupancy, e.flops) == ("device memory", 1, 1 << 24)
    assert e.memory_bytes == pytest.approx(8 << 24, rel=0.01)
    assert 1 < e.seconds / (e.memory_bytes / PEAK_BYTES) < 1.5


def test_a_strided_load_pays_for_what_it_does_not_use():
    assert of_scale(1 << 21, stride=8).memory_bytes == pytest.approx((32 + 4) << 21, rel=0.01)


def test_shared_memory_limits_the_occupancy_and_exposes_latency():
    e = of_scale(shared_bytes=100_000)
    assert (e.occupancy, e.longest.resident_blocks, e.longest.limited_by) == (0.25, 2, "shared memory")
    assert e.bound == "latency" and e.seconds > 2 * of_scale().seconds


def test_bank_conflicts_take_time_on_their_own_line():
    plain, padded = of_transpose(0), of_transpose(1)
    assert (plain.bound, padded.bound) == ("shared memory", "device memory")
    assert plain.seconds > 1.2 * padded.seconds
    line, share = next(iter(plain.lines.items()))
    assert "value = tile[j, i + down]" in linecache.getline(*line) and share > 0.7
    assert sum(plain.lines.values()) == pytest.approx(1)
    assert "value = tile[j, i + down]" in str(plain) and "not a measurement" in str(plain).splitlines()[0]


@pytest.mark.parametrize("turns", [100, 1_000_003])
def test_every_turn_of_a_loop_counts_however_long_it_is(turns):
    x = np.zeros(132 * 2048, np.float32)
    e = estimate(lambda: horner[132 * 8, 256](x, np.array([turns])))
    assert (e.bound, e.flops) == ("arithmetic", 32 * turns * x.size)
    assert 1 < e.seconds / (e.flops / PEAK_FLOAT32) < 1.6


def test_a_loop_that_ends_on_equality_is_not_leapt_over():
    @cn.jit
    def until(x, last):
        i, value = np.int64(0), x[0]
        while i != last:
            i, value = i + 4, value * value
        x[0] = value

    assert estimate(lambda: until[1, 1](np.zeros(1, np.float32), 4 * 777_777)).flops == 777_777
    with pytest.raises(cn.emulator.LimitError, match="has not ended"):
        estimate(lambda: until[1, 1](np.zeros(1, np.float32), -1))


def test_blocks_with_unequal_work_are_sampled_fairly_and_the_longest_sets_the_time():
    @cn.jit
    def by_block(x, turns):
        value = x[cuda.threadIdx.x]
        for _ in range(turns[cuda.blockIdx.x]):
            value *= value
        x[cuda.threadIdx.x] = value

    def of(turns):
        return estimate(lambda: by_block[len(turns), 64](np.zeros(64, np.float32), turns))

    rising, lone = np.arange(8000) // 40, np.zeros(8000, np.int64)
    assert of(rising).flops == pytest.approx(64 * rising.sum(), rel=0.05)
    lone[0] = 10_000
    assert of(lone).seconds == pytest.approx(of(lone[:1]).seconds, rel=0.2)


def test_lanes_that_add_to_one_integer_take_turns_unless_the_code_shows_that_it_is_one():
    @cn.jit
    def count_by(counts, index):
        cuda.atomic.add(counts, index[cuda.grid(1)], 1)

    counts, index = np.zeros(1, np.int32), np.zeros(1 << 18, np.int32)
    combined = estimate(lambda: count_up[1024, 256](counts, np.int32(1)))
    assert estimate(lambda: count_by[1024, 256](counts, index)).seconds > 15 * combined.seconds


def test_a_warps_reduction_is_not_taken_for_an_atomic():
    warp_sum = cn.inline_ptx("redux.sync.add.s32 $0, $1, 0xffffffff;", "=r,r")

    @cn.jit
    def count_lanes(counts):
        counts[cuda.grid(1)] = warp_sum(np.int32(1))

    counts = np.zeros(1 << 22, np.int32)
    assert estimate(lambda: count_lanes[1 << 14, 256](counts)).memory_bytes == pytest.approx(counts.nbytes, rel=0.01)


def test_one_block_is_too_few():
    assert estimate(lambda: horner[1, 256](np.zeros(256, np.float32), np.array([100]))).bound == "too few blocks"


def test_a_launch_is_steered_by_what_an_earlier_one_wrote_and_no_array_changes():
    x, turns = np.arange(64, dtype=np.float32), np.array([5])
    e = estimate(lambda: (count_up[2, 1](turns, 10), horner[1, 64](x, turns)))
    assert [launch.flops for launch in e.launches] == [0, 32 * 25 * 64]
    assert e.seconds == sum(launch.seconds for launch in e.launches)
    assert turns == 5 and np.array_equal(x, np.arange(64))


def test_a_kernel_that_is_steered_by_its_own_stores_changes_no_array():
    @cn.jit
    def take_tickets(counter, x):
        while (ticket := cuda.atomic.add(counter, 0, 1)) < len(x):
            x[ticket] *= x[ticket]

    counter, x = np.zeros(1, np.int32), np.full(50, 3, np.float32)
    assert estimate(lambda: take_tickets[1, 1](counter, x)).flops == 50
    assert counter == 0 and np.all(x == 3)


def test_a_kernel_runs_as_usual_after_its_estimates():
    x, y = np.ones((2, 32), np.float32)
    for _ in range(3):  # which is enough for the fast path
        estimate(lambda: scale[1, 32](x, y, 1))
    assert np.all(y == 1)
    with cn.options(gpu="H100"):
        scale[1, 32](x, y, 1)
    assert np.all(y == 3)


def test_a_large_product_is_estimated_in_seconds():
    of_gemm(4096)  # which compiles
    start = time.process_time()
    e = of_gemm(4096)
    assert time.process_time() - start < 10
    assert e.flops == pytest.approx(2 * 4096**3, rel=0.04)  # 512 tiles among 132 blocks, of which some are sampled
    assert 1 < e.seconds / (e.flops / PEAK_FLOAT16) < 1.7


@pytest.mark.parametrize(
    ("function", "gpu", "error", "words"),
    [
        (print, "A100", cn.ConfigError, "no figures.*'H100'"),
        (print, "H9000", cn.ConfigError, "H9000"),
        (None, "H100", cn.DTypeError, "lambda"),
        (scale[1, 32], "H100", cn.DTypeError, "arguments"),
        (lambda: None, "H100", cn.ConfigError, "launched no kernel"),
        (lambda: scale[1, 32, 0, 300_000](np.ones(32), np.ones(32), 1), "H100", cn.ConfigError, "shared"),
    ],
)
def test_what_cannot_be_estimated_is_refused(function, gpu, error, words):
    with pytest.raises(error, match=words):
        estimate(function, gpu=gpu)


def test_blocks_that_take_their_work_from_a_counter_share_it_with_those_that_are_not_sampled():
    @cn.jit
    def from_a_queue(counter, x):
        ticket = cuda.shared.array(1, np.int32)
        while True:
            if cuda.threadIdx.x == 0:
                ticket[0] = cuda.atomic.add(counter, 0, 1)
            cuda.syncthreads()
            row = ticket[0]
            cuda.syncthreads()
            if row >= len(x):
                break
            x[row, cuda.threadIdx.x] *= np.float32(3)

    @cn.jit
    def by_threads(counter, x):
        while (ticket := cuda.atomic.add(counter, 0, 1)) < len(x):
            x[ticket] *= np.float32(3)

    counter, x = np.zeros(1, np.int32), np.zeros((528 * 20, 256), np.float32)
    for kernel, work in (from_a_queue, x), (by_threads, x.reshape(-1)):
        e = estimate(partial(kernel[528, 256], counter, work))
        assert e.flops == pytest.approx(x.size, rel=0.06)
        assert counter == 0


def test_the_time_of_a_maths_function_or_a_long_division_goes_to_its_line_of_python():
    @cn.jit
    def power(x):
        x[cuda.grid(1)] **= 1.5

    @cn.jit
    def least_factor(x):
        number, factor = x[cuda.grid(1)], 2
        while factor * factor <= number:
            if number % factor == 0:
                break
            factor += 1
        x[cuda.grid(1)] = factor

    for kernel, value, text in (power, 2.0, "**= 1.5"), (least_factor, 10007, "number % factor"):
        lines = estimate(partial(kernel[1024, 256], np.full(1 << 18, value))).lines
        assert {file for file, _ in lines} == {__file__}
        assert sum(share for line, share in lines.items() if text in linecache.getline(*line)) > 0.8


def test_a_profile_names_only_lines_that_the_user_can_read():
    @cn.jit
    def power(x):
        x[0] **= 1.5

    with cn.emulator.profile() as report:
        power[1, 1](np.full(1, 2.0))
    assert {file for file, line in report.lines if line} == {__file__}


def test_many_launches_print_on_one_screen():
    x, y = np.zeros((2, 1 << 16), np.float32)
    repeated = estimate(lambda: [scale[256, 256](x, y, 1) for _ in range(30)])
    assert len(repeated.launches) == 30 and str(repeated).count("occupancy") == 2  # the first has a cold cache
    assert "for each of 29 launches" in str(repeated)
    different = estimate(lambda: [scale[blocks, 256](x, y, 1) for blocks in (*range(1, 20), 256)])
    assert str(different).count("occupancy") == 6 and "256 blocks" in str(different)
    assert "14 other launches" in str(different).splitlines()[-1]


def test_a_bound_that_shared_memory_and_l1_make_together_says_so():
    launch = of_transpose(0).longest
    assert "together" not in str(launch)
    shared = replace(launch, bound="shared memory", utilization={"L2": 0.5, "shared memory": 0.45, "L1": 0.2})
    assert "shared memory and L1 are one piece of hardware: 65% together" in str(shared)
