"""Compiling a range of sizes ahead, and sharing the result."""

import os
import subprocess
import sys
import tempfile

import joblib
import numpy as np
import pytest
from support.arrays import small_integers

import cutlass_numba as cn
from cutlass_numba.runtime import compile_count


def test_no_call_in_the_range_compiles_afterwards():
    """A by columns, so that its pitch changes with M and only some sizes need a repack."""
    b, bias = small_integers(16, 24), small_integers(24)
    kw = {"epilogue": lambda x: x * bias - 77, "config": cn.GemmConfig(op_class="tensorop", threadblock=(32, 32, 32))}
    a, c = small_integers(16, 8).T, small_integers(8, 24)
    cn.precompile(a, b, c, out=c, m=range(2, 34), **kw)
    assert (c == small_integers(8, 24)).all()
    before = compile_count()
    for m in 3, 8, 17, 32:
        a, c = small_integers(16, m).T, small_integers(m, 24)
        expected = (a @ b + c) * bias - 77
        np.testing.assert_array_equal(cn.gemm(a, b, c, out=c, **kw), expected)
    assert compile_count() == before


@pytest.mark.parametrize("m", [5, [1.5], range(-1, 4), range(10**12)], ids=str)
def test_sizes_that_are_no_range_of_rows_are_refused(m):
    with pytest.raises(cn.ShapeError, match=r"\bm\b"):
        cn.precompile(np.ones((8, 8)), np.ones((8, 8)), m=m)


PROGRAM = """
import os, sys, numpy as np, cutlass_numba as cn
from cutlass_numba.runtime import compile_count
from cutlass_numba.runtime.caching import disk_cache
a = np.ones((8, 8), np.float16)
with cn.options(gpu="A100"):
    if sys.argv[1] == "build":
        cn.precompile(a, a)
    else:
        disk_cache._UID = 12345  # another user, as far as the cache's rules can tell
        cn.gemm(a, a)
print(compile_count())
"""


@pytest.mark.skipif(os.getuid() != 0, reason="only root's cache is shared")
def test_roots_cache_serves_other_users_only_while_nobody_else_can_write_it():
    def compiles(role):
        environment = os.environ | {"CUTLASS_NUMBA_CACHE_DIR": folder, "PYTHONPATH": os.pathsep.join(sys.path)}
        return int(subprocess.check_output([sys.executable, "-c", PROGRAM, role], env=environment))

    with tempfile.TemporaryDirectory() as folder:
        assert compiles("build") == 1
        entries = [entry.path for entry in os.scandir(f"{folder}/v1-0")]
        assert {os.stat(path).st_mode & 0o77 for path in entries} == {0o44}
        assert {os.stat(path).st_mode & 0o77 for path in (folder, f"{folder}/v1-0")} == {0o55}
        assert compiles("use") == 0
        os.chmod(f"{folder}/v1-0", 0o775)
        assert compiles("use") == 1


IN_PARALLEL = """
import numpy as np, cutlass_numba as cn
from cutlass_numba.runtime import compile_count
a, b, bias = np.ones((8, 256), np.float16), np.ones((256, 256), np.float16), np.ones(256, np.float16)
with cn.options(gpu="H100"):
    cn.precompile(a, b, m=[1, 4096], epilogue=lambda x: cn.math.gelu(x + bias))
print(compile_count())
"""


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="one core has no workers")
def test_the_caller_compiles_nothing_that_its_workers_have(tmp_path):
    environment = os.environ | {"CUTLASS_NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    assert int(subprocess.check_output([sys.executable, "-c", IN_PARALLEL], env=environment)) == 0
