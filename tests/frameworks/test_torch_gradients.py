"""The derived gradients are PyTorch's own, and cost what they should."""

import functools
import itertools
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import cutlass_numba as cn
from cutlass_numba.autodiff import elementwise
from cutlass_numba.fusion import tracing
from cutlass_numba.fusion.derivatives import DERIVATIVES
from cutlass_numba.fusion.operations import OPERATIONS

torch = pytest.importorskip("torch")
from support import interpreter  # noqa: E402

from cutlass_numba.torch import operator  # noqa: E402

functional = torch.nn.functional
random = functools.partial(torch.randn, dtype=torch.float64, requires_grad=True)


def test_every_operation_that_gives_floats_has_a_derivative():
    assert {name for name, x in OPERATIONS.items() if "f" in x.domain and x.gives != "bool"} <= DERIVATIVES.keys()


SHAPES = [(4,), (3, 4), (2, 3, 4), (2, 1, 3, 4)], [(4,), (4, 2), (2, 4, 2)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(("shape_a", "shape_b"), list(itertools.product(*SHAPES)))
@pytest.mark.parametrize("fuses", [False, True])
def test_two_orders_of_gradient_reach_every_input_for_every_rank(shape_a, shape_b, dtype, fuses, no_kernels):
    a, b, scale = random(shape_a, dtype=dtype), random(shape_b, dtype=dtype), random(shape_b[-1], dtype=dtype)
    c = random((a @ b).shape[-1:], dtype=dtype)
    alpha, beta = (random(1, dtype=dtype), random((), dtype=dtype)) if fuses else (0.5, -2)
    fusions = {"epilogue": lambda y: y.sin() * c, "prologue_a": torch.cos, "prologue_b": lambda w: w * scale}
    got = cn.gemm(a, b, c, alpha=alpha, beta=beta, conj_b=True, **(fusions if fuses else {}))
    epilogue, of_a, of_b = fusions.values() if fuses else [lambda x: x] * 3
    want = epilogue((alpha.reshape(()) if fuses else alpha) * (of_a(a) @ of_b(b).conj()) + beta * c)
    assert_same_to_second_order(got, want, (a, b, c, scale, alpha, beta) if fuses else (a, b, c))


def assert_same_to_second_order(got, want, inputs):
    found = []
    for y in got, want:
        first = torch.autograd.grad(y.abs().square().sum(), inputs, create_graph=True, materialize_grads=True)
        second = torch.autograd.grad(sum(x.abs().square().sum() for x in first), inputs, materialize_grads=True)
        found.append((y, first, second))
    torch.testing.assert_close(*found)


EPILOGUES = {
    "pairs": lambda y, m: y[:, 0::2].tanh() * y[:, 1::2],
    "halves": lambda y, m: functional.glu(y + m[0]),
    "one half": lambda y, m: y[:, 3:].exp(),
    "views": lambda y, m: y * m.flip(0) + m.T.reshape(2, 3, 4)[1, 1:2, :, None][0] * m[1, 2] + m.reshape(6, 4).T,
    "short last group": lambda y, m: y * m[:, :2].repeat_interleave(4, 1)[:, :6],
    "product with zeros": lambda y, m: (y * m + m - m.detach()).prod(1) + (y - y.detach() * (m > 0)).prod(1),
    "reductions": lambda y, m: (y * m).max(0).values * m[0] + y.logsumexp(0) / y.amin(0) + y.norm(dim=0),
    "everything": lambda y, m: (y * m).mean() * y.max(),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_gates_views_and_reductions_have_pytorchs_gradients(name, no_kernels):
    a, b, m, epilogue = random(4, 3), random(3, 6), random(6, 4).T, EPILOGUES[name]
    assert_same_to_second_order(cn.gemm(a, b, epilogue=epilogue, epilogue_args=(m,)), epilogue(a @ b, m), (a, b, m))


@pytest.mark.parametrize("name", "abs angle conj exp log sqrt rsqrt reciprocal square tan tanh cosh real imag".split())  # noqa: SIM905
def test_complex_functions_have_pytorchs_gradients(name, no_kernels):
    a, b, power = (random(3, 3, dtype=torch.complex128) for _ in range(3))
    epilogue = lambda y: getattr(torch, name)(y) * 1j + y**power / y**3
    assert_same_to_second_order(cn.gemm(a, b, epilogue=epilogue), epilogue(a @ b), (a, b, power))


@pytest.mark.parametrize("shape", [(6,), (4, 1), (), (2, 1, 6), (2, 4, 6)])
@pytest.mark.parametrize("name", ["none", "identity", "gelu", "halves"])
def test_a_large_bias_sum_in_our_kernel_is_pytorchs(name, shape, no_kernels):
    epilogues = {"none": None, "identity": lambda y: y, "gelu": functional.gelu, "halves": functional.glu}
    a, b, c = random(2, 4, 3), random(3, 6), random(shape)
    with mock.patch.object(elementwise, "LARGE_SUM", 1):
        want = (epilogues[name] or torch.clone)(a @ b + c)
        assert_same_to_second_order(cn.gemm(a, b, c, epilogue=epilogues[name]), want, (a, b, c))


@pytest.mark.sweep
@pytest.mark.parametrize("activation", [functional.gelu, functional.silu, torch.tanh])
def test_a_16_bit_gradient_is_right_to_its_last_bits_in_the_tails_too(activation, device):
    bias = torch.linspace(-5, 5, 512, device=device).bfloat16().requires_grad_()
    x, weight = bias.new_zeros(1, 8), bias.new_zeros(512, 8)
    (got,) = torch.autograd.grad(cn.torch.linear(x, weight, bias, epilogue=activation).sum(), bias)
    (want,) = torch.autograd.grad(activation(wide := bias.detach().double().requires_grad_()).sum(), wide)
    torch.testing.assert_close(got.double(), want, rtol=2**-7, atol=2**-13 * (activation is not torch.tanh))


def test_the_halves_of_a_gates_gradient_are_written_side_by_side(device):
    inputs = a, b, scale = [random(x, dtype=torch.float32, device=device) for x in ((2, 5, 8), (8, 24), (5, 1))]
    epilogue = lambda y: y[..., 12:].sin() * y[..., :12] * scale
    want = torch.autograd.grad(epilogue(a @ b).sum(), inputs)
    with mock.patch.object(torch, "cat", None):
        for _ in range(4):  # the last takes the fast path
            torch.testing.assert_close(torch.autograd.grad(cn.gemm(a, b, epilogue=epilogue).sum(), inputs), want)


def test_a_16_bit_bias_gradient_is_summed_in_float32_and_rounded_by_the_same_launch(no_kernels):
    x, weight, bias = (torch.ones(shape).bfloat16().requires_grad_() for shape in ((1001, 2), (4, 2), (4,)))
    with mock.patch.object(operator, "launch", side_effect=operator.launch) as launch:
        cn.torch.linear(x, weight, bias, epilogue=torch.relu).sum().backward()
    recipe, values, _ = launch.call_args_list[1].args
    assert recipe.results(values)[-1] == ((1, 4), cn.bfloat16) and bias.grad.tolist() == [1000] * 4


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return function(), saved


@pytest.mark.parametrize(
    ("epilogue", "types"),
    [
        (lambda y, bias: y * 2 + bias, []),
        (lambda y, bias: functional.gelu(y + bias).tanh(), [torch.bfloat16]),
        (lambda y, bias: functional.glu(y + bias), [torch.bfloat16] * 2),
        (lambda y, bias: (y + bias).amax(1), [torch.float32]),
    ],
)
def test_only_what_the_gradient_needs_is_saved(epilogue, types, no_kernels):
    inputs = [random(shape, dtype=torch.bfloat16) for shape in ((5, 3), (3, 8), (8,))]
    _, saved = saved_by(lambda: cn.gemm(*inputs[:2], epilogue=epilogue, epilogue_args=inputs[2:]))
    assert [x.dtype for x in saved if x.ndim == 2 and x.shape[0] == 5 and x is not inputs[0]] == types


def test_a_corner_is_where_the_forward_pass_found_it(no_kernels):
    a, b = torch.tensor([[256.0, 1]]).bfloat16().requires_grad_(), torch.ones(2, 1).bfloat16()
    bias = torch.tensor([-256.0]).bfloat16()  # the product is 257, which bfloat16 would round to 256
    cn.gemm(a, b, epilogue=lambda y: (y + bias).relu()).backward()
    assert a.grad.tolist() == [[1, 1]]


def test_a_result_can_be_changed_in_place_before_its_backward_pass(no_kernels):
    a, b = random(3, 3), random(3, 3)
    got, want = cn.gemm(a, b, epilogue=torch.sigmoid).mul_(2), (a @ b).sigmoid() * 2
    assert_same_to_second_order(got, want, (a, b))


def test_gradients_keep_arch_and_math_and_a_repeated_step_is_not_traced_again():
    layer, x, calls = cn.torch.Linear(4, 4, epilogue=torch.nn.PReLU(), math="tf32"), random(4, 4).float(), []

    def launch(recipe, values, shortcuts):
        calls.append((cn.runtime.current_options().arch, recipe.settings.math if recipe.multiplies else "no product"))
        return interpreter.launch(recipe, values)

    with (
        mock.patch.object(operator, "launch", launch),
        mock.patch.object(tracing, "_run", wraps=tracing._run) as traced,
    ):
        for _ in range(3):
            with cn.options(arch="sm_80"):
                y = layer(x)
            y.sum().backward(retain_graph=True)
    assert calls == [("sm_80", math) for math in ("tf32", "no product", "tf32", "tf32")] * 3
    assert traced.call_count == 1


def test_a_repeated_step_sees_new_numbers_and_tensors(no_kernels):
    a = random(3, 3)
    for scale, bias in (2.0, random(3)), (2.0, random(3)), (3.0, random(3)), (3.0, random(3, 1)):
        epilogue = lambda y, scale=scale, bias=bias: (y * scale + bias).sin()
        assert_same_to_second_order(cn.gemm(a, a, alpha=scale, epilogue=epilogue), epilogue(a @ a * scale), (a, bias))


def test_alpha_meets_a_half_precision_gradient_after_the_sum(device):
    a, b = torch.ones(1, 8, device=device).half().requires_grad_(), torch.full((8, 1), 1024.0, device=device).half()
    cn.gemm(a, b, alpha=2.0**-13).backward(torch.full((1, 1), 2.0**-13, device=device).half())
    assert a.grad.tolist() == [[2.0**-16] * 8]


def test_a_bfloat16_layer_is_as_close_to_the_exact_gradients_as_pytorchs(device):
    shapes = (2, 24, 32), (40, 32), (40,)
    inputs = [(torch.randn(shape, device=device) / 2).bfloat16().requires_grad_() for shape in shapes]
    seed = torch.randn(2, 24, 40, device=device).bfloat16()
    exact = torch.autograd.grad(
        functional.gelu(functional.linear(*(x.double() for x in inputs))), inputs, seed.double()
    )
    theirs = torch.autograd.grad(functional.gelu(functional.linear(*inputs)), inputs, seed)
    for _ in range(3):  # the last takes the fast path
        ours = torch.autograd.grad(cn.torch.linear(*inputs, epilogue=functional.gelu), inputs, seed)
        for got, peer, want in zip(ours, theirs, exact, strict=True):
            assert got.is_contiguous() and (got - want).norm() <= 1.5 * (peer - want).norm()


def test_packed_arrays_and_numpys_take_part_in_a_gradient(device):
    codes, zeros = (torch.randint(0, 16, shape, device=device) for shape in ((16, 8), (8, 2)))
    packed, packed_zeros = cn.pack(codes, cn.uint4, axis=1), cn.pack(zeros, cn.uint4, axis=0)
    x, scales = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 16), (2, 8)))
    shift = np.arange(8, dtype=np.float32) if device == "cpu" else torch.arange(8.0, device=device)
    got = cn.gemm(
        x, packed, shift, prologue_b=lambda q: (q - np.repeat(packed_zeros.T, 8, 0)) * np.repeat(scales, 8, 0)
    )
    want = x @ ((codes - zeros.T.repeat_interleave(8, 0)) * scales.repeat_interleave(8, 0)) + torch.as_tensor(shift)
    found = [(y, torch.autograd.grad(y.square().sum(), (x, scales))) for y in (got, want)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


def test_the_scales_of_an_integer_product_get_their_gradients(device):
    a, b = (torch.randint(-99, 99, shape, dtype=torch.int8, device=device) for shape in ((5, 16), (16, 8)))
    rows, columns = (torch.rand(shape, device=device, requires_grad=True) for shape in ((5, 1), (8,)))
    epilogue = lambda y: (y * rows * columns).relu().mean()
    found = cn.gemm(a, b, epilogue=epilogue, out_dtype=np.float32), epilogue(a.float() @ b.float())
    torch.testing.assert_close(*[(y, torch.autograd.grad(y, (rows, columns))) for y in found], rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_empty_products_have_gradients_too(m, n, k, device):
    inputs = a, b, scale = [random(shape, device=device) for shape in ((m, k), (k, n), (n,))]
    found = cn.gemm(a, b, epilogue=lambda y: y.cos() * scale), (a @ b).cos() * scale
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), inputs)) for y in found])


