"""`linear_cross_entropy` gives what PyTorch's `linear` and `cross_entropy` give."""

import functools
from unittest import mock

import pytest

import cutlass_numba as cn

torch = pytest.importorskip("torch")
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from cutlass_numba.torch import linear_cross_entropy, loss  # noqa: E402

functional = torch.nn.functional
WIDTH, WORDS = 16, 72
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def make(backend_name):
    torch.manual_seed(0)

    def make(shape=(16,), dtype=torch.float32, scale=1, words=WORDS, width=WIDTH):
        device = "cuda" if backend_name == "gpu" else "cpu"
        x, weight = torch.randn(*shape, width) * scale, torch.randn(words, width) / width**0.5
        target = torch.randint(words, shape)
        target.view(-1)[1::5] = -100
        return x.to(device, dtype).requires_grad_(), weight.to(device, dtype).requires_grad_(), target.to(device)

    return make


def plainly(x, weight, target, **kw):
    logits = functional.linear(x, weight).reshape(-1, len(weight))
    result = functional.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), target.flatten(), **kw)
    return result.reshape(target.shape) if result.ndim else result


def both_ways(function, x, weight, target, seed=0.75, **kw):
    result = function(x, weight, target, **kw)
    seeds = seed * torch.arange(1.0, result.numel() + 1).reshape(result.shape).to(result)
    return result, *torch.autograd.grad(result, [y for y in (x, weight) if y.requires_grad], seeds)


def assert_as_pytorch(*inputs, function=linear_cross_entropy, **kw):
    got, want = both_ways(function, *inputs, **kw), both_ways(plainly, *inputs, **kw)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(16,), (3, 5), (), (0,), (2, 0)], ids=str)
def test_losses_and_gradients_are_pytorchs(shape, reduction, make):
    assert_as_pytorch(*make(shape), reduction=reduction)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_with_every_token_ignored_the_gradients_are_zero(reduction, make):
    x, weight, target = make()
    assert_as_pytorch(x, weight, torch.full_like(target, 3), ignore_index=3, reduction=reduction)


def test_logits_may_be_huge_and_tie(make):
    x, weight, target = make()
    x, weight = (x.detach().round() * 2**40).requires_grad_(), weight.detach().sign()
    weight[1::2] = weight[::2]
    target[:8] = (x @ weight.T).argmax(-1)[:8]
    assert_as_pytorch(x, weight, target, reduction="none")


def test_a_frozen_weight_or_input_saves_its_product(make):
    x, weight, target = make()
    for inputs, products in ((x, weight), 3), ((x.detach(), weight), 2), ((x, weight.detach()), 2):
        assert_as_pytorch(*inputs, target)
        with mock.patch.object(loss, "gemm", wraps=cn.gemm) as gemm:
            both_ways(linear_cross_entropy, *inputs, target)
        with FlopCounterMode(display=False) as counter:
            both_ways(linear_cross_entropy, *inputs, target)
        done = sum(2 * call.args[0].numel() * call.args[1].shape[1] for call in gemm.call_args_list)
        assert done == counter.get_total_flops() == products * 2 * x.numel() * WORDS


def assert_as_accurate_as_pytorch(x, weight, target, **kw):
    exact = both_ways(plainly, *[y.detach().double().requires_grad_() for y in (x, weight)], target, **kw)
    found = [both_ways(function, x, weight, target, **kw) for function in (linear_cross_entropy, plainly)]
    for ours, theirs, want in zip(*found, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - want).norm() <= 2 * (theirs - want).norm() + 1e-5 * want.norm()


def test_bfloat16_is_about_as_accurate_as_pytorchs_however_many_the_chunks(make, monkeypatch):
    assert_as_accurate_as_pytorch(*make(dtype=torch.bfloat16, scale=4))
    monkeypatch.setattr(loss, "_chunk_rows", lambda *_: 8)
    x, weight, target = make((8,), torch.bfloat16)
    assert_as_accurate_as_pytorch(x.repeat(40, 1), weight, target.repeat(40))


