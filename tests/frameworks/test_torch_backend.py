"""The back end for torch.compile. Expected values are eager PyTorch's."""

import configparser
import importlib.metadata
import math
import random
import runpy
import sys
import uuid
from pathlib import Path

import pytest

import cutlass_numba as cn

torch = pytest.importorskip("torch")
from support.compiling import compiled, traced_and_fused  # noqa: E402
from support.interpreter import interpreting  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from cutlass_numba.autodiff.text import from_text  # noqa: E402
from cutlass_numba.torch import report  # noqa: E402
from cutlass_numba.torch.backend.product import is_product  # noqa: E402

ROOT = Path(__file__).parents[2]
OPERATOR = torch.ops.cutlass_numba.gemm.default
NO_CODE = {"fallback_by_default": True}  # inductor calls PyTorch's operators, and compiles no C++
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def no_kernels():
    with interpreting(), cn.options(backend="emulator"):
        yield


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(*shape, bias=False) for shape in ((16, 24), (16, 24), (24, 16)))

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


def mlp(activation=None, **last):
    return nn.Sequential(nn.Linear(16, 24), activation or nn.GELU(), nn.Linear(24, 16, **last))


def both_ways(model, x):
    y = model(x)
    seed = torch.linspace(-1, 2, y.numel(), device=y.device).reshape(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, (x, *model.parameters()), seed)


def assert_near(got, want, bound):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
        assert (ours - theirs).float().norm() <= bound * theirs.float().norm()


def fused(decisions):
    return {(x.graph, x.module): set(x.fused) for x in decisions if x.fused}


def calls(module):
    return len(module.graph.find_nodes(op="call_function", target=OPERATOR))


def test_an_activations_derivative_and_the_biass_sum_join_the_next_layers_product(device):
    model = mlp().to(device, torch.bfloat16)
    x = torch.randn(3, 5, 16, device=device, dtype=torch.bfloat16, requires_grad=True)
    with report() as decisions:
        got = both_ways(compiled(model), x)
    assert_near(got, both_ways(model, x), 2**-7)
    assert fused(decisions) == {
        ("forward", "0"): {"mul", "erf", "add"},
        ("backward", "2"): {"mul", "erf", "add", "exp", "sum"},
    }
    assert "forward 2 addmm 15x16x24 bfloat16: left: no element-wise work follows it" in str(decisions)


def test_a_gate_joins_the_second_product_and_its_derivative_the_down_projections_for_all_sizes(no_kernels):
    model = Gated()
    ours = compiled(model, dynamic=True)
    with report() as decisions:
        for shape in (3, 5, 16), (4, 7, 16):
            x = torch.randn(shape, requires_grad=True)
            assert_near(both_ways(ours, x), both_ways(model, x), 1e-6)
    assert len(decisions) == 9  # one graph each way
    assert fused(decisions).keys() == {("forward", "up"), ("backward", "down"), ("backward", "gate")}


def test_autocast_and_inference_mode_give_pytorchs_types(no_kernels):
    model, x = mlp(nn.GELU("tanh")), torch.randn(6, 16, requires_grad=True)
    ours = compiled(model)
    with report() as decisions, torch.autocast("cpu"):
        assert_near(both_ways(ours, x), both_ways(model, x), 2**-6)
    assert {x.graph for x in decisions if "tanh" in x.fused} == {"forward", "backward"}
    with report() as decisions, torch.inference_mode():
        assert_near([ours(x)], [model(x)], 1e-6)
    assert list(fused(decisions)) == [("forward", "0")]


def updated_between(a, b, side):
    y = a @ b
    side.mul_(2)
    a.add_(1)
    return y.tanh(), (y * side).sin()


def updated_before(a, b, side):
    gate = side.exp()
    side.zero_()
    return (a @ b) * gate


def through_another_product(a, b, side):
    y = (a @ b).tanh()
    return y * (y @ side.T @ side)


def needed_early(a, b, side):
    y = (a @ b).tanh()
    return y.cumsum(0), y * side.cumsum(1), y * side.exp()


def twice(a, b, side):
    y = (a @ b).relu()
    return y, y.clone(), y.T


