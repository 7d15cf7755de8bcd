"""What holds across processes: the disk cache, and the cost of importing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys, numpy as np, cutlass_numba as cn
from cutlass_numba.runtime import compile_count
scale, a = float(sys.argv[1]), np.ones((8, 8), np.float16)
functions = {"x": lambda x: x * scale, "y": lambda x: x + scale}
print(*(cn.gemm(a, a, epilogue=functions[name])[0, 0] for name in sys.argv[2]), compile_count(), "numba" in sys.modules)
"""


def start(code, *arguments, **variables):
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in variables.items()}}
    return subprocess.Popen(
        [sys.executable, "-c", code, *arguments], env=environment, stdout=subprocess.PIPE, text=True
    )


def output(process):
    text = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return text.split()


def test_the_cache_serves_later_processes_in_any_order_and_survives_damage(tmp_path):
    folder = {"CUTLASS_NUMBA_CACHE_DIR": tmp_path / "cache"}
    assert output(start(PROGRAM, "2", "xy", **folder)) == ["16.0", "10.0", "2", "True"]
    assert output(start(PROGRAM, "3", "yx", **folder)) == ["11.0", "24.0", "0", "False"]
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert files and not any(path.stat().st_mode & 0o077 for path in files)
    for path in files:
        path.write_bytes(path.read_bytes()[:-40])
    assert output(start(PROGRAM, "2", "x", **folder)) == ["16.0", "1", "True"]


def test_a_cache_that_cannot_be_written_costs_only_a_compile(tmp_path):
    (tmp_path / "file").touch()
    assert output(start(PROGRAM, "2", "x", CUTLASS_NUMBA_CACHE_DIR=tmp_path / "file" / "cache"))[:2] == ["16.0", "1"]


@pytest.mark.parametrize("count", [2, pytest.param(8, marks=pytest.mark.sweep)])
def test_processes_that_share_an_empty_cache_are_all_right(count, tmp_path):
    processes = [start(PROGRAM, str(i), "x", CUTLASS_NUMBA_CACHE_DIR=tmp_path) for i in range(count)]
    assert [float(output(process)[0]) for process in processes] == [8 * i for i in range(count)]


def test_importing_loads_no_framework_compiler_or_driver():
    code = "import sys, cutlass_numba as cn; cn.gemm; print(*{'numba', 'torch', 'jax', 'cupy'} & set(sys.modules))"
    assert output(start(code)) == []


FORKS = """
import os, sys, numpy as np, cutlass_numba as cn
a = np.ones((8, 8), np.float16)
if sys.argv[1] == "use":
    cn.gemm(a, a)
if os.fork() == 0:
    try:
        print(cn.gemm(a, a)[0, 0], flush=True)
    except cn.BackendError as error:
        print("spawn" in str(error), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("before", "expected"), [("import", "8.0"), ("use", "True")])
def test_a_fork_works_after_import_and_says_to_spawn_after_use(before, expected):
    assert output(start(FORKS, before)) == [expected]
