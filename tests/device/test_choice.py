"""The search and the cost model, for an H100. Nothing is compiled but where a test runs its choice."""

from math import ceil

import numpy as np
import pytest
from support.arrays import small_integers
from support.loops import tma_operands

import cutlass_numba as cn
from cutlass_numba.device import config as config_module
from cutlass_numba.device.choice import FAMILIES, Machine, choose, family, hierarchies
from cutlass_numba.device.planner import Planner
from cutlass_numba.device.problem import NOTHING_FUSED, Alignments, Arithmetic, Extent, Form, Settings, lower
from cutlass_numba.target import HOPPER, TARGETS

H100 = Machine(HOPPER, HOPPER.shared_bytes, 132)
H200 = H100._replace(model="NVIDIA H200")
BF16 = Form(Arithmetic.of(cn.bfloat16, cn.bfloat16, None, None), (True, True), 2)


def chosen(m, n, k, form=BF16, machine=H100, **given):
    return choose(form, Extent(1, m, n, k), cn.GemmConfig(**given), machine).config


def blocks(config, m, n):
    m, n = (n, m) if config.swap_operands else (m, n)
    return ceil(m / config.threadblock[0]) * ceil(n / config.threadblock[1]) * config.split_k * config.cluster[2]


def padded_rows(config, rows):
    span = config.threadblock[config.swap_operands] * config.cluster[config.swap_operands]
    return ceil(rows / span) * span


def test_a_large_problem_gets_the_largest_tiles_and_no_split():
    config = chosen(8192, 8192, 8192)
    assert (config.op_class, config.split_k, config.cluster[2]) == ("wgmma", 1, 1)
    assert config.threadblock[0] * config.threadblock[1] >= 128 * 192 and config.stages >= 3


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (256, 256, 65536), (16, 8192, 8192)], ids=str)
def test_a_smaller_result_is_still_spread_over_most_of_the_gpu_in_one_wave(shape):
    assert 64 <= blocks(chosen(*shape), *shape[:2]) <= 132


@pytest.mark.parametrize("n", [3072, 5120, 6144, 9216])
def test_a_few_rows_get_one_block_for_nearly_every_multiprocessor(n):
    assert 120 <= blocks(chosen(4, n, 5120), 4, n) <= 132


def test_a_short_k_is_not_divided():
    short = chosen(128, 128, 64)
    assert (short.split_k, short.cluster[2]) == (1, 1)


def test_uneven_groups_get_shorter_tiles_than_a_batch_and_share_only_their_rows():
    def tiling(form):
        config = choose(form, Extent(128, 512, 2048, 1536), cn.GemmConfig(swap_operands=False), H100).config
        return config.threadblock[0] * config.cluster[0], config.cluster[1]

    assert tiling(BF16)[0] >= 256 and tiling(BF16._replace(is_stacked=True)) == (128, 2)


def test_a_choice_does_not_depend_on_the_sizes_that_came_before():
    sizes = [1, 7, 16, 17, 100, 128, 129, 190, 500, 512, 513, 3000]
    forwards = [chosen(m, 4096, 4096, swizzle=7) for m in sizes]
    backwards = [chosen(m, 4096, 4096, machine=H100._replace(model="another"), swizzle=7) for m in sizes[::-1]]
    assert forwards == backwards[::-1] and len(set(forwards)) > 3


@pytest.mark.parametrize(
    ("dtype", "math", "arch", "expected"),
    [
        (np.float16, None, "sm_90a", "wgmma"),
        (np.float16, None, "sm_100", "tensorop"),
        (np.float32, None, "sm_90a", "simt"),
        (np.float32, "tf32", "sm_80", "tensorop"),
        (np.float64, None, "sm_75", "simt"),
    ],
)
def test_the_best_instruction_that_a_generation_has_is_chosen(dtype, math, arch, expected):
    dtype, target = np.dtype(dtype), TARGETS[arch]
    form = Form(Arithmetic.of(dtype, dtype, None, math), (True, True), 4)
    assert chosen(1024, 1024, 1024, form, Machine(target, target.shared_bytes, 100)).op_class == expected


@pytest.mark.parametrize("given", [{"stages": 3}, {"split_k": 5}, {"cluster": (2, 1, 1)}, {"swap_operands": True}])
def test_every_candidate_honours_what_was_given(given):
    ((name, value),) = given.items()
    found = list(hierarchies(BF16, Extent(1, 512, 512, 4096), cn.GemmConfig(**given), H100))
    assert len(found) > 5 and {getattr(x.config, name) for x in found} == {value}


