"""Tables computed by CUTLASS 2.0 itself. They lie beside the checkout or in CUTLASS_TABLES, if anywhere."""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("CUTLASS_TABLES") or Path(__file__).resolve().parents[3] / "shared" / "data")


def records(name):
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text())["records"] if path.exists() else []


def or_skipped(parameters):
    return parameters or [pytest.param(None, marks=pytest.mark.skip(reason="CUTLASS's tables are not here"))]


def table_rows(name, key):
    """The records of a table as pytest parameters, named by `key`; one skipped parameter if it is absent."""
    return or_skipped([pytest.param(record, id=record[key]) for record in records(name)])
