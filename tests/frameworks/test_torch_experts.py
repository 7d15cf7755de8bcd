"""Grouped GEMMs and `cn.Rows` have the gradients of the same sums written with PyTorch's own operators."""

import functools
import io
from unittest import mock

import pytest

import cutlass_numba as cn

torch = pytest.importorskip("torch")
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from cutlass_numba.runtime import rows  # noqa: E402
from cutlass_numba.torch import gemm, grouped_gemm  # noqa: E402
from cutlass_numba.torch.operator import TORCH  # noqa: E402

functional = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
random = functools.partial(torch.randn, dtype=torch.float64, requires_grad=True)
ENDS, INDEX = torch.tensor([2, 2, 7], dtype=torch.int32), torch.tensor([4, 0, -1, 2, 2, 0, 1, -5, 3])


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def same(x):
    return x


def plainly(a, b, offsets, c=0, alpha=1, beta=1, epilogue=same, prologue_a=same, prologue_b=same):
    """Multiplies every group by a masked copy of all of `a`."""
    a, b, places = prologue_a(a), prologue_b(b), torch.arange(a.shape[b.ndim == 2])
    is_own = (places < offsets[:, None]) & (places >= functional.pad(offsets, (1, -1))[:, None])
    if b.ndim == 2:
        return epilogue(alpha * (a * is_own[:, None]) @ b + beta * c)
    groups = (places[:, None] >= offsets[:-1]).sum(1)
    return epilogue(alpha * (a * is_own[..., None]) @ b + beta * c)[groups, places]


def assert_same_to_second_order(got, want, inputs):
    found = []
    for y in got, want:
        first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True, materialize_grads=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), inputs, materialize_grads=True)
        found.append((y, first, second))
    torch.testing.assert_close(*found)


EPILOGUES = {
    "none": (same, ()),
    "a bias for each group": (lambda y, v: functional.gelu(y + v), (3, 1, 6)),
    "a scale for each group": (lambda y, v: y * v, (3, 1, 1)),
    "a scale for each row": (lambda y, v: y.tanh() * v, (9, 1)),
    "a number for each group and row": (lambda y, v: y.tanh() * v, (3, 9, 1)),
    "a gate": (lambda y, v: functional.silu(y[..., :3] + v) * y[..., 3:], (3, 1, 3)),
    "dropout": (lambda y, v: cn.math.dropout(y + v, 0.5, 7).sin(), (6,)),
    "the group's number": (lambda y, v: (y * torch.arange(3)[:, None, None] + v).sin(), (1, 1, 6)),
}


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("divided", ["rows", "K"])
def test_gradients_pass_through_an_epilogue_whichever_axis_the_groups_divide(divided, name, no_kernels):
    a, b = (random(9, 4), random(3, 4, 6)) if divided == "rows" else (random(9, 9), random(9, 6))
    function, shape = EPILOGUES[name]
    v = random(shape)
    epilogue = same if function is same else lambda y: function(y, v)
    got = grouped_gemm(a, b, offsets=ENDS, epilogue=epilogue)
    assert_same_to_second_order(got, plainly(a, b, ENDS, epilogue=epilogue), (a, b, v))


@pytest.mark.parametrize("shape_c", [(6,), (9, 6), (3, 1, 6), (3, 9, 6)])
@pytest.mark.parametrize("shapes", [((9, 4), (3, 6, 4)), ((9, 8), (6, 8))], ids=["rows", "K"])
def test_gradients_reach_c_the_scalars_and_what_prologues_capture(shapes, shape_c, no_kernels):
    a, stored, c, alpha, beta, scale = map(random, (*shapes, shape_c, (), (), (6,)))
    for more in {}, {"alpha": alpha, "beta": beta, "prologue_a": torch.cos, "prologue_b": lambda w: w * scale}:
        got = cn.grouped_gemm(a, stored.mT, offsets=ENDS, c=c, **more)
        assert_same_to_second_order(got, plainly(a, stored.mT, ENDS, c, **more), (a, stored, c, alpha, beta, scale))


@pytest.mark.sweep
@pytest.mark.parametrize("divided", ["rows", "K"])
def test_the_kernels_give_what_the_interpreter_does(divided):
    test_gradients_pass_through_an_epilogue_whichever_axis_the_groups_divide(divided, "dropout", None)
    shapes = ((9, 4), (3, 6, 4)) if divided == "rows" else ((9, 8), (6, 8))
    test_gradients_reach_c_the_scalars_and_what_prologues_capture(shapes, (3, 1, 6), None)