def test_a_loss_scale_keeps_float16_gradients_from_vanishing(make):
    assert_as_accurate_as_pytorch(*make(dtype=torch.float16, scale=2**-13), seed=2.0**15)


def test_under_autocast_the_products_are_narrow_and_the_gradients_wide(make):
    x, weight, target = make(scale=4)
    with torch.autocast(x.device.type, torch.bfloat16):
        got, want = (both_ways(function, x, weight, target) for function in (linear_cross_entropy, plainly))
    torch.testing.assert_close(got[0], want[0])
    torch.testing.assert_close(got, want, rtol=2**-6, atol=2**-8)


def test_a_retained_graph_gives_its_gradients_twice_and_a_second_derivative_is_refused(make):
    x, weight, target = make()
    result, want = linear_cross_entropy(x, weight, target) * 3, both_ways(plainly, x, weight, target, 3)[1:]
    for options in {"create_graph": True}, {"retain_graph": True}, {}:
        torch.testing.assert_close(got := torch.autograd.grad(result, (x, weight), **options), want)
    (got,) = torch.autograd.grad(linear_cross_entropy(x, weight, target), x, create_graph=True)
    with pytest.raises(cn.ConfigError, match="no second derivative"):
        got.square().sum().backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_compiles_as_one_graph_for_all_sizes(reduction, make):
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_as_pytorch(*make((3, 5)), function=compiled, reduction=reduction)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_pytorch(*make((4, 4)), function=compiled, reduction=reduction)


def test_torch_func_differentiates_it(make):
    inputs = make()
    torch.testing.assert_close(*(torch.func.grad(f, (0, 1))(*inputs) for f in (linear_cross_entropy, plainly)))


@pytest.mark.parametrize("stray", [-1, WORDS])
def test_a_target_out_of_range_is_refused_on_the_host_and_nan_on_a_gpu(stray, make):
    x, weight, target = make()
    target[2] = stray
    if target.is_cpu:
        with pytest.raises(cn.ShapeError, match=f"the target {stray} is not from 0 to {WORDS - 1}"):
            linear_cross_entropy(x, weight, target)
    with mock.patch.object(
        torch.Tensor, "is_cpu", property(lambda y: y.device.type == "cpu" and y.dtype != torch.int64)
    ):
        losses, of_x, of_weight = both_ways(linear_cross_entropy, x, weight, target, reduction="none")
    assert losses.isnan().nonzero().tolist() == of_x.isnan().any(1).nonzero().tolist() == [[2]]
    assert of_weight.isnan().all()


def test_bad_arguments_are_named(make):
    x, weight, target = make()
    call = functools.partial(linear_cross_entropy, x=x, weight=weight, target=target)
    for change, error, words in [
        ({"reduction": "max"}, cn.ConfigError, "reduction='max'"),
        ({"weight": weight.T}, cn.ShapeError, r"\(16, 72\)"),
        ({"target": target[1:]}, cn.ShapeError, r"\(15,\)"),
        ({"weight": weight.half()}, cn.DTypeError, "weight is torch.float16"),
        ({"target": target.float()}, cn.DTypeError, "pass integers"),
        ({"target": target.tolist()}, cn.DTypeError, "target is a list"),
        ({"target": target.to("meta")}, cn.ConfigError, "meta"),
    ]:
        with pytest.raises(error, match=words):
            call(**change)


@pytest.mark.parametrize("tokens", [2, 300, 5000, 8192, 10**6])
def test_a_chunk_is_at_most_about_half_of_the_logits_and_half_a_gibibyte(tokens):
    rows = loss._chunk_rows(tokens, 2 * 128256)
    assert rows <= 2 / 3 * tokens and rows <= 2048 + loss.TILE_ROWS


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_large_chunks_and_an_odd_vocabulary(dtype, make):
    assert_as_accurate_as_pytorch(*make((600,), dtype, 4, words=5003, width=64))
