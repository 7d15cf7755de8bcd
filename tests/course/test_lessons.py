"""The lessons run, as scripts and as notebooks, and what each says of its estimates is so."""

import ast
import json
import runpy
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from support.arrays import small_integers
from support.lessons import COURSE, LESSONS, run_without_estimates

import cutlass_numba as cn
from cutlass_numba.cli import main


def gain(x):
    return x["before"].seconds / x["after"].seconds


def tensor_cores(estimate):
    return estimate.utilization["tensor cores"]


#: What each lesson's text says, of the names that it leaves.
CLAIMS = {
    1: lambda x: x["before"].bound == "too few blocks" and gain(x) > 100,
    2: lambda x: x["before"].bound == "too few blocks" and gain(x) > 10 and x["after"].utilization["arithmetic"] < 0.15,
    3: lambda x: (x["before"].bound, x["after"].bound) == ("L1", "latency") and gain(x) > 5,
    4: lambda x: 3.8 < gain(x) < 4.2 and 60e-6 < x["after"].seconds < 80e-6 and x["heavy"].bound == "arithmetic",
    5: lambda x: x["before"].bound == "latency" and gain(x) > 2 and x["patient"].seconds < x["after"].seconds,
    6: lambda x: 1.1 < gain(x) < 4 and x["after"].bound == "shared memory",
    7: lambda x: gain(x) > 2.5 and x["after"].occupancy <= x["before"].occupancy / 2,
    8: lambda x: 1 <= gain(x) < 1.25 and x["after"].flops / x["after"].seconds > 67e12 / 2.2,
    9: lambda x: gain(x) > 4 and tensor_cores(x["after"]) < 0.5,
    10: lambda x: gain(x) > 1.2 and tensor_cores(x["after"]) > tensor_cores(x["before"]),
    11: lambda x: gain(x) > 1.1,
    12: lambda x: gain(x) > 1.5 and x["whole"].seconds > 5 * x["sliced"].seconds,
    13: lambda x: 0.95 < gain(x) < 1.1,
    14: lambda x: gain(x) > 1.2,
    15: lambda x: 1.02 < gain(x) < 1.2 and x["after"].bound == "L2",
    16: lambda x: gain(x) > 1.15 and x["after"].seconds < 1.1 * x["library"].seconds,
}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


@each(LESSONS)
def test_a_lessons_kernels_pass_its_own_checks_and_its_exercise_is_open(path, capsys, monkeypatch):
    monkeypatch.setattr(cn.viz.Picture, "save", lambda self, name: name)  # drawing is dear, and the next test does it
    run_without_estimates(path)
    assert "FAILED (unfinished)" in capsys.readouterr().out


@pytest.mark.parametrize("number", [x if x in (3, 4) else pytest.param(x, marks=pytest.mark.sweep) for x in CLAIMS])
def test_a_lesson_prints_what_it_claims_and_saves_its_pictures(number, capsys, tmp_path):
    names = runpy.run_path(str(LESSONS[number - 1]), run_name="__main__")
    printed = capsys.readouterr().out
    assert CLAIMS[number](names), printed
    assert printed.count("not a measurement") >= 2
    assert printed.count("Picture:") == len(list(tmp_path.glob("*.svg"))) > 0


@pytest.mark.gpu
@each([path for path in LESSONS if "\ndef multiply(" in path.read_text("utf-8")])
def test_a_lessons_product_is_exact_on_the_gpu(path):
    lesson = run_without_estimates(path)
    a, b = small_integers(512, 640, dtype=lesson["DTYPE"]), small_integers(640, 768, dtype=lesson["DTYPE"])
    d = np.full((512, 768), 12345, np.int32 if a.dtype == np.int8 else np.float32)
    lesson["multiply"](a, b.copy(lesson["B_ORDER"]), d)
    assert (d == a.astype(np.float64) @ b).all()


def test_a_notebook_has_all_of_its_scripts_code_and_a_students_work_is_never_overwritten(tmp_path, capsys):
    assert main(["course", "mine"]) == 0
    for path in LESSONS:
        cells = json.loads((tmp_path / "mine" / path.name).with_suffix(".ipynb").read_text("utf-8"))["cells"]
        code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
        assert ast.dump(ast.parse(code)) == ast.dump(ast.parse(path.read_text("utf-8")))
        assert cells[0]["source"][0].startswith(f"# {int(path.name[:2])}. ")
    first = tmp_path / "mine" / LESSONS[0].name
    first.write_text("my work")
    assert main(["course", "mine"]) == 0 and first.read_text() == "my work"
    assert main(["course", str(first)]) == 2 and "name another folder" in capsys.readouterr().err


@pytest.mark.sweep
@each(LESSONS)
def test_a_notebook_runs_in_jupyter_and_shows_its_pictures(path):
    nbclient, nbformat, _ = map(pytest.importorskip, ("nbclient", "nbformat", "ipykernel"))
    main(["course", "."])
    notebook = nbformat.read(f"{path.stem}.ipynb", 4)
    nbformat.validate(notebook)
    nbclient.execute(notebook)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in x.get("data", ()) for x in outputs) == path.read_text("utf-8").count("picture.save")


@pytest.mark.sweep
def test_a_wheel_carries_the_lessons(tmp_path):
    for name in "cutlass_numba", "examples/course":
        shutil.copytree(COURSE.parents[1] / name, tmp_path / "source" / name)
    for name in "setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(COURSE.parents[1] / name, tmp_path / "source")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./source"], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("installed")
    for command in ["course", "mine"], ["grade", f"mine/solutions/{LESSONS[0].name}"]:
        subprocess.run([sys.executable, "-m", "cutlass_numba", *command], cwd="installed", check=True)
    assert len(list((tmp_path / "installed" / "mine").glob("*.ipynb"))) == len(LESSONS)
