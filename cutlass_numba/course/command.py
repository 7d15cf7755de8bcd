"""`cutlass-numba course` and `cutlass-numba grade`."""

import argparse
import dataclasses
import json
import secrets
from pathlib import Path

import cutlass_numba
from cutlass_numba.course import lessons
from cutlass_numba.course.submission import grade_file
from cutlass_numba.errors import ConfigError

FORMAT = 1
_LONGEST_SECONDS = 86400


def add_course_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="where to put them; a file that is there already is left alone")


def course(flags: argparse.Namespace) -> int:
    written, kept = lessons.copy_to(flags.folder)
    print(f"Wrote {len(written)} files to {flags.folder}" + f", and kept {len(kept)} that were there" * bool(kept))
    first = min(path for path in written + kept if path.suffix == ".py")
    print(f"Start with `python {first}`, or open {first.with_suffix('.ipynb')} in Jupyter")
    return 0


def add_grade_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="a student's script or notebook")
    add("--exercise", help="a lesson's number, or a file with exercises of your own (default: those that FILE answers)")
    add("--json", type=Path, default=Path("grades.json"), help="where to write the grades (default: %(default)s)")
    add("--timeout", type=float, default=180, metavar="SECONDS", help="the limit for each file (default: %(default)s)")
    add("--seed", type=int, help="draws the inputs of an earlier run again (default: new inputs)")


def _check(flags: argparse.Namespace) -> None:
    if not 0 < flags.timeout <= _LONGEST_SECONDS:
        raise ConfigError(f"--timeout={flags.timeout:g} must be above 0, and at most {_LONGEST_SECONDS} seconds")
    if flags.seed is not None and flags.seed < 0:
        raise ConfigError(f"--seed={flags.seed} must be 0 or more")
    if flags.json.suffix.lower() in (".py", ".ipynb") or flags.json.resolve() in map(Path.resolve, flags.files):
        raise ConfigError(f"--json={flags.json} would overwrite a student's file; name a .json file for the grades")
    if missing := [path for path in flags.files if not path.is_file()]:
        raise ConfigError(f"{missing[0]} is not a file; name scripts or notebooks, as in `grade handed_in/*`")
    if flags.exercise is not None:
        lessons.exercises(flags.exercise)  # which refuses one that cannot be used


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"--json={path} cannot be written: {error.strerror}") from None


def grade(flags: argparse.Namespace) -> int:
    """0 if every file passes, 1 if one fails, and 2 if an exercise is broken."""
    _check(flags)
    seed = secrets.randbits(32) if flags.seed is None else flags.seed
    _write(flags.json, "")  # so that an interrupted run does not leave an earlier one's grades
    records = []
    for path in flags.files:
        for result in grade_file(path, flags.exercise, seed, flags.timeout):
            print(f"{path}: {result}".encode(errors="replace").decode(), flush=True)
            records.append({"file": str(path), **dataclasses.asdict(result)})
    passes = sum(record["passed"] for record in records)
    heading = {"format": FORMAT, "version": cutlass_numba.__version__, "seed": seed, "passed": passes == len(records)}
    _write(flags.json, json.dumps({**heading, "grades": records}, indent=2) + "\n")
    print(f"{passes} of {len(records)} passed. The grades are in {flags.json}")
    if any(record["failure"] == "exercise" for record in records):
        return 2
    return 0 if heading["passed"] else 1
