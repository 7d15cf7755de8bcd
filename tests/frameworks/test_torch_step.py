"""A training step that is repeated: it stays right, and costs little memory and host work."""

import cProfile
import functools
import pstats
import weakref
from unittest import mock

import pytest

import cutlass_numba as cn
from cutlass_numba.runtime.backends.emulated import EmulatedLaunch, EmulatorBackend

torch = pytest.importorskip("torch")
from support import interpreter  # noqa: E402

from cutlass_numba.torch import Linear, linear, operator  # noqa: E402
from cutlass_numba.torch.tape import Tapes  # noqa: E402

functional = torch.nn.functional
random = functools.partial(torch.randn, requires_grad=True)
WARM = 5  # steps, after which every fast path is in use


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_with_gradients(got, want, inputs, seed=None):
    seed = torch.randn_like(want) if seed is None else seed
    found = [(y, torch.autograd.grad(y, [x for x in inputs if x.requires_grad], seed)) for y in (got, want)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_repeated_step_sees_new_values_layouts_and_needs():
    epilogue = lambda y, m: functional.glu(y * m.flip(0) + m[1]).tanh()
    usual = lambda: [random(2, 4, 4), random(6, 4), random(6), random(4, 6)]
    changes = [
        lambda x, w, b, m: (x, w, b, m),
        lambda x, w, b, m: (x.transpose(0, 2).contiguous().transpose(0, 2), w.T.contiguous().T, b, m),
        lambda x, w, b, m: (x.detach(), w, b.detach(), m),
        lambda x, w, b, m: (x, w.detach(), b, m.T.contiguous().T),
    ]
    with interpreter.interpreting():
        for change in changes * 4:
            inputs = x, w, b, m = change(*usual())
            got = linear(x, w, b, epilogue=epilogue, epilogue_args=(m,))
            assert_same_with_gradients(got, epilogue(x @ w.T + b, m), inputs)


def test_one_tensor_that_was_given_twice_may_be_two_later(backend_name):
    a, b = (random(8, 8, device="cuda" if backend_name == "gpu" else "cpu") for _ in range(2))
    for other in [a] * WARM + [b, a]:
        assert_same_with_gradients(cn.gemm(a, other), a @ other, (a, other))


def test_a_repeated_step_passes_the_gradient_through_quantised_weights(backend_name, recwarn):
    device = "cuda" if backend_name == "gpu" else "cpu"
    for _ in range(WARM):
        x, weight = random(8, 64, device=device), cn.quantize(torch.randn(16, 64, device=device), cn.int4, (1, 32))
        assert_same_with_gradients(linear(x, weight), x @ weight.dequantize().T, (x,))


@pytest.mark.parametrize("kind", ["reads a value", "assigns", "captures"])
def test_work_that_a_tape_could_not_repeat_is_done_every_time(kind):
    outer = [None]

    def work(library, tensors):
        (x,) = tensors
        if kind == "assigns":
            (y := torch.zeros(1))[0] = x[0]
            return y
        return torch.ones(1) * (x.item() if kind == "reads a value" else outer[0])

    tapes = Tapes(operator.TORCH, operator.bound)
    for step in range(WARM):
        outer[0] = torch.full((1,), float(step))
        assert tapes.run(work, (), [outer[0].clone()]).item() == step


def test_what_was_saved_is_freed_before_the_products_of_the_backward_pass():
    layer, x, saved, is_held = Linear(4, 6, epilogue=functional.gelu), random(5, 4), [], []

    def launch(recipe, values, shortcuts):
        made = interpreter.launch(recipe, values)
        if recipe.multiplies and recipe.epilogue:
            saved[:] = [weakref.ref(made[1].untyped_storage())]
        else:
            is_held.append(saved[0]() is not None)
        return made

    with mock.patch.object(operator, "launch", launch):
        for _ in range(WARM):
            is_held.clear()
            layer(x).sum().backward()
    assert is_held == [True, False, False]


def test_a_repeated_step_of_an_mlp_takes_few_python_calls():
    model, x = torch.nn.Sequential(Linear(8, 8, epilogue=functional.gelu), Linear(8, 8)), random(8, 8)
    step = functools.partial(torch.autograd.grad, inputs=(x, *model.parameters()), grad_outputs=torch.randn(8, 8))
    with (
        cn.options(backend="emulator"),
        mock.patch.object(EmulatedLaunch, "run", lambda *_: None),
        mock.patch.object(EmulatorBackend, "site_finder", lambda *_: lambda *_: None),
    ):
        for _ in range(WARM):
            step(model(x))
        (profile := cProfile.Profile()).runcall(lambda: step(model(x)))
    assert pstats.Stats(profile).total_calls < 800
