from functools import partial

import numpy as np
import pytest

import cutlass_numba as cn

torch = pytest.importorskip("torch")
functional = torch.nn.functional


@pytest.fixture
def tensor(backend_name):
    torch.manual_seed(0)
    device = "cuda" if backend_name == "gpu" else "cpu"
    return lambda *shape, dtype=torch.float64, grad=True: torch.randn(
        shape, dtype=dtype, device=device, requires_grad=grad
    )


def test_gradcheck_passes_for_the_operands_the_scalars_and_what_is_captured(tensor):
    def function(a, b, c, alpha, bias, rows, scale):
        def epilogue(x):
            y = cn.math.gelu(x + bias) * rows[:, None] + np.maximum(x, 0)
            return y, cn.math.logsumexp(y, -1)

        prologue = lambda w: w * np.repeat(scale, 2, axis=0)
        return cn.torch.gemm(a, b, c, alpha=alpha, beta=0.5, epilogue=epilogue, prologue_b=prologue)

    inputs = tensor(2, 3, 4), tensor(4, 2), tensor(2), tensor(1), tensor(2), tensor(3), tensor(2, 1)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


def test_second_and_complex_gradients_are_right(tensor):
    assert torch.autograd.gradgradcheck(
        partial(cn.gemm, epilogue=torch.tanh), (tensor(3, 4), tensor(4)), fast_mode=True
    )
    a, b = tensor(2, 3, dtype=torch.complex128), tensor(3, 2, dtype=torch.complex128)
    assert torch.autograd.gradcheck(partial(cn.gemm, conj_a=True), (a, b), fast_mode=True)


def test_a_gradient_is_never_dropped_silently(tensor):
    a, weight = tensor(4, 4, grad=False), torch.nn.Parameter(tensor(4, 4))
    cn.gemm(a, weight).sum().backward()
    torch.testing.assert_close(weight.grad, a.T @ torch.ones_like(a))
    assert cn.plan(a, a, epilogue=lambda x: x + weight)(a, a).requires_grad
    with pytest.raises(cn.ConfigError, match="out="):
        cn.gemm(a, weight, out=torch.empty_like(a))
    with torch.no_grad():
        assert not cn.gemm(a, weight).requires_grad


def test_lazy_conjugates_and_negations_keep_their_signs(tensor):
    z = tensor(4, 4, dtype=torch.complex128, grad=False)
    for x in z.conj(), z.conj().imag:
        torch.testing.assert_close(cn.gemm(x, x), x @ x)


def test_torch_functions_work_in_an_epilogue(tensor):
    a, y = tensor(8, 8, dtype=torch.float32, grad=False), tensor(8, dtype=torch.float32, grad=False)
    names = (
        "relu",
        "gelu",
        "silu",
        "leaky_relu",
        "elu",
        "softplus",
        "hardswish",
        "mish",
        "relu6",
        "logsigmoid",
        "sigmoid",
    )

    def function(x):
        methods = (
            x.clamp(min=0),
            x.tanh().float(),
            torch.where(y > 0, x, y),
            y * x - torch.exp(y),
            torch.rsqrt(x * x + 1),
        )
        return *(getattr(functional, name)(x) for name in names), *methods, torch.nn.GELU("tanh")(x), x.sum(dim=-1)

    torch.testing.assert_close(cn.gemm(a, a, epilogue=function), function(a @ a))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("autocasts", [False, True])
def test_linear_loads_torchs_state_and_gives_its_results_and_gradients(tensor, is_compiled, autocasts):
    x, gate = tensor(2, 8, 16, dtype=torch.float32), tensor(24, dtype=torch.float32)
    theirs = torch.nn.Linear(16, 24, device=x.device)
    ours = cn.torch.Linear(16, 24, device=x.device, epilogue=lambda y: cn.math.silu(y) * gate)
    ours.load_state_dict(theirs.state_dict())
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocasts):
        got = (torch.compile(ours, fullgraph=True, backend="aot_eager") if is_compiled else ours)(x)
    want, bounds = functional.silu(theirs(x)) * gate, {"rtol": 2**-6, "atol": 2**-4} if autocasts else {}
    assert got.dtype == (torch.bfloat16 if autocasts else torch.float32)
    torch.testing.assert_close(got.float(), want, **bounds)
    gradients = [
        torch.autograd.grad(y.sum(), (x, gate, *layer.parameters())) for y, layer in ((got, ours), (want, theirs))
    ]
    torch.testing.assert_close(*gradients, **bounds)


def test_a_numpy_epilogue_compiles_with_its_gradient(tensor):
    a, bias = tensor(8, 8, dtype=torch.float32), tensor(8, dtype=torch.float32)
    function = lambda a: cn.torch.gemm(a, a, epilogue=lambda x: np.maximum(x + bias, 0))
    got, want = torch.compile(function, fullgraph=True, backend="aot_eager")(a), (a @ a + bias).relu()
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (a, bias)) for y in (got, want)))