@pytest.mark.parametrize("shapes", [((5, 4), (3, 4, 6)), ((5, 9), (9, 6))], ids=["rows", "K"])
def test_a_pair_of_weights_and_of_biases_gets_its_gradients(shapes, no_kernels):
    x, b0, b1, c0, c1 = inputs = [random(shape) for shape in (*shapes, shapes[1], (3, 1, 6), (3, 1, 6))]
    pairs = {"b": cn.Paired(b0, b1), "c": cn.Paired(c0, c1)}
    got = grouped_gemm(cn.Rows(x, INDEX), **pairs, offsets=ENDS, epilogue=lambda gate, up: gate.tanh() * up)
    assert_same_to_second_order(got, plainly(x[INDEX], b0, ENDS, c0).tanh() * plainly(x[INDEX], b1, ENDS, c1), inputs)


def test_a_repeat_of_a_groups_array_is_refused_by_name(no_kernels):
    v = random(3, 3, 1)
    y = grouped_gemm(random(9, 4), random(3, 4, 6), offsets=ENDS, epilogue=lambda y: y * v.repeat_interleave(3, 1))
    with pytest.raises(cn.ConfigError, match="through a repeat"):
        y.sum().backward()


def test_lists_have_gradients_too(no_kernels):
    a, b = [random(3, 4), random(5, 2)], [random(4, 6), random(2, 6)]
    got = torch.cat(cn.grouped_gemm(a, b, epilogue=torch.tanh))
    assert_same_to_second_order(got, torch.cat([x @ y for x, y in zip(a, b, strict=True)]).tanh(), (*a, *b))


def test_rows_add_their_gradients_back_to_their_arrays(no_kernels):
    x, w, y, alpha = random(5, 4), random(4, 6), random(5, 6), random(())
    got = gemm(cn.Rows(x, INDEX), w, cn.Rows(y, INDEX.flip(0).int()), alpha=alpha, prologue_a=torch.cos)
    assert_same_to_second_order(got, alpha * x[INDEX].cos() @ w + y[INDEX.flip(0)], (x, w, y, alpha))


@pytest.mark.parametrize(
    ("dtype", "width", "count"),
    [(torch.bfloat16, 264, 11), pytest.param(torch.float32, 68, 2**15, marks=pytest.mark.sweep)],
)
def test_wide_rows_are_taken_and_summed_by_our_kernels_with_one_rounding(dtype, width, count, device):
    matrix = torch.randint(-99, 99, (width, count), device=device).to(dtype).T
    index = torch.tensor([3] * 19 + [-1, count, 0, -count, -count - 1, 2**32 + 1, 10], device=device)
    is_inside = (index >= -count) & (index < count)
    with torch.no_grad(), mock.patch.object(torch.Tensor, "index_put", None):
        taken = TORCH.take(matrix, index)
        sums = TORCH.sum_rows(taken + 1, torch.where(is_inside, index % count, -1), count)
    assert torch.equal(taken, matrix[index * is_inside] * is_inside[:, None])
    want = torch.zeros_like(matrix).double().index_add(0, index[is_inside] % count, taken[is_inside].double() + 1)
    assert torch.equal(sums, want.to(dtype))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_wide_rows_get_their_gradients_eagerly_and_in_a_graph(backend, no_kernels):
    x, w = (torch.randn(shape, requires_grad=True) for shape in ((5, 64), (3, 64, 6)))
    ours = lambda x, w, index: grouped_gemm(cn.Rows(x, index), w, offsets=ENDS, epilogue=functional.glu)
    ours = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    for index in map(INDEX.roll, range(4)):  # the last steps are replayed
        found = ours(x, w, index), plainly(x[index], w, ENDS, epilogue=functional.glu)
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), (x, w)) for y in found], rtol=1e-4, atol=1e-4)


def layer(x, up, down, bias, index, ends):
    def swiglu(y):
        return functional.silu(y[..., 0::2] + bias) * y[..., 1::2]

    return grouped_gemm(grouped_gemm(cn.Rows(x, index), up, offsets=ends, epilogue=swiglu), down, offsets=ends)


def plain_layer(x, up, down, bias, index, ends):
    hidden = plainly(x[index], up, ends, epilogue=lambda y: functional.silu(y[..., 0::2] + bias) * y[..., 1::2])
    return plainly(hidden, down, ends)


