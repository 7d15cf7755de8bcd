"""Makes the fast path for calls like one that a schedule has just run."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, count
from operator import itemgetter
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.device.problem import Arguments, Result
from cutlass_numba.device.problem.grouped import check_ends, divided_axis
from cutlass_numba.device.schedule import Schedule
from cutlass_numba.errors import DTypeError
from cutlass_numba.fusion.probes import integer_limits
from cutlass_numba.fusion.survey import Survey
from cutlass_numba.numeric.formats import integer_range
from cutlass_numba.quantized.calls import QuantizedRepeat
from cutlass_numba.runtime import Array, as_array
from cutlass_numba.runtime.backends.values import picker
from cutlass_numba.runtime.repeat import ArrayAt, Clash, NumberAt, Repeat, can_repeat
from cutlass_numba.runtime.rows import RowsRepeat, check_index

SCALARS = 2  # alpha and beta come before the numbers that a survey finds


def _condition(arguments: Arguments, numbers: list[Any], passed: dict[int, int]) -> Any:
    """The numbers that are not merely passed to the kernel must stay as they are, and integers must stay in range."""
    fixed = picker([SCALARS + i for i in range(len(numbers)) if i not in passed.values()])
    expected = fixed((0, 0, *numbers))
    ranges = [(SCALARS + i, 0, most) for i, most in integer_limits(arguments.traces.sources, passed)]
    if dtypes.is_integer(arguments.signature.x_dtype):
        ranges += [(i, *integer_range(arguments.signature.x_dtype)) for i in range(SCALARS)]
    if ranges:
        return lambda now: all([least <= now[i] <= most for i, least, most in ranges]) and fixed(now) == expected
    return (lambda now: fixed(now) == expected) if expected else None


def _checks(arguments: Arguments, place: dict[Array, int]) -> Iterator[tuple[int, Callable[[Any], None]]]:
    """Offsets and indices on the host are checked on every call."""
    for array, (whole, index) in arguments.selections.items():
        if index.device is None:
            yield place[index], partial(check_index, whole.shape[0], array in arguments.outs, index.name)
    if arguments.offsets and arguments.offsets.device is None:
        yield place[arguments.offsets], partial(check_ends, *divided_axis(arguments.a, arguments.b))


def repeat_of(schedule: Schedule, arguments: Arguments, survey: Survey, passed: dict[int, int]) -> Repeat | None:
    """It takes a, b, any c and outs, the survey's arrays and any offsets; and alpha, beta and its numbers.

    `passed` says, for some of the traces' sources, which of those numbers each is.
    """
    traces, outs = arguments.traces, list(filter(None, arguments.outs))
    arrays = [*filter(None, (arguments.a, arguments.b, arguments.c)), *outs]
    surveyed = {id(x): i for i, x in enumerate(survey.arrays, len(arrays))}
    if not traces.is_lasting or any(id(x.source) not in surveyed for x in traces.captured):
        return None
    place = {array: i for i, array in enumerate(arrays)} | {x: surveyed[id(x.source)] for x in traces.captured}
    try:
        arrays += map(as_array, survey.arrays)
    except DTypeError:  # one that the function never uses
        return None
    indices = [x.index for x in arguments.selections.values()]
    parts = [x for scaling in arguments.scalings for x in scaling.arrays]
    arrays = [x.selection.whole if x.selection else x for x in arrays]
    for array in filter(None, (arguments.offsets, *(arguments.twin or ()), *indices, *parts)):
        place[array] = len(arrays)
        arrays.append(array)
    hazards = [*arguments.hazards(), *((first, second, False) for first, second in combinations(outs, 2))]
    clashes = [Clash.of(arrays, place[out], place[other], alike and not out.selection) for out, other, alike in hazards]
    is_apart = not any(clash.occurs([array.pointer for array in arrays]) for clash in clashes)
    unread = arguments.operands if 0 not in arguments.signature.shape else ()  # they are empty only if K is 0
    if not (is_apart and can_repeat(schedule.backend, arrays, unread)) or any(x.is_packed for x in arguments.results):
        return None

    slots, inputs = arguments.slots(0), [ArrayAt(place[x]) if type(x) is Array else x for x in arguments.inputs]
    inputs[slots.alpha], inputs[slots.beta] = NumberAt(0), NumberAt(1) if arguments.c else 0
    for source, number in passed.items():
        inputs[slots.sources + source] = NumberAt(SCALARS + number)
    made, new = [x.storage for x in arguments.outputs if isinstance(x, Result)], count(len(arrays))
    outputs = [next(new) if isinstance(x, Result) else place[x] for x in arguments.outputs]
    workspace = ArrayAt(next(new)) if schedule.workspace_bytes else 0
    if workspace:
        made.append(((schedule.workspace_bytes,), dtypes.uint8))

    launches, results = [phase.launch for phase in schedule.phases], picker(outputs)
    kind = QuantizedRepeat if arguments.scalings else Repeat
    repeat = kind(schedule.backend, launches, arrays, [workspace, *inputs, *map(ArrayAt, outputs)], made)
    if isinstance(repeat, QuantizedRepeat):
        repeat.formats = [(i, x.scaling.format) for i, x in enumerate(arrays) if x.scaling]
    repeat.written = repeat.writable = [place[out] for out in outs]
    repeat.clashes, repeat.condition = clashes, _condition(arguments, survey.numbers, passed)
    repeat.result = (lambda each: tuple(results(each))) if traces.is_tuple else itemgetter(outputs[0])
    repeat.checks = list(_checks(arguments, place))
    return RowsRepeat(repeat, [place[x] for x in arguments.selections]) if arguments.selections else repeat
