"""Hypothesis draws programs, and a kernel must give what plain Python gives."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_numba as cn

NAMES = ("x", "y", "z")
INPUTS = np.random.default_rng(0).integers(-40, 40, (32, 2)).astype(np.int32)


@dataclass
class Counter(cn.Component):
    step: int
    value: int = cn.mutable(np.int32, 0)

    @cn.device_function
    def bump(self, by):
        if by % 3 == 0:
            return self.value
        self.value += by * self.step
        return by


@cn.device_function
def swapped(fragment, by):
    return cn.Fragment.of(np.int32, [fragment[(i + 1) % 3] + by for i in range(3)])


atoms = st.sampled_from([*NAMES, "f[0]", "f[2]", "g[1]", "counter.value", "np.int32(5)", "np.int32(-3)"])
numbers = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*&|^"), inner),
        st.builds("({} {} {})".format, inner, st.sampled_from(["//", "%", ">>", "<<"]), st.integers(1, 9)),
        st.builds("({} {} (({}) | 1))".format, inner, st.sampled_from(["//", "%"]), inner),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner),
        st.builds("({} if {} < {} else {})".format, inner, inner, inner, inner),
        st.builds("counter.bump({})".format, inner),
    ),
    max_leaves=4,
)
tests = st.builds("{} {} {}".format, numbers, st.sampled_from(["<", ">=", "==", "!="]), numbers)
conditions = st.one_of(tests, st.builds("{} {} not {}".format, tests, st.sampled_from(["and", "or"]), tests))


@st.composite
def statements(draw, depth, in_loop):
    lines = []
    for _ in range(draw(st.integers(1, 3))):
        kinds = ["assign", "swap", "element", "field", "rebind"] + ["if", "for", "unroll", "while", "leave"] * (
            depth > 0
        )
        kind, value = draw(st.sampled_from(kinds)), draw(numbers)
        if kind in ("assign", "element", "field"):
            targets = {"assign": NAMES, "element": ("f[0]", "f[1]", "g[2]"), "field": ("counter.value",)}[kind]
            lines.append(f"{draw(st.sampled_from(targets))} {draw(st.sampled_from(['=', '+=', '^=']))} {value}")
        elif kind == "swap":
            lines.append(draw(st.sampled_from(["x, y = y, x", "f, g = g, f", "y, z, x = f", "f[:2] = g[1:]"])))
        elif kind == "rebind":
            lines.append(
                draw(st.sampled_from([f"f = swapped(g, {value})", "g = f.copy()", f"counter = Counter(2, {value})"]))
            )
        elif kind == "leave":
            ways = ["return (x, y, z, *f, *g, counter.value)"] + ["break", "continue"] * in_loop
            lines += [f"if {draw(conditions)}:", f"    {draw(st.sampled_from(ways))}"]
        else:
            heads = {
                "if": [f"if {draw(conditions)}:"],
                "for": [f"for i{depth} in range({value} % 4):", f"    z += i{depth}"],
                "unroll": [f"for i{depth} in cn.unroll(2):", f"    g[i{depth}] += x"],
                "while": [f"n{depth} = {value} % 4", f"while n{depth} > 0:", f"    n{depth} -= 1"],
            }
            lines += heads[kind] + [f"    {line}" for line in draw(statements(depth - 1, in_loop or kind != "if"))]
            if draw(st.booleans()):
                lines += ["else:", *(f"    {line}" for line in draw(statements(depth - 1, in_loop)))]
    return lines


def check_program(lines):
    start = [
        "z, counter = np.int32(1), Counter(3, x)",
        "f, g = cn.Fragment.of(np.int32, (x, y, 7)), cn.Fragment(np.int32, 3)",
    ]
    body = [*start, *lines, "return (x, y, z, *f, *g, counter.value)"]
    scope = {"np": np, "cn": cn, "Counter": Counter, "swapped": swapped, "__name__": "drawn"}
    exec("def program(x, y):\n" + "".join(f"    {line}\n" for line in body), scope)
    program = cn.device_function(scope["program"])

    @cn.jit
    def kernel(inputs, out):
        thread = cn.cuda.threadIdx.x
        for i, value in enumerate(program(inputs[thread, 0], inputs[thread, 1])):
            out[thread, i] = value

    with np.errstate(all="ignore"):
        expected = np.array([program(*row) for row in INPUTS])
    out = np.zeros(expected.shape, np.int32)
    kernel[1, len(INPUTS)](INPUTS, out)
    np.testing.assert_array_equal(out, expected)


@settings(max_examples=120)
@given(statements(2, False))
def test_a_drawn_program_gives_what_plain_python_gives(lines):
    check_program(lines)


@pytest.mark.sweep
@settings(max_examples=1500)
@given(statements(3, False))
def test_many_deeper_programs_give_what_plain_python_gives(lines):
    check_program(lines)