# Each takes a (4, 6), a (6, 8) and a (4, 8) matrix. The number is that of our kernels.
PROGRAMS = {
    "transposed": (1, lambda a, b, s: ((a @ b).T * s[:, 0]).exp() + s.T),
    "by heads": (1, lambda a, b, s: (a @ b).view(2, 2, 4, 2).permute(0, 2, 1, 3).sin() * s[0].view(4, 1, 2)),
    "a row of one head": (0, lambda a, b, s: (a @ b).view(4, 4, 2) * s[0, :2]),
    "with its own transpose": (1, lambda a, b, s: ((y := (a @ a.T).sin() * s[:, 0]), y + y.T)),
    "a slice beside": (1, lambda a, b, s: (a @ b[:, :4]).view(2, 2, 4) * s.view(2, 2, 8)[..., 2:6]),
    "broadcast further": (0, lambda a, b, s: (a @ b) * s[:, None, :]),
    "scaled": (1, lambda a, b, s: torch.addmm(s, a, b, beta=-2, alpha=0.5).abs()),
    "unread c": (1, lambda a, b, s: torch.addmm(s * torch.nan, a, b, beta=0).abs()),
    "batched": (1, lambda a, b, s: torch.baddbmm(s[0], a.view(2, 2, 6), b.expand(2, 6, 8)) * s[:2, None, :1]),
    "sums": (1, lambda a, b, s: ((y := a @ b * s).sum(0), y.mean(1, keepdim=True), y.T.sum(0), y.square().mean())),
    "extremes": (1, lambda a, b, s: ((y := a @ b).amax(1), y.T.amin(1), y.max(), (y * s).argmax(1), y.argmin())),
    "positions of the transpose": (0, lambda a, b, s: (a @ b).T.argmax()),
    "a sum of part of a row": (0, lambda a, b, s: (a @ b).view(4, 2, 4).sum(1)),
    "a softmax": (0, lambda a, b, s: (a @ b * 2).float().softmax(-1)),
    "masks and integers": (1, lambda a, b, s: ((y := a @ b) > s, (y * 90).to(torch.int32).to(torch.int8) * 3)),
    "numbers": (1, lambda a, b, s: torch.where((y := a @ b) < 0, 0.25, 2 - y**3 + 2**y) / a.shape[0]),
    "no rule": (0, lambda a, b, s: (a @ b).lgamma()),
    "complex": (0, lambda a, b, s: (a @ b * 1j, ((a * 1j) @ (b * 1j)).exp())),
    **{f.__name__: (1, f) for f in (updated_before, needed_early, twice)},
    "through_another_product": (2, through_another_product),
    "updated_between": (0, updated_between),
}


def assert_same_outcome(ours, function, inputs, **bounds):
    """The same values, strides, shared memory and updates."""
    outcomes = []
    for run in ours, function:
        given = [x.clone() for x in inputs]
        made = run(*given)
        arrays = [*(made if isinstance(made, tuple | list) else [made]), *given]
        places = [x.untyped_storage().data_ptr() for x in arrays]
        strides = [[stride for n, stride in zip(x.shape, x.stride(), strict=True) if n > 1] for x in arrays]
        outcomes.append((arrays, (list(map(places.index, places)), strides)))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], **bounds)
    assert outcomes[0][1] == outcomes[1][1]


def fused_with_the_same_outcome(function):
    inputs = torch.randn(4, 6), torch.randn(6, 8), torch.randn(4, 8)
    ours = traced_and_fused(function, *inputs)
    assert_same_outcome(ours, function, inputs)
    return ours


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_keeps_its_meaning(name, no_kernels):
    kernels, function = PROGRAMS[name]
    ours = fused_with_the_same_outcome(function)
    assert calls(ours) == kernels


def used_between(a, b, side):
    gate = a @ b
    early = gate.cumsum(0)
    return gate.tanh() * (a @ b.cos()), early


def moved_past(a, b, side):
    gate = (a @ b).view(2, 2, 8)
    later = gate.exp().cumsum
    return gate.tanh() * (a @ b.cos()).view(2, 2, 8), later(0), gate


def changed_between(a, b, side):
    gate = a.sin() @ b
    a.add_(1)
    return gate.tanh() * (a.sin() @ b.cos())


# As PROGRAMS. The number is 1 where the two products must stay apart.
PAIRS = {
    "a gate": (0, lambda a, b, s: (a @ b).tanh() * (a @ b.cos()) + s),
    "biases": (0, lambda a, b, s: torch.addmm(s[0], a, b).relu() * torch.addmm(s[1], a, b.cos())),
    "two views": (0, lambda a, b, s: (a.view(2, 2, 6) @ b).sin() - a.view(2, 2, 6) @ b.cos()),
    "a sum": (0, lambda a, b, s: ((a @ b).exp() * (a @ b.cos())).sum(0)),
    "one bias": (1, lambda a, b, s: torch.addmm(s[0], a, b) * (a @ b.cos())),
    "two alphas": (1, lambda a, b, s: torch.addmm(s, a, b, alpha=2) * torch.addmm(s, a, b.cos())),
    "another a": (1, lambda a, b, s: ((a * 2) @ b) * ((a * 3) @ b.cos())),
    "transposed": (1, lambda a, b, s: (a @ b[:, :4]).T * (a @ b[:, 4:])),
    "also transposed": (1, lambda a, b, s: (gate := a @ b[:, :4]) * (a @ b[:, 4:]) + gate.T),
    "one row": (1, lambda a, b, s: (a @ b)[:1] * (a @ b.cos())),
    "in the other's b": (1, lambda a, b, s: (gate := a @ b) * (a @ (b * gate[0]))),
    **{f.__name__: (left, f) for left, f in ((1, used_between), (0, moved_past), (1, changed_between))},
}


