"""Grades a student's file in a process of its own, which is stopped at a time limit."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from cutlass_numba import emulator
from cutlass_numba.course import lessons, source
from cutlass_numba.course.exercise import Exercise
from cutlass_numba.course.grading import graded
from cutlass_numba.course.verdict import Failure, Grade, described, last_own_line
from cutlass_numba.runtime import options

_GRACE_SECONDS = 3  # for the process to say where it was, before it is killed
_PRELOADED = [__name__, "cutlass_numba.compiler.specialiser.entry"]  # imported once for all the files
_RUN_ALL = "the file must run from top to bottom, as after Restart and Run All; correct or remove that line"


class _TimeIsUp(BaseException):
    """Not an `Exception`, which a student's `try` might catch."""


def _interrupt(*_: object) -> NoReturn:
    raise _TimeIsUp


def _overtime(seconds: float, place: str = "") -> Failure:
    message = f"it was stopped at the limit of {seconds:g} s{place}"
    return Failure("limit", message, "look for a loop that never ends, and take large runs out of the file")


def _names_in(path: Path) -> dict[str, Any]:
    codes = source.read(path, str(path))
    try:
        return source.run(codes, path, "submission")
    except SystemExit as error:
        message = f"the file exits before it can be graded{last_own_line(error)}"
        raise Failure("error", message, "remove that line") from None
    except NotImplementedError as error:
        raise Failure("unfinished", described(error), "write that function") from None
    except emulator.EmulatorError as error:
        kind = "limit" if isinstance(error, emulator.LimitError) else "fault"
        raise Failure(kind, described(error), _RUN_ALL) from None  # type: ignore[arg-type]
    except (Exception, KeyboardInterrupt) as error:
        raise Failure("error", described(error), _RUN_ALL) from None


def _grade_of(exercise: Exercise, names: dict[str, Any], seed: int) -> Grade:
    if not callable(answer := names.get(exercise.name)):
        message = f"the file has no function called {exercise.name}"
        return Grade(exercise.name).fail(Failure("unfinished", message, "define it at the top level, with that name"))
    try:
        return graded(exercise, answer, seed)
    except Exception as error:
        message = f"the exercise itself is broken: {described(error)}"
        return Grade(exercise.name).fail(Failure("exercise", message, "tell whoever set it"))


def _wanted(wanted: str | None) -> list[Exercise]:
    return [] if wanted is None else lessons.exercises(wanted)


def _answered(names: dict[str, Any]) -> list[Exercise]:
    """The lessons' exercises for which the file has a function."""
    found = [exercise for name in lessons.built_in() if name in names for exercise in lessons.exercises(name)]
    if not found:
        advice = "keep the name that the lesson gives the function, such as my_add_bias; or pass --exercise"
        raise Failure("unfinished", "the file has no function that answers one of the lessons' exercises", advice)
    return found


def _failed(exercises: list[Exercise], failure: Failure) -> list[Grade]:
    return [Grade(exercise.name).fail(failure) for exercise in exercises] or [Grade().fail(failure)]


def _grades(path: Path, exercises: list[Exercise], seed: int, seconds: float) -> list[Grade]:
    grades: list[Grade] = []
    signal.signal(signal.SIGALRM, _interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with options(backend="emulator"):
            names = _names_in(path)
        exercises = exercises or _answered(names)
        for exercise in exercises:
            grades.append(_grade_of(exercise, names, seed))
    except Failure as failure:
        grades += _failed(exercises, failure)
    except _TimeIsUp as interruption:
        grades += _failed(exercises[len(grades) :], _overtime(seconds, last_own_line(interruption)))
    signal.setitimer(signal.ITIMER_REAL, 0)
    return grades


def _work_apart(path: Path, wanted: str | None, seed: int, seconds: float, folder: str, sender: Connection) -> None:
    """What the file prints and saves is thrown away, and it opens no window."""
    os.setsid()  # so that whatever it starts can be stopped with it
    os.environ["MPLBACKEND"] = "agg"
    sys.argv[1:], sys.dont_write_bytecode = [], True
    with open(os.devnull, "w") as nowhere:
        sys.stdout = sys.stderr = nowhere
        for descriptor in 1, 2:
            os.dup2(nowhere.fileno(), descriptor)
        exercises = _wanted(wanted)
        os.chdir(folder)
        sys.path.append(str(path.parent))
        sender.send(_grades(path, exercises, seed, seconds))


def grade_file(path: Path, wanted: str | None, seed: int, seconds: float) -> list[Grade]:
    """A grade for each exercise that `wanted` names; or without it, for each of the lessons' that the file answers."""
    # A fork of this process could inherit a lock that another of its threads holds. The server has no other threads.
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(_PRELOADED)
    receiver, sender = server.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, receiver, sender:
        process: Any = server.Process(target=_work_apart, args=(path.absolute(), wanted, seed, seconds, folder, sender))
        process.start()
        try:
            is_over = wait([receiver, process.sentinel], seconds + _GRACE_SECONDS)
            if receiver.poll():
                return receiver.recv()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
    if not is_over:
        return _failed(_wanted(wanted), _overtime(seconds))
    message = f"its process ended, with status {process.exitcode}, before it could be graded"
    advice = "look for an exit, or for arrays too large for the memory"
    return _failed(_wanted(wanted), Failure("error", message, advice))
