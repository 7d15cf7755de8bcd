import csv
import json
import xml.dom.minidom

import numpy as np
import pytest

from cutlass_numba.cli import main
from cutlass_numba.profiler import run, verify
from cutlass_numba.runtime.arrays.host import to_numpy

HEADER = (
    "Problem,Provider,OperationKind,Operation,Disposition,Status,gemm_kind,m,n,k,A,B,C,D,alpha,beta,split_k_mode,"
    "split_k_slices,batch_count,op_class,accum,cta_m,cta_n,cta_k,cluster_m,cluster_n,cluster_k,stages,warps_m,warps_n,"
    "warps_k,inst_m,inst_n,inst_k,min_cc,max_cc,Bytes,Flops,Flops/Byte,Runtime,GB/s,GFLOPs"
)
SMALL = ["profile", "--n=16", "--k=32", "--A=f16:column", "--B=f16:row", "--providers=cutlass"]


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_sweep_is_verified_and_written_in_cutlass_profilers_columns(tmp_path, backend_name):
    flags = [*SMALL, f"--output={tmp_path}/x", "--tags=run:a", "--beta=2"]
    assert main([*flags, "--m=8,16:32:16", f"--plot={tmp_path}/x.svg"]) == 0
    assert main([*flags, "--m=8", "--append"]) == 0
    assert (tmp_path / "x.gemm.csv").read_text().splitlines()[0] == f"run,{HEADER}"
    found = rows(tmp_path / "x.gemm.csv")
    assert [(row["m"], row["Disposition"]) for row in found] == [(m, "passed") for m in ("8", "16", "32", "8")]
    assert int(found[0]["Flops"]) == 2 * (8 * 16 * 32 + 8 * 16)
    assert all(bool(row["Runtime"]) == (backend_name == "gpu") for row in found)
    assert xml.dom.minidom.parse(str(tmp_path / "x.svg")).documentElement.tagName == "svg"


def test_a_wrong_result_is_reported_and_not_timed(tmp_path, monkeypatch):
    check = verify.verify
    monkeypatch.setattr(
        run.verify, "verify", lambda case, arrays, *rest: check(case, {**arrays, "d": arrays["d"] + 1}, *rest)
    )
    monkeypatch.chdir(tmp_path)
    assert main([*SMALL, "--m=8", "--output=x", "--junit-output=x", "--save-workspace=incorrect"]) == 1
    assert xml.dom.minidom.parse("x.gemm.junit.xml").documentElement.getAttribute("failures") == "1"
    with np.load("gemm_8x16x32_1.npz") as saved:
        np.testing.assert_allclose(saved["d"], saved["a"] @ saved["b"], atol=0.02)
    assert [(row["Disposition"], row["Runtime"]) for row in rows(tmp_path / "x.gemm.csv")] == [("incorrect", "")]


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ([], 1),
        (["--epsilon=0.01"], 1),
        (["--epsilon=0.2"], 0),
        (["--epsilon=0.01", "--nonzero-floor=10000"], 0),
    ],
    ids=str,
)
def test_one_element_that_is_a_tenth_too_large_fails_unless_the_flags_allow_it(flags, status, monkeypatch):
    check = verify.verify

    def check_spoiled(case, arrays, theirs, *rest):
        d = to_numpy(arrays["d"]).copy()
        d.flat[np.abs(d).argmax()] *= 1.1
        check(case, {**arrays, "d": d}, None, *rest)

    monkeypatch.setattr(run.verify, "verify", check_spoiled)
    assert main([*SMALL, "--m=8", *flags]) == status


def test_a_thin_product_with_a_large_operand_is_checked_at_a_sample_of_places(monkeypatch):
    check, seen = verify.assert_gemm_close, []
    monkeypatch.setattr(verify, "WHOLE_OPERAND_ELEMENTS", 4096)
    monkeypatch.setattr(
        verify, "assert_gemm_close", lambda d, *rest, **kw: seen.append(d.shape) or check(d, *rest, **kw)
    )
    assert main([*SMALL, "--m=8,512"]) == 0
    assert seen[0] == (8, 16) and seen[1][-2] <= 50


def test_results_are_sorted_and_notices_stay_off_the_standard_output(capsys):
    assert main([*SMALL, "--m=32,8", "--sort-results", "--use_pdl=false", "--epsilon=0", "--mode=trace"]) == 0
    out, err = capsys.readouterr()
    assert [line.split("x")[0] for line in out.splitlines() if "passed" in line] == ["32", "8", "8", "32"]
    assert err == "cutlass-numba: notice: --use-pdl has no effect: the library decides which launches overlap\n"


def test_the_manifest_is_listed_and_filtered(capsys):
    assert (
        main(["profile", "--mode=enumerate", "--kernels=sgemm", "--cta_m=128", "--A=*:column", "--ignore-kernels=_nt"])
        == 0
    )
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["cutlass_simt_sgemm_128x128_nn"]


def test_a_suite_file_runs_and_a_bad_record_is_named(tmp_path, capsys):
    record, suite = (
        {"group": "tiny", "m": 8, "n": 16, "k": 32, "dtype": "float16", "a": "column", "b": "row"},
        tmp_path / "suite.json",
    )
    suite.write_text(json.dumps({"format": 1, "records": [record]}))
    assert main(["profile", f"--suite={suite}"]) == 0
    suite.write_text(json.dumps({"records": [record, {**record, "a": "diagonal"}]}))
    assert main(["profile", f"--suite={suite}"]) == 2
    assert "record 2" in capsys.readouterr().err


def test_info_names_the_back_end_and_the_cache(capsys, backend_name):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert all(words in text for words in (backend_name, "cache folder", "numba-cuda"))