def test_a_new_family_is_one_registered_class(monkeypatch):
    monkeypatch.setattr(config_module, "OP_CLASSES", list(config_module.OP_CLASSES))
    monkeypatch.setattr(family, "OP_CLASSES", config_module.OP_CLASSES)
    simt = type(next(x for x in FAMILIES if x.op_class == "simt"))

    @family.register
    class Tall(simt):
        op_class, tiles = "tall", ((64, 16),)

        def priority(self, form):
            return None

    try:
        a, b = small_integers(40, 24, dtype=np.float32), small_integers(24, 20, dtype=np.float32)
        plan = cn.plan(a, b, config=cn.GemmConfig(op_class="tall"))
    finally:
        FAMILIES.pop()
    assert plan.config.threadblock[:2] == (64, 16) and "tall" in plan.explain()
    np.testing.assert_array_equal(plan(a, b), a @ b)


def assembles_or_is_refused(threadblock, warp=None, **kw):
    a = np.ones((8, 8), np.float16)
    try:
        plan = cn.plan(a, a.T, config=cn.GemmConfig(op_class="wgmma", threadblock=threadblock, warp=warp), **kw)
    except cn.ConfigError:
        return False
    return plan.resources.registers > 0


def test_a_tile_is_refused_just_where_the_assembler_would_refuse_it():
    assert assembles_or_is_refused((192, 200, 64)) and not assembles_or_is_refused((192, 208, 64))


@pytest.mark.sweep
@pytest.mark.parametrize("prologue", [None, np.negative])
@pytest.mark.parametrize("rows", [64, 128, 192, 256])
def test_the_widest_tile_that_is_accepted_assembles(rows, prologue):
    widths = range(256, 0, -8)
    assert any(assembles_or_is_refused((rows, n, 64), (64, n, 64), prologue_a=prologue) for n in widths)


def test_rows_that_start_inside_the_caches_lines_get_more_multicast():
    def sharers(alignments):
        config = next(hierarchies(BF16, Extent(1, 3000, 3000, 4096), cn.GemmConfig(), H100, alignments)).config
        return config.cluster[0] * config.cluster[1]

    assert sharers(Alignments(16, 16)) == 4 > sharers(Alignments())


def test_a_problem_reports_the_pitch_that_the_multiply_will_find():
    a, b = np.ones((64, 72), np.float16), np.ones((72, 99), np.float16)[:, :96]
    planner = Planner(Settings())
    arguments = planner.arguments(a, b, None, 1, 1, None, NOTHING_FUSED)
    assert lower(arguments, arguments.slots()).alignments == (16, 128, 64)  # b is repacked


@pytest.mark.parametrize("rows", [204, 264, 320, 541, 690])
def test_a_few_hundred_rows_are_padded_by_little(rows):
    assert padded_rows(chosen(rows, 14336, 4096, machine=H200), rows) <= 1.13 * rows
    if rows > 256:  # with fewer, an H100's slower memory hides the padding
        assert padded_rows(chosen(rows, 14336, 4096), rows) <= 1.13 * rows


def test_an_epilogue_that_reads_a_matrix_is_left_the_registers_for_it_unless_a_long_k_hides_it():
    def area(form, k):
        warp = chosen(8192, 3072, k, form._replace(output_bytes=4)).warp
        return warp[0] * warp[1]

    heavy = BF16._replace(is_light=False)
    assert area(heavy, 768) <= 128 * 128 < min(area(BF16, 768), area(heavy, 8192))


def test_float32_blocks_that_run_in_pairs_are_not_left_an_odd_wave():
    form = Form(Arithmetic.of(np.dtype(np.float32), np.dtype(np.float32), None, None), (True, True), 4)
    config = chosen(1536, 3584, 2048, form, threadblock=(128, 128, 16))
    assert ceil(blocks(config, 1536, 3584) / 132) % 2 == 0


def test_faster_memory_hides_less_padding():
    def padding(machine):
        return sum(padded_rows(chosen(m, 14336, 4096, machine=machine), m) / m for m in range(72, 264, 16))

    assert padding(H200) < padding(H100)


@pytest.mark.parametrize(("n", "k", "is_streamed"), [(4096, 4096, True), (4096, 1024, False), (65536, 4096, False)])
def test_only_what_is_too_large_to_stay_and_is_read_in_one_wave_is_evicted_first(n, k, is_streamed):
    operands = tma_operands(16, n, k, cn.GemmConfig(threadblock=(64, 16, 64), swap_operands=True, split_k=1))
    assert [x.evicts_first.value for x in operands] == [is_streamed] * 2