@pytest.mark.parametrize("name", PAIRS)
def test_two_products_of_one_a_share_a_kernel_only_where_that_keeps_their_meaning(name, no_kernels):
    left, function = PAIRS[name]
    ours = fused_with_the_same_outcome(function)
    assert sum(map(is_product, ours.graph.nodes)) + calls(ours) == 1 + left
    assert ("Paired" in ours.code) == (left == 0)


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_gated_mlp_multiplies_by_both_weights_at_once_and_stores_only_what_is_needed(is_trained, device, monkeypatch):
    launches, launch = [], cn.torch.operator.launch
    monkeypatch.setattr(cn.torch.operator, "launch", lambda *args: launches.append(launch(*args)) or launches[-1])
    model, x = Gated().to(device, torch.bfloat16), torch.randn(3, 5, 16).to(device, torch.bfloat16)
    with torch.set_grad_enabled(is_trained):
        assert_near([compiled(model)(x)], [model(x)], 2**-6)
    assert list(map(len, launches)) == [3 if is_trained else 1]


def new_gelu(y, cubic=0.044715):
    return 0.5 * y * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (y + cubic * torch.pow(y, 3.0))))


@pytest.mark.parametrize(
    ("activation", "operations"),
    [
        (functional.gelu, ["gelu"]),
        (lambda y: torch.ops.aten.gelu_backward(y, y), ["gelu slope", "multiply"]),
        (nn.GELU("tanh"), ["gelu_tanh"]),
        (new_gelu, ["gelu_tanh"]),
        (functional.silu, ["silu"]),
        (lambda y: y.sigmoid() * y, ["silu"]),
        (lambda y: y.sin() * y.sigmoid(), ["sin", "sigmoid", "multiply"]),
        (lambda y: new_gelu(y, 0.0447), None),
    ],
)
def test_an_activation_is_put_together_again_but_no_near_miss_is(activation, operations, no_kernels):
    function, inputs = lambda a, b: activation(a @ b), list(torch.randn(2, 6, 6, dtype=torch.float64))
    ours = traced_and_fused(function, *inputs)
    assert_same_outcome(ours, function, inputs, rtol=1e-13, atol=1e-13)
    (call,) = ours.graph.find_nodes(op="call_function", target=OPERATOR)
    names = [step.name for step in from_text(call.args[2])[0].epilogue.program.steps]
    assert names == operations if operations else "tanh" in names


def test_a_dynamic_size_is_an_argument_of_the_kernel(no_kernels):
    function = lambda a, b, s: ((y := (a @ b + s) / a.shape[0]), y.mean(0), y.sum(1))
    ours = traced_and_fused(function, torch.randn(4, 6), torch.randn(6, 8), torch.randn(4, 1), sizes="symbolic")
    assert_same_outcome(ours, function, (torch.randn(7, 3), torch.randn(3, 5), torch.randn(7, 1)))
    assert calls(ours) == 1 and "aten.add" not in ours.code


