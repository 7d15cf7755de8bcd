"""Each exercise passes its solution and other good answers, and fails those that its lesson warns of."""

import pytest
from support.lessons import COURSE

from cutlass_numba.course.submission import grade_file

THREAD_FOR_EACH_ROW = """
@cn.jit
def by_rows(a, x, y):
    row = cuda.grid(1)
    if row < len(y):
        total = np.float32(0)
        for k in range(len(x)):
            total += a[row, k] * x[k]
        y[row] = total

def my_matrix_times_vector(a, x, y):
    by_rows[cn.ceil_div(len(y), 64), 64](a, x, y)
"""
THREAD_FOR_EACH_RESULT = """
@cn.jit
def by_results(weights, x, out):
    i, row = cuda.grid(2)
    if i < x.shape[1]:
        out[row, i] = sum([weights[row, channel] * x[channel, i] for channel in cn.unroll(4)])

def my_mix(weights, x, out):
    by_results[(cn.ceil_div(x.shape[1], 256), 4), 256](weights, x, out)
"""
ROWS_ALONG_X = """
@cn.jit
def rows_along_x(x, bias, out):
    row, column = cuda.grid(2)
    if row < out.shape[0] and column < out.shape[1]:
        out[row, column] = x[row, column] + bias[column]

def my_add_bias(x, bias, out):
    rows_along_x[(cn.ceil_div(out.shape[0], 32), cn.ceil_div(out.shape[1], 8)), (32, 8)](x, bias, out)
"""
END = '\nif __name__ == "__main__":'
# The lesson, the failure, and each piece of its solution with what replaces it.
CHANGES = {
    "rows along x": (1, None, {END: ROWS_ALONG_X + END}),
    "blocks of one thread": (1, "speed", {", 32)": ", 1)", ", 8)), (32, 8)": ", 1)), (1, 1)"}),
    "no guard on the columns": (1, "fault", {" and column < out.shape[1]": ""}),
    "one block of distances": (
        2,
        "speed",
        {
            "    i = cuda.blockIdx.x * 32 + cuda.threadIdx.x\n": "    i = cuda.grid(1)\n",
            "    j = cuda.blockIdx.y * 8 + cuda.threadIdx.y\n": "",
            "if i < len(x) and j < len(y):": "for j in range(len(y) if i < len(x) else 0):",
            "(cn.ceil_div(len(x), 32), cn.ceil_div(len(y), 8)), (32, 8)": "1, 512",
        },
    ),
    "a thread for each row": (3, "speed", {END: THREAD_FOR_EACH_ROW + END}),
    "a thread for each result": (4, "speed", {END: THREAD_FOR_EACH_RESULT + END}),
    "one load at a time": (5, "speed", {"1024, 8\n": "1024, 1\n"}),
    "small blocks": (5, "speed", {"1024, 8\n": "128, 8\n"}),
    "four loads at a time": (5, None, {"1024, 8\n": "1024, 4\n"}),
    "too many blocks": (5, "rule", {"cn.multiprocessors()": "2 * cn.multiprocessors()"}),
    "tiles of 32": (6, None, {"SIZE = 16": "SIZE = 32", "@cn.jit": "@cn.jit(max_threads=1024)"}),
    "tiles of 4": (6, "speed", {"SIZE = 16": "SIZE = 4"}),
    "one barrier": (6, "fault", {"[k, j]\n        cuda.syncthreads()": "[k, j]"}),
    "8 x 8 to a thread": (7, None, {"16, 16, 4 ": "16, 16, 8 "}),
    "1 x 1 to a thread": (7, "speed", {"16, 16, 4 ": "16, 16, 1 "}),
    "a minimum from zero": (7, "result", {"[np.inf]": "[0.0]"}),
    "a swizzle": (
        8,
        None,
        {
            "TILE + 1": "TILE",
            "tile[line, lane]": "tile[line, lane ^ line]",
            "tile[lane, line]": "tile[lane, line ^ lane]",
        },
    ),
    "one step of K": (9, "result", {"range(0, a.shape[2], 16)": "range(0, 16, 16)"}),
    "a wait for every copy": (
        10,
        "speed",
        {"64, 3\n": "64, 2\n", "start_either(step + STAGES - 1)": "start_either(step + 1); cn.arch.cp_async_wait(0)"},
    ),
    "a group too few": (10, "fault", {"cp_async_wait(STAGES - 2)": "cp_async_wait(STAGES - 1)"}),
    "a wrong selector": (11, "result", {"prmt(c, d, 0x7362)": "prmt(c, d, 0x6273)"}),
    "one slice": (12, "speed", {"128, 64, 64": "128, 64, 1"}),
    "32 slices": (12, None, {"128, 64, 64": "128, 64, 32"}),
    "no wait for the box": (13, "fault", {"    arch.mbarrier_wait(landed, 0)\n": ""}),
    "tiles of 32 x 32": (13, None, {"64, 4 ": "32, 8 "}),
    "a ring of one": (14, "speed", {"128, 64, 4, 256": "128, 64, 1, 256"}),
    "a stage given back too soon": (
        15,
        "fault",
        {"if step > 0:\n            give_back(step - 1)": "give_back(step)", "    give_back(steps - 1)\n": ""},
    ),
    "a block for each tile": (15, "rule", {"cn.multiprocessors()": "d.size // (M * N)"}),
    "small tiles": (
        16,
        "speed",
        {
            "(256, 64), stages=4, split=2": "(128, 64), 2",
            "(64, 256), stages=4": "(64, 64), 2",
            "(256, 256))": "(128, 64))",
        },
    ),
}


def failure_of(number, changes, folder):
    (solution,) = (COURSE / "solutions").glob(f"{number:02}_*.py")
    text = solution.read_text("utf-8")
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    (folder / "answer.py").write_text(text, "utf-8")
    (grade,) = grade_file(folder / "answer.py", str(number), seed=0, seconds=600)
    print(grade)
    return grade.failure


@pytest.mark.parametrize("number", [x if x == 1 else pytest.param(x, marks=pytest.mark.sweep) for x in range(1, 17)])
def test_a_solution_passes(number, tmp_path):
    assert failure_of(number, {}, tmp_path) is None


@pytest.mark.sweep
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_solution_gets_the_grade_that_the_lesson_foretells(name, tmp_path):
    number, failure, changes = CHANGES[name]
    assert failure_of(number, changes, tmp_path) == failure
