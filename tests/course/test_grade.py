"""`cutlass-numba grade`, on files as students hand them in."""

import json
import time

import pytest
from support.lessons import COURSE

from cutlass_numba.cli import main

HEAD = """
import numpy as np
import cutlass_numba as cn
cuda = cn.cuda
"""
RIGHT = f"""{HEAD}
@cn.jit
def double(x, y):
    i = cuda.grid(1)
    if i < len(x):
        y[i] = 2 * x[i]

def my_double(x, y):
    double[cn.ceil_div(len(x), 256), 256](x, y)
"""
EXERCISE = f"""{RIGHT}
exercise = cn.course.Exercise(
    "my_double",
    arrays=lambda rng, n: [rng.random(n, np.float32), np.empty(n, np.float32)],
    expected=lambda x: 2 * x,
    sizes=[(256,), (300,)],
    timed=(1 << 18,),
    budget=my_double,
    rules={{"no atomics": lambda work: not work.runs("atom") and not work.runs("red")}},
    max_instructions=20_000,
)
"""
LAUNCH = "double[cn.ceil_div(len(x), 256), 256](x, y)"


def changed(*pairs):
    text = RIGHT
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def notebook(*cells):
    cells = [{"cell_type": "code", "source": text.splitlines(keepends=True)} for text in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "Not Python."}, *cells], "nbformat": 4})


