"""Tables computed by CUTLASS 2.0 itself. They lie beside the checkout, where there are any."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "data"


def table_rows(name, key):
    """The records of a table as pytest parameters, named by `key`; one skipped parameter if it is absent."""
    path = FOLDER / f"{name}.json"
    if not path.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"CUTLASS's table {name}.json is not here"))]
    return [pytest.param(record, id=record[key]) for record in json.loads(path.read_text())["records"]]
