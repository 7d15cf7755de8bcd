"""What the timer makes of its samples."""

import pytest

from cutlass_numba.runtime.timer import _typical


def test_a_clock_that_falls_between_two_contestants_leaves_their_ratio():
    fast, slow = [1.0] * 3, [1.2] * 3
    seconds = _typical({"first": [*fast, 1.0, *slow], "second": [2 * x for x in (*fast, 1.2, *slow)]})
    assert seconds["second"] / seconds["first"] == pytest.approx(2)


def test_one_contestant_gets_its_median_and_one_outlier_changes_nothing():
    assert _typical({"only": [3.0, 1.0, 50.0]}) == {"only": 3.0}
    assert _typical({"a": [1.0, 9.0, 1.0], "b": [2.0, 2.0, 2.0]}) == pytest.approx({"a": 1.0, "b": 2.0})