def drawn_program(seed):
    """Products, views, element-wise work, reductions and other operators, each on any earlier values."""

    def program(*inputs):
        draw, values = random.Random(seed), list(inputs)

        def recent():
            return values[-1 - min(int(draw.expovariate(0.5)), len(values) - 1)]

        def beside(x):
            y = recent()
            y = y if y.shape == x.shape and draw.random() < 0.7 else y.reshape(x.shape)
            return y[tuple(slice(1 if draw.random() < 0.2 else None) for _ in x.shape)]

        moves = [
            *[lambda x: x.reshape(6, 6) @ recent().reshape(6, 6)] * 2,
            lambda x: (x.reshape(6, 6) @ recent().reshape(6, 6)).tanh() * (x.reshape(6, 6) @ recent().reshape(6, 6)),
            lambda x: inputs[0] @ x.reshape(6, 6),
            lambda x: x.reshape(2, 3, 6) @ recent().reshape(6, 6).expand(2, 6, 6),
            *[lambda x: x * beside(x), lambda x: beside(x) - x, torch.tanh, torch.clone],
            lambda x: x.reshape(draw.choice([(36,), (2, 3, 6), (6, 2, 3), (3, 2, 1, 6), (4, 9)])),
            lambda x: x.permute(draw.sample(range(x.ndim), x.ndim)),
            lambda x: x.cumsum(0),
            lambda x: x - x.mean(-1, keepdim=True),
        ]
        for _ in range(12):
            values.append(draw.choice(moves)(recent()))
        reduce = lambda x: draw.choice([x.sum, x.amax, x.argmax])(draw.randrange(x.ndim))
        return values[-1], *draw.sample(values[2:], 3), reduce(recent()), reduce(recent())

    return program


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 1000), marks=pytest.mark.sweep)], ids=str)
def test_drawn_programs_keep_their_meaning(seeds, no_kernels):
    inputs, kernels = list(torch.randn(2, 6, 6, dtype=torch.float64)), 0
    for seed in seeds:
        inputs, program = [x.clone() for x in inputs], drawn_program(seed)
        ours = traced_and_fused(program, *inputs)
        assert_same_outcome(ours, program, inputs)
        kernels += calls(ours)
    assert kernels > len(seeds) / 2


def test_a_comparison_sees_the_rounded_values_that_eager_pytorch_sees(no_kernels):
    a, b = torch.randint(-30, 30, (2, 16, 16)).bfloat16() / 8  # float32 holds their sums exactly
    function = lambda a, b: ((y := a @ b * 0.1).floor(), y.mul(8).to(torch.int32), y >= 2.3, (y * 0 + 0.1) == 0.1)
    ours = traced_and_fused(function, a, b)
    assert_same_outcome(ours, function, (a, b), rtol=0, atol=0)
    assert calls(ours) == 1


def test_both_sides_of_a_comparison_are_rounded_to_one_type(no_kernels):
    a, limits = torch.eye(4).bfloat16() * 16, torch.full((4, 4), 257)
    function = lambda a, limits, limit: ((y := a @ a) == limits, y < limit, limit > y)
    inputs = a, limits, torch.tensor(256.5)
    ours = traced_and_fused(function, *inputs)
    assert_same_outcome(ours, function, inputs)
    assert calls(ours) == 1


def test_a_wide_value_that_inductor_goes_on_with_is_not_written(no_kernels):
    def function(a, b):
        wide = (a @ b).float()
        return wide.tanh().bfloat16(), wide.softmax(-1)

    ours = traced_and_fused(function, *torch.randn(2, 8, 8).bfloat16())
    (call,) = ours.graph.find_nodes(op="call_function", target=OPERATOR)
    assert [x.dtype for x in call.meta["val"]] == [torch.bfloat16] * 2


@pytest.mark.parametrize(("k", "words"), [(4096, "fused with relu"), (65536, "left: it would save only 0.")])
def test_a_long_product_is_left_to_cublas_since_its_epilogue_is_a_small_part(k, words, no_kernels, monkeypatch):
    monkeypatch.setattr("cutlass_numba.torch.backend.policy.MOST_EMULATED_MULTIPLY_ADDS", 2**60)
    a, b = (torch.empty((), dtype=torch.bfloat16).expand(shape) for shape in ((8192, k), (k, 8192)))
    with report() as decisions:
        traced_and_fused(lambda a, b: (a @ b).relu(), a, b, fuses_all=False)
    assert words in str(decisions)


def test_a_graph_that_outgrows_the_emulator_is_left_to_inductor_with_a_warning(no_kernels):
    ours, weight = compiled(lambda x, w: (x @ w).relu(), dynamic=True), torch.randn(256, 256)
    with report() as decisions:
        ours(torch.randn(8, 256), weight)
        with pytest.warns(UserWarning, match="too large for the emulator"):
            ours(torch.randn(5000, 256), weight)
    assert [bool(x.fused) for x in decisions] == [True, False]


def test_tensors_on_the_cpu_are_not_sent_to_a_gpu():
    with report() as decisions, cn.options(backend="gpu"):
        traced_and_fused(lambda a: (a @ a).relu(), torch.ones(4, 4))
    assert "it is on the CPU" in decisions[0].reason


def dropped(x, w, v):
    return functional.dropout(functional.gelu(x @ w), 0.3) @ v + torch.rand_like(x)


