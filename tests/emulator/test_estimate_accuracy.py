"""`estimate` against times that were measured on an H100, by `examples/benchmarks/estimate/measure.py`."""

import importlib
import statistics
from pathlib import Path

import pytest

#: What the model must know, and a kernel whose estimate is far out without it.
TELLING = {
    "ptxas holds loads back": "lesson 03 coalescing: after",
    "atomics queue at a slice of L2": "histogram in global memory",
    "a float in shared memory is updated by swaps": "at random: shared float atomic in 4 bytes",
    "random reads miss L2": "gather from a large table",
    "part of a sector costs a read and a write": "fill with a stride of 16",
    "L2 lets go of a long row": "softmax of 4096 x 4096",
    "L2 lets go between rows of the grid": "rows of blocks that read 128 MiB",
    "neighbours' reads are merged": "TMA load, 4 deep, L2, 2 neighbours alike",
}


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "benchmarks" / "estimate")
    return importlib.import_module("suite")


def ratios(suite, cases):
    measured = suite.measured_seconds()
    return {name: suite.estimated_seconds(case) / measured[name] for name, case in cases.items()}


def test_each_effect_that_the_model_knows_brings_its_kernel_near_the_measured_time(suite):
    cases = suite.cases_of("micro", "kernels", "other kernels", "lessons")
    found = ratios(suite, {name: cases[name] for name in TELLING.values()})
    assert not {effect: found[name] for effect, name in TELLING.items() if not 0.7 < found[name] < 1.4}


@pytest.mark.sweep
def test_the_median_error_is_under_a_fifth_and_no_kernel_is_out_by_a_factor_of_two(suite):
    found = ratios(suite, suite.cases_of(*(group for group in suite.GROUPS if group != "micro")))
    assert statistics.median(abs(ratio - 1) for ratio in found.values()) < 0.2
    assert not {name: ratio for name, ratio in found.items() if not 0.5 < ratio < 2}