@pytest.fixture
def grade(tmp_path, monkeypatch):
    """Gives the exit status and the JSON."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exercise.py").write_text(EXERCISE)

    def grade(contents, *flags, name="answer.py"):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        status = main(["grade", name, "--exercise=exercise.py", *flags])
        return status, json.loads((tmp_path / "grades.json").read_text())

    return grade


def test_a_right_answer_passes_and_the_json_has_format_1(grade, capsys):
    status, found = grade(RIGHT, "--seed=5")
    (record,) = found.pop("grades")
    assert (status, found["format"], found["seed"], found["passed"]) == (0, 1, 5, True)
    assert list(record) == ["file", "exercise", "passed", "checks", "failure", "message", "advice", "estimate"]
    assert record["checks"] == {"faults": True, "results": True, "rules": True, "speed": True}
    assert list(record["estimate"]) == ["gpu", "seconds", "budget_seconds", "bound", "occupancy"]
    assert record["estimate"]["budget_seconds"] == pytest.approx(1.25 * record["estimate"]["seconds"])
    assert "answer.py: my_double: PASSED" in capsys.readouterr().out


ONE_BLOCK = "i = cuda.grid(1)\n    if i < len(x):", "for i in range(cuda.threadIdx.x, len(x), 256):"
FAILURES = {
    "a wrong value": (changed("2 * x[i]", "3 * x[i]"), "result", "which thread"),
    "a grid rounded down": (changed("cn.ceil_div(len(x), 256)", "len(x) // 256"), "result", "44 elements"),
    "a changed input": (changed("y[i] = 2 * x[i]", "y[i] = x[i] = 2 * x[i]"), "result", "its argument 1"),
    "no guard": (changed("i < len(x)", "True"), "fault", "answer.py:10"),
    "a race": (changed("y[i] =", "y[i // 2] ="), "fault", "RaceError"),
    "an endless kernel": (changed("if i < len(x)", "while x[0] < 5"), "limit", "20,000"),
    "one block": (changed(*ONE_BLOCK, "cn.ceil_div(len(x), 256)", "1"), "speed", "more blocks"),
    "a broken rule": (changed("y[i] = 2 * x[i]", "y[i] = x[i]; cuda.atomic.add(y, i, x[i])"), "rule", "no atomics"),
    "NumPy's answer": (changed(LAUNCH, "y[:] = 2 * x"), "host", "on the host"),
    "NumPy's answer, passed on": (changed("256](x, y)", "256](x.copy(), y)"), "host", "its kernels alone"),
    "another kernel when timed": (
        changed(LAUNCH, f"if len(x) > 999:\n        return idle[1, 1]()\n    {LAUNCH}") + "@cn.jit\ndef idle(): pass\n",
        "rule",
        "launches idle",
    ),
    "a stub": (changed(LAUNCH, "raise NotImplementedError"), "unfinished", "not written yet"),
    "another name": (changed("my_double", "twice"), "unfinished", "no function called my_double"),
    "a kernel that does not compile": (changed("2 * x[i]", "np.zeros(3)"), "error", "answer.py:10"),
    "a syntax error": (changed("(x, y):", "(x, y)"), "unreadable", "answer.py:7"),
    "an exception": (RIGHT + "1 / 0\n", "error", "answer.py:14"),
    "an exit with status 0": (RIGHT + "raise SystemExit(0)\n", "error", "exits"),
    "a process that ends": (RIGHT + "import os; os._exit(0)\n", "error", "process ended"),
    "UTF-16": (RIGHT.encode("utf-16"), "unreadable", "UTF-8"),
    "an empty file": ("", "unfinished", "no function"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_has_its_kind_and_says_where_to_look(name, grade):
    contents, kind, words = FAILURES[name]
    status, found = grade(contents)
    (record,) = found["grades"]
    assert (status, found["passed"], record["passed"], record["failure"]) == (1, False, False, kind), record
    assert words in record["message"] + record["advice"] and record["advice"]


@pytest.mark.parametrize(
    "loop", ["while True: pass", "import signal; signal.signal(signal.SIGALRM, signal.SIG_IGN)\nwhile True: pass"]
)
def test_python_that_never_ends_is_stopped_at_the_stated_limit(loop, grade, monkeypatch):
    monkeypatch.setattr("cutlass_numba.course.submission._GRACE_SECONDS", 0.5)
    start = time.monotonic()
    status, found = grade(loop, "--timeout=0.2")
    assert (status, found["grades"][0]["failure"]) == (1, "limit")
    assert "limit of 0.2 s" in found["grades"][0]["message"] and time.monotonic() - start < 30


def test_grading_does_not_fork_its_caller_which_may_have_threads(grade, monkeypatch):
    monkeypatch.delattr("os.fork")
    assert grade("")[1]["grades"][0]["failure"] == "unfinished"


def test_files_are_read_as_editors_and_jupyter_save_them(grade, tmp_path):
    wrong = changed("2 * x[i]", "3 * x[i]")
    cells = "%matplotlib inline\n!pip list", "%%bash\nls -l", f"%%time\n{wrong}", "display(cn)\ncn.jit?"
    (tmp_path / "a.ipynb").write_text(notebook(*cells), "utf-8-sig")
    (tmp_path / "b.ipynb").write_text(notebook("x = 1", "x +"))
    (tmp_path / "c.ipynb").write_text('{"cells": [')
    (tmp_path / "d.py").write_text(f"# µs\n{wrong}", "utf-8-sig", newline="\r\n")
    assert main(["grade", "a.ipynb", "b.ipynb", "c.ipynb", "d.py", "--exercise=exercise.py", "--json=out.json"]) == 1
    grades = json.loads((tmp_path / "out.json").read_text())["grades"]
    assert [x["failure"] for x in grades] == ["result", "unreadable", "unreadable", "result"]
    assert "code cell 2" in grades[1]["message"]


def test_the_exercise_is_found_by_the_name_of_the_function(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_text("def my_transpose(x, out): out[:] = x.T")
    (tmp_path / "b.py").write_text("def transpose(x, out): ...")
    assert main(["grade", "a.py", "b.py"]) == 1
    grades = json.loads((tmp_path / "grades.json").read_text())["grades"]
    assert [(x["exercise"], x["failure"]) for x in grades] == [("my_transpose", "host"), (None, "unfinished")]


def test_a_rule_on_bank_conflicts_names_the_line_that_has_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    solution = (COURSE / "solutions" / "08_bank_conflicts.py").read_text("utf-8")
    (tmp_path / "a.py").write_text(solution.replace("TILE + 1", "TILE"), "utf-8")
    assert main(["grade", "a.py"]) == 1
    assert "= tile[lane, line]" in capsys.readouterr().out.partition("bank conflicts:")[2]


def test_a_broken_exercise_is_not_blamed_on_the_student(grade, tmp_path):
    (tmp_path / "exercise.py").write_text(EXERCISE.replace("lambda x: 2 * x", "lambda x: x[1:]"))
    status, found = grade(RIGHT)
    assert (status, found["grades"][0]["failure"]) == (2, "exercise")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("missing.py", "is not a file"),
        ("--exercise=17", "from 1 to 16"),
        ("--exercise=answer.py", "has no exercise"),
        ("--timeout=0", "above 0"),
        ("--timeout=nan", "above 0"),
        ("--seed=-1", "0 or more"),
        ("--json=answer.py", "would overwrite"),
        ("--json=no/such.json", "cannot be written"),
    ],
)
def test_a_bad_flag_is_refused(flag, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "answer.py").write_text(RIGHT)
    assert main(["grade", "answer.py", flag]) == 2
    assert words in capsys.readouterr().err and (tmp_path / "answer.py").read_text() == RIGHT
