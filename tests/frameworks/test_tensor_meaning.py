"""A traced value is a tensor, or the function is refused. Values and gradients are those of the plain run."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tracing import EDGES, as_list, function_of, pairs, results_in_kernel

import cutlass_numba as cn
from cutlass_numba.fusion import torch_library, trace

torch = pytest.importorskip("torch")
from support.interpreter import interpreting  # noqa: E402

functional = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")

# Square, so that a wrong axis gives wrong values and not an error. It has ties, and every activation's corners.
X = [[0.0, 1, -1, 1], [3, -3, 6, 0.5], [100, -100, 20, -0.5], [0, 0, 0, 0]]


def inputs(device="cpu"):
    matrix = torch.arange(16.0).reshape(4, 4) % 7 - 3
    tensors = {"y": torch.tensor(X), "row": torch.tensor([1, -2, 0, 3.5]), "matrix": matrix}
    return {name: x.to(device).requires_grad_() for name, x in tensors.items()}


@pytest.fixture(autouse=True)
def without_kernels(request):
    with contextlib.nullcontext() if "in_a_kernel" in request.node.name else interpreting():
        yield


def plainly(function, y):
    return function(y.clone())


def fused(function, y):
    zeros = torch.zeros(4, 4, device=y.device)  # a product with the identity would spread a gradient that is not finite
    return cn.gemm(zeros, zeros, y, epilogue=function)


def results(run, lines, device="cpu", like=()):
    """The outputs, and the gradients of a weighted sum of them. Each is a matrix where that in `like` is."""
    tensors = inputs(device)
    function = function_of(lines, torch=torch, F=functional, mask=tensors["matrix"] > 0, **tensors)
    outputs = [torch.as_tensor(x) for x in as_list(run(function, tensors["y"]))]
    for i, other in enumerate(like):
        outputs[i] = outputs[i].expand(4, 4) if other.shape == (4, 4) else outputs[i]
    weighted = [(x.flatten().real * torch.arange(1, x.numel() + 1, device=x.device)).sum() for x in outputs]
    total = sum(weighted, tensors["y"].sum() * 0)
    return outputs, torch.autograd.grad(total, list(tensors.values()), materialize_grads=True), tensors


def outcome(lines, device="cpu"):
    """ "same" or "refused", or None where the plain run fails. Anything else fails the test."""
    try:
        want, wanted_gradients, _ = results(plainly, lines, device)
    except Exception:
        return None
    try:
        got, gradients, tensors = results(fused, lines, device)
    except cn.Error:
        return "refused"
    close = {
        "rtol": 1e-5,
        "atol": 1e-5,
        "equal_nan": True,
        "check_dtype": False,
        "msg": lambda text: f"{lines}: {text}",
    }
    torch.testing.assert_close(tensors, inputs(device), **close)
    assert len(got) == len(want), lines
    if [x.shape for x in got] != [x.shape for x in want]:  # one that does not depend on the product has its shape
        want, wanted_gradients, _ = results(plainly, lines, device, like=got)
    torch.testing.assert_close(got, want, **close)
    torch.testing.assert_close(gradients, wanted_gradients, **close)
    return "same"


ARGUMENTS = ["", "0", "1", "-1", "2", "0.5", "0, 1", "1, 0", "-1, 1", "(1, 0)", "4, 4", "(4, 4)", "row", "matrix"]
ARGUMENTS += ["mask, row", "mask, 2.0", "matrix, row", "matrix, 0.75", "dim=0", "()", "-1, True", "1, 0, 4", "z > 0"]
ARGUMENTS += [
    "axis=1, keepdims=True",
    "torch.int32",
    "dtype=torch.float64",
    "min=0",
    "max=row",
    "row, alpha=2",
    "'cpu'",
]
ARGUMENTS += ["2, rounding_mode='trunc'", "decimals=-1", "inplace=True", "row, out=z", "-1, (1, 4)", "2, 1", "1, 0.5"]
# What these give is not a function of their arguments, or they act outside the tensor.
UNCOMPARABLE = ("rand", "empty", "bernoulli", "multinomial", "_ptr", "storage", "resize", "share_memory", "new", "set_")
UNCOMPARABLE += ("normal_", "uniform_", "cauchy_", "exponential_", "geometric_", "dropout", "rrelu", "gumbel")


def sweep(call):
    """The outcomes of a call, with every list of arguments, on the product and on what is made of captured tensors."""
    found = set()
    for text in dict.fromkeys(call.format(arguments) for arguments in ARGUMENTS):
        found.add(direct := outcome(["z = y * 1", f"return {text}"]))
        if direct is not None:
            outcome(["z = y * 1", text, "return z"])  # it may have changed z
            found.add(outcome(["z = matrix * 2", f"r = {text}", "return y + r, y + z"]))
            for ending in () if "same" in found else ("r", "r[0]"):  # for those that change the shape
                found.add(outcome(["z = row * 2", f"r = {text}", f"return y + {ending}"]))
    return found


def public(namespace):
    return [name for name in dir(namespace) if name[0] != "_" and not any(part in name for part in UNCOMPARABLE)]


@pytest.mark.parametrize("name", public(torch.Tensor))
def test_every_public_method_is_pytorchs_or_is_refused(name):
    found = sweep(f"z.{name}({{}})" if callable(getattr(torch.Tensor, name)) else f"z.{name}")
    assert "same" in found or found == {None} or name not in torch_library.METHODS


@pytest.mark.parametrize("namespace", ["F", "torch.special", pytest.param("torch", marks=pytest.mark.sweep)])
def test_every_function_in_the_table_is_pytorchs(namespace):
    for name in public(eval(namespace, {"torch": torch, "F": functional})):
        if name.replace("logsigmoid", "log_sigmoid").removesuffix("_") in torch_library.FUNCTIONS:
            found = sweep(f"{namespace}.{name}(z, {{}})")
            assert "same" in found or found == {None} or name[-1] == "_" or name == "where", name


SPELLINGS = [f"z.{name}({{}})" for name in torch_library.METHODS] + [f"z.{name}" for name in torch_library.ATTRIBUTES]
SPELLINGS += [f"{space}.{name}(z, {{}})" for space in ("torch", "F") for name in torch_library.FUNCTIONS]
SPELLINGS += ["+z", "-z", "~z", "abs(z)", "z ** 1", "z * 1", "z + 0", "z // 1", "z[{}]", "z[...]", "F.dropout(z, 0.0)"]


@pytest.mark.parametrize(
    "start", ["y * 1", *[pytest.param(x, marks=pytest.mark.sweep) for x in ("y.int()", "y > 0", "y * 1j")]]
)
def test_a_result_that_pytorch_does_not_copy_follows_an_update_or_is_refused(start):
    scope = {"torch": torch, "F": functional, **inputs()}
    scope["mask"], shared = scope["matrix"] > 0, {}
    for text in dict.fromkeys(call.format(arguments) for call in SPELLINGS for arguments in ARGUMENTS):
        with contextlib.suppress(Exception):
            z = eval(start, scope)
            if eval(text, {"z": z, **scope}).untyped_storage().data_ptr() == z.untyped_storage().data_ptr():
                shared.setdefault(text.partition("(")[0], text)
    for text in shared.values():
        for updated in "uz":
            outcome([f"z = {start}", f"u = {text}", f"{updated}.fill_(3)", "return z, u"])
    assert len(shared) > 30


NAMES = st.sampled_from("yuv")
OPERANDS = NAMES | st.sampled_from(["row", "matrix.t()", "row.flip(0).unsqueeze(1)", "row.repeat(2)[2:6]"])
MAKING = ["{0}", "{0}[...]", "{0}.transpose(0, 1).T", "{0}.clone()", "{0}.view(4, 4)", "{0}.float()", "{0}.detach()"]
MAKING += ["{0} + {1}", "{0} * {1} / 64", "{0}.where({0} > 0, {1})", "{0}.clamp(-1, 1)", "F.elu({0})", "matrix * 2"]
MAKING += ["F.softplus({0})", "torch.no_grad()(torch.mul)({0}, 2)", "torch.zeros_like({0})", "{0}.max({1})", "+{0}"]
MAKING += ["F.hardswish({0})", "{0}.contiguous()", "F.dropout({0}, training=False)", "torch.nn.ReLU6()({0})"]
UPDATING = [
    "{0} += {1}",
    "{0}.mul_(0.5)",
    "{0}.sub_({1}, alpha=2)",
    "{0}.copy_({1})",
    "{0}[{0} < 0] = 3",
    "{0}.zero_()",
]
UPDATING += ["F.relu({0}, inplace=True)", "{0}.masked_fill_(mask, 1)", "{0}.clamp_(min=0)", "{0}.data.add_(1)"]
UPDATING += ["{0}.t().neg_()", "with torch.no_grad(): {0}.add_(1)"]
lines = st.builds(str.format, st.sampled_from(UPDATING), NAMES, OPERANDS) | st.builds(
    "{} = {}".format, NAMES, st.builds(str.format, st.sampled_from(MAKING), NAMES, OPERANDS)
)
endings = st.sampled_from(["y, u + y, v - y", "y + u", "(y + v).amax(0)", "(u + y).max(-1)", "(y + u).max(), y"])
programs = st.builds(
    lambda body, ending: ["u, v = y, y * 2", *body, f"return {ending}"], st.lists(lines, max_size=6), endings
)


@pytest.mark.parametrize("output", ["row * 2", "(matrix * 2).max(-1)", "matrix.sum(-1), y"])
def test_an_output_that_ignores_the_product_is_broadcast_and_so_is_its_gradient(output):
    assert outcome([f"return {output}"]) == "same"


def test_drawn_functions_give_the_values_and_gradients_of_their_plain_runs():
    found = []

    @settings(max_examples=300)
    @given(programs)
    def check(program):
        found.append(outcome(program))

    check()
    assert found.count("same") > found.count("refused") > 0


@pytest.fixture(scope="module")
def device(backend_name):
    return "cuda" if backend_name == "gpu" else "cpu"


@pytest.mark.sweep
@settings(max_examples=40)
@given(program=programs)
def test_drawn_functions_give_the_same_in_a_kernel(program, device):
    outcome(program, device)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.bool_])
def test_every_element_wise_function_gives_pytorchs_values_at_the_edges_in_a_kernel(dtype):
    floats = [x for x in EDGES if x != -3e38]  # on a CPU, PyTorch's remainders are NaN where the quotient overflows
    values = floats if dtype == np.float32 else [1, -1, 2, -3, 7, 30, -100, *[0] * (dtype == np.bool_)]
    y, z = (torch.from_numpy(x.astype(dtype)) for x in pairs(values, values))
    scope, wanted = {"torch": torch, "F": functional, "z": z}, {}
    for name in torch_library.ELEMENTWISE | torch_library.ACTIVATIONS | {"logsigmoid": None}:
        forms = [
            f"{space}.{name}({arguments})" for space in ("torch", "F") for arguments in ("y", "y, z", "y, z, 0.25")
        ]
        for call in forms + [f"torch.div(y, z, rounding_mode='{mode}')" for mode in ("trunc", "floor")]:
            with contextlib.suppress(Exception), torch.backends.mkldnn.flags(enabled=False):  # its gelu(inf) is NaN
                result = eval(call, {"y": y, **scope})
                trace(
                    function_of([f"return {call}"], **scope), tuple(y.shape), np.dtype(dtype), out_dtype=np.dtype(float)
                )
                wanted |= {call: result.numpy()} if result.shape == y.shape and "prelu" not in call else {}
    assert len(wanted) > 50
    got = results_in_kernel(function_of([f"return {', '.join(wanted)}"], **scope), y, z)
    wrong = {}
    for ours, (call, theirs) in zip(got, wanted.items(), strict=True):
        differs = ~np.isclose(ours, theirs, 1e-5, 1e-6, equal_nan=True)
        if differs.any() or ours.dtype.kind != theirs.dtype.kind:
            wrong[call] = [x[differs][:3].tolist() for x in (y, z, ours, theirs)]
    assert not wrong, "\n".join(map(str, wrong.items()))


def test_activations_have_pytorchs_values_and_gradients_at_corners_in_a_kernel(device):
    names = "relu relu6 elu selu softplus leaky_relu hardtanh hardsigmoid hardswish mish logsigmoid softsign silu gelu"
    calls = [f"F.{name}(y)" for name in names.split()]
    calls += ["F.softplus(y, 2, 1)", "F.elu(y, 0.5)", "y.clamp(0, 1)", "y.clamp(min=row)", "(y * y + 1).rsqrt()"]
    calls += ["y.detach() * y", "*y.max(1)", "y.amax(1)", "y.norm(dim=1)"]
    assert outcome([f"return {', '.join(calls)}"], device) == "same"


@pytest.mark.parametrize(
    "text",
    [
        "return y.where(y > 0, 0.0)",
        "t = row * 2; u = t[:]; t += row; with torch.no_grad(): s = u + 1; return y * u.sum() * s",
        "u = y; y = +y; y += y; return u",
        "u, v = y.positive(), torch.positive(y); y += 1; return u * v",
        "return y * row[:2].repeat(2) * matrix.transpose(0, 1) * row.var() / y.size(1)",
        "return y * row.max(0).values + y.size()[0]",
        "a, b = y[:, :2], y.split(2, -1)[1].clone(); a.mul_(2); return a * b",
        "return torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Tanh())(y) + y",
        "with torch.no_grad(): s = y * row; return y * s",
        "with torch.no_grad(): s = row * 2; return y * s.sum()",
        "s = row * 2; with torch.no_grad(): t = s.max(); return y * s.sum() * t",
        "with torch.no_grad(): s = y.detach(); return y * s",
        "with torch.inference_mode(): s = y > 0; return y + s",
        "return y + (y.round() - y).detach()",
        "return y + isinstance(y, torch.Tensor) + 2 * torch.is_tensor(row) + 4 * isinstance(y, np.ndarray)",
        "return y + (type(y) is torch.Tensor) + 2 * (y.dtype == torch.float32) + 4 * hasattr(y, 'astype')",
        "return y + torch.arange(4, device=y.device, dtype=y.dtype) + row.to(y.device, y.dtype) + row.type_as(y)",
        "t = torch.ones(4); u = t - y; t += 1; return u * t",
        "return torch.ones(4) / (1 + y * y), torch.ones(4) < y, 2 ** y.clamp(max=3), torch.ones(4).where(y > 0, y)",
        "return y + torch.full((4,), row.detach()[1]) + torch.as_tensor(mask, dtype=torch.int32)",
        "return F.prelu(y, row), torch.where(y > 0, 1.0, y), torch.Tensor.relu(y), torch.relu(input=y)",
    ],
)
def test_these_are_fused_and_not_refused(text):
    assert outcome(text.split("; ")) == "same"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("return y.cumsum(0)", r"\.cumsum cannot be fused"),
        ("return y.var(0)", "fed back into the elements"),
        ("return y.repeat(1, 1)", r"\.repeat cannot be fused"),
        ("return y * torch.equal(y, matrix)", "equal cannot be fused"),
        ("row.mul_(2); return y", "captured"),
        ("y.t_(); return y", r"\.t_ cannot be fused"),
        ("with torch.no_grad(): y.clamp_(0, 1); return y", "hidden from autograd"),
        ("u = y[...]; y += y; with torch.no_grad(): u.add_(1); return y", "hidden from autograd"),
        ("y.register_hook(print); return y", "register_hook cannot be fused"),
        ("return y + torch.as_tensor(row, dtype=torch.float64)", "lose a gradient"),
        ("t = torch.zeros(4, 4); t += y; return t", "not traced"),
        ("t = torch.zeros(4, 4); t[:] = y; return t", "not traced"),
    ],
)
def test_these_are_refused_with_the_reason(text, words):
    with pytest.raises(cn.CompileError, match=words):
        results(fused, text.split("; "))


@pytest.mark.parametrize(
    "text",
    [
        "np.maximum(y + row, 0).astype(np.float16) * np.repeat(row[:2], 2, axis=0) * row[:2].repeat(2, axis=0)",
        "np.where(y > 0, y, 0).max(-1), y.max(axis=-1), y.argmax(axis=-1), -y.min(axis=0) * 2, np.max(y, 0)",
        "cn.math.gelu(y.copy()) * matrix.transpose() / y.size, cn.math.logsumexp(y, -1), y.sum(axis=0, keepdims=True)",
    ],
)
def test_numpys_spelling_works_on_tensors_where_pytorch_has_no_other_meaning(text):
    tensors = inputs()
    arrays = {name: x.detach().numpy() for name, x in tensors.items()}
    got = as_list(fused(function_of([f"return {text}"], **tensors), tensors["y"]))
    for ours, theirs in zip(got, as_list(function_of([f"return {text}"], **arrays)(arrays["y"])), strict=True):
        np.testing.assert_allclose(ours.detach(), theirs, 1e-6, 1e-6)


def test_pytorchs_spelling_works_on_a_product_of_numpy_arrays():
    y = torch.tensor(X)
    function = lambda y: (functional.gelu(y).clamp(min=0).float().to(torch.float16), y.sum(dim=-1))
    got = cn.gemm(y.numpy(), np.eye(4, dtype=np.float32), epilogue=function)
    np.testing.assert_allclose(got[0], function(y)[0], 1e-3)
    np.testing.assert_allclose(got[1], function(y)[1])


def test_a_module_runs_its_hooks_and_its_own_call():
    class Shifted(torch.nn.PReLU):
        def __call__(self, y):
            return super().__call__(y) + isinstance(self.weight, torch.nn.Parameter)

    inner, y = Shifted(), inputs()["y"]
    inner.register_forward_pre_hook(lambda module, args: args[0] - module.weight)
    inner.register_forward_hook(lambda module, args, output: output * 2)
    outer = torch.nn.Sequential(inner, torch.nn.Softplus())
    everywhere = torch.nn.modules.module.register_module_forward_hook(lambda module, args, output: output + 1)
    with everywhere:
        got, want = fused(outer, y), outer(y)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), (y, inner.weight)) for z in (got, want)))
    inner.register_full_backward_hook(lambda *_: None)
    with pytest.raises(cn.CompileError, match="backward hooks of Shifted"):
        fused(outer, y)


@pytest.mark.parametrize("forward", ["x.round()", "x", "x.float()", "x.detach() * 2", "x / x.detach().max()"])
@pytest.mark.parametrize("argument", ["y", "row"])
def test_a_custom_gradient_is_refused_only_where_it_is_needed(forward, argument):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return eval(forward)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    tensors = inputs()
    function = function_of([f"return y + Reversed.apply({argument})"], Reversed=Reversed, **tensors)
    with pytest.raises(cn.CompileError, match=r"autograd\.Function|fed back"):
        fused(function, tensors["y"]).sum().backward()
    if "max" not in forward or argument == "row":
        with torch.no_grad():
            torch.testing.assert_close(fused(function, tensors["y"].detach()), function(tensors["y"]))