@pytest.mark.sweep
@pytest.mark.parametrize("n", [1030, 1031, 2056])
def test_a_large_epilogue_with_nothing_to_multiply_gives_elements_gates_and_sums(n, device):
    c = torch.randn(1029, n, device=device)
    epilogue = lambda y: (z := y * 2 if n < 2048 else y[:, 0::2] * y[:, 1::2], z.sum(0), z.amax(1))
    got = cn.gemm(c[:, :0], c[:0], c, epilogue=epilogue)
    torch.testing.assert_close(got, epilogue(c), rtol=1e-4, atol=1e-3)


def train_in_parallel(rank, meeting):
    from torch import distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)

    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(cn.torch.Linear(4, 6, epilogue=torch.nn.PReLU(6)), cn.torch.Linear(6, 2))

    (up, down), x = model(), torch.randn(2, 3, 4)
    hidden = up.epilogue(functional.linear(x.flatten(0, 1), up.weight, up.bias))
    loss = functional.linear(hidden, down.weight, down.bias).square().mean()
    want = torch.autograd.grad(loss, (*up.parameters(), *down.parameters()))
    sharded, mesh = model(), init_device_mesh("cpu", (2,))
    for part in *sharded, sharded:
        fully_shard(part, mesh=mesh)
    for parallel in torch.nn.parallel.DistributedDataParallel(model()), sharded:
        for _ in range(3):
            parallel.zero_grad()
            parallel(x[rank]).square().mean().backward()
            got = [p.grad.full_tensor() if parallel is sharded else p.grad for p in parallel.parameters()]
            torch.testing.assert_close(got, want)
    distributed.destroy_process_group()


def test_ddp_and_fsdp_give_the_whole_batchs_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = f"import runpy, sys; runpy.run_path({__file__!r})['train_in_parallel'](int(sys.argv[1]), sys.argv[2])"
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    workers = [subprocess.Popen([sys.executable, "-c", script, rank, tmp_path / "meeting"]) for rank in "01"]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