def weights(**kw):
    return [random(shape, **kw) for shape in ((5, 8), (3, 8, 16), (3, 8, 8), (3, 1, 8))]


def with_gradients(function, inputs, *others):
    y = function(*inputs, *others)
    return y, *torch.autograd.grad(y, inputs, torch.linspace(-1, 1, y.numel()).to(y).view_as(y))


def test_each_step_of_a_layer_follows_its_own_routing(backend_name):
    """From the third step on, both passes take their fast paths."""
    device = "cuda" if backend_name == "gpu" else "cpu"
    for ends in [2, 2, 7], [9, 9, 9], [0, 4, 9], [0, 0, 0], [1, 2, 3]:
        inputs, routing = weights(), (INDEX[torch.randperm(9)], torch.tensor(ends))
        narrow = [x.detach().to(device, torch.float16).requires_grad_() for x in inputs]
        got = with_gradients(layer, narrow, *[x.to(device) for x in routing])
        want = with_gradients(plain_layer, [x.detach().cpu().double().requires_grad_() for x in narrow], *routing)
        for found, exact in zip(got, want, strict=True):
            assert (found.cpu() - exact).norm() <= 2**-9 * exact.norm()


def test_a_step_with_no_tokens_gives_gradients_of_zero():
    inputs = weights(dtype=torch.float16)
    y, *gradients = with_gradients(layer, inputs, INDEX[:0], 0 * ENDS)
    assert y.shape == (0, 8)
    torch.testing.assert_close(gradients, list(map(torch.zeros_like, inputs)))


def test_rows_are_written_in_place_unless_a_gradient_is_needed():
    x, w, y, index = torch.eye(3), random(3, 8, dtype=torch.float32), torch.zeros(5, 8), torch.tensor([4, 0, 2])
    with pytest.raises(cn.ConfigError, match="out= cannot be differentiated"):
        gemm(x, w, out=cn.Rows(y, index))
    gemm(x, w.detach(), out=cn.Rows(y, index))
    assert torch.equal(y, torch.zeros(5, 8).index_put((index,), w))


def test_an_index_out_of_range_passes_no_gradient_on(monkeypatch, no_kernels):
    monkeypatch.setattr(rows, "check_index", lambda *_: None)
    x, w = random(5, 4), random(4, 6)
    got = with_gradients(lambda x, w: gemm(cn.Rows(x, torch.tensor([5, 1, -6, -1])), w), (x, w))
    want = with_gradients(lambda x, w: functional.pad(x, (0, 0, 0, 1))[[5, 1, 5, 4]] @ w, (x, w))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_one_compiled_graph_serves_every_routing(backend, no_kernels):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for turn, routing in enumerate([(INDEX, ENDS), (INDEX[:7].flip(0), torch.tensor([1, 6, 7], dtype=torch.int32))]):
        inputs = weights()
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            got = with_gradients(compiled, inputs, *routing)
        torch.testing.assert_close(got, with_gradients(plain_layer, inputs, *routing))


def test_both_passes_run_on_tensors_that_have_no_values_and_multiply_each_row_once():
    inputs, routing = weights(device="meta"), (INDEX.to("meta"), ENDS.to("meta"))
    with FlopCounterMode(display=False) as counter:
        _, *gradients = with_gradients(layer, inputs, *routing)
    assert [x.shape for x in gradients] == [x.shape for x in inputs]
    assert counter.get_total_flops() == 3 * 2 * 9 * (8 * 16 + 8 * 8)


def test_transforms_export_and_autocast_take_a_layer(no_kernels):
    x, *others = [x.detach() for x in weights()]
    ours, theirs = [functools.partial(lambda x, f: f(x, *others, INDEX, ENDS), f=f) for f in (layer, plain_layer)]
    several = torch.stack([x, x.flip(0)])
    torch.testing.assert_close(*[torch.vmap(f)(several) for f in (ours, theirs)])
    torch.testing.assert_close(*[torch.func.jvp(f, (x,), (x.cos(),)) for f in (ours, theirs)])

    module, file = type("Layer", (torch.nn.Module,), {"forward": lambda self, *args: layer(*args)})(), io.BytesIO()
    torch.export.save(torch.export.export(module, (x, *others, INDEX, ENDS)), file)
    torch.testing.assert_close(torch.export.load(file).module()(x, *others, INDEX, ENDS), theirs(x))

    with torch.autocast("cpu", torch.bfloat16):
        assert layer(*weights(dtype=torch.float32), INDEX, ENDS).dtype == torch.bfloat16