def updated_and_broken(x, w, v):
    y = (x @ w).sigmoid_()
    torch._dynamo.graph_break()
    z = y @ v
    z += x
    return z.tanh_()


def checkpointed(x, w, v):
    return checkpoint(lambda x: functional.dropout(functional.silu(x @ w), 0.2) @ v, x, use_reentrant=False).sin()


def branching(x, w, v):
    return torch.cond(x.sum() > 0, lambda x, w: (x @ w).tanh(), lambda x, w: (x @ w).sin(), (x, w)) @ v


def attending(x, w, v):
    q = functional.layer_norm(x, (16,)) @ w
    return (((q @ q.mT * 0.1).softmax(-1) @ q).relu() @ v) * x.shape[0] ** -0.5


@pytest.mark.parametrize(
    ("function", "options"),
    [(dropped, {}), (updated_and_broken, NO_CODE)]
    + [pytest.param(f, {}, marks=pytest.mark.sweep) for f in (updated_and_broken, checkpointed, branching, attending)],
)
def test_inductor_runs_a_fused_graph_to_eagers_values_gradients_and_random_state(function, options, no_kernels):
    ours = torch.compile(function, backend="cutlass_numba", dynamic=True, options=options)
    with report() as decisions:
        for shape in (3, 5, 16), (4, 7, 16):
            inputs, outcomes = [(torch.randn(n) / 3).requires_grad_() for n in (shape, (16, 24), (24, 16))], []
            for run in ours, function:
                torch.manual_seed(1)
                y = run(*inputs)
                outcomes.append((y, *torch.autograd.grad(y.square().sum(), inputs), torch.rand(1)))
            torch.testing.assert_close(*outcomes, rtol=1e-5, atol=1e-4)
    assert fused(decisions) and "~15x" in str(decisions)


@torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex)  # monkeypatch would delete the setting afterwards
def test_inductors_caches_and_settings_keep_the_two_back_ends_apart(device, monkeypatch):
    launches, counters = [], torch._dynamo.utils.counters
    launch = cn.torch.operator.launch
    monkeypatch.setattr(cn.torch.operator, "launch", lambda *args: launches.append(1) or launch(*args))
    model, x = mlp(nn.ReLU(), bias=False).to(device), torch.randn(6, 16, device=device, requires_grad=True)
    want, seen = both_ways(model, x), []
    for backend in "cutlass_numba", "inductor", "cutlass_numba":
        torch.compiler.reset()
        launches.clear()
        counters.clear()
        assert_near(both_ways(torch.compile(model, backend=backend, options=NO_CODE), x), want, 1e-6)
        seen.append((len(launches), counters["aot_autograd"]["autograd_cache_hit"]))
    assert seen == [(2, 0), (0, 0), (2, 1)]
    assert not torch._inductor.config.post_grad_custom_pre_pass


@pytest.mark.parametrize("options", [{"cutlass_numba.fuse": True}, {"cutlass_numba.fuse_all": "no"}, {"unheard_of": 1}])
def test_a_wrong_option_is_refused_by_name(options):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=next(iter(options))):
        torch.compile(torch.sin, backend="cutlass_numba", options=options)(torch.ones(2))


def test_the_entry_point_is_the_registered_back_end():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    name, target = map(str.strip, setup["options.entry_points"]["torch_dynamo_backends"].split("="))
    assert importlib.metadata.EntryPoint(name, target, "").load() is torch._dynamo.lookup_backend("cutlass_numba")


def fine_tuned(monkeypatch, *arguments):
    pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "argv", ["example", "--batch=2", "--length=16", *arguments])
    return runpy.run_path(str(ROOT / "examples" / "smollm2_fine_tune.py"))


@pytest.mark.parametrize("generates_code", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_tiny_smollm2_learns_as_it_does_eagerly(generates_code, monkeypatch):
    if not generates_code:
        monkeypatch.setattr(torch, "compile", lambda model, backend: compiled(model))
    found = fine_tuned(monkeypatch, "--tiny", "--steps=4")
    assert found["losses"] == pytest.approx(found["eager_losses"], abs=0.01)
    assert found["losses"][-1] < found["losses"][0] - 0.3
    layers = {(graph, module.split(".")[-1]) for graph, module in fused(found["decisions"])}
    assert {("forward", "up_proj"), ("backward", "down_proj")} <= layers


@pytest.mark.sweep
def test_the_benchmark_verifies_each_job(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark"])
    monkeypatch.syspath_prepend(folder := ROOT / "examples" / "benchmarks")
    runpy.run_path(str(folder / "compiled.py"), run_name="__main__")
    assert capsys.readouterr().out.count(": verified") == 3
