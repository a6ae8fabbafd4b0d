"""Programs on which recomputation tends to go wrong, against eager with no checkpoint at all."""

import sys
from functools import partial

import pytest
import torch
from helpers import COMPILERS, aten, checkpoint, leaf
from torch import fx, nn
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor

import ac_compile
from ac_compile.emit.graphs import _placeholder
from ac_compile.testing import assert_matches_eager, assert_op_counts

pytestmark = pytest.mark.usefixtures("briefly")
CALLS = []


@torch.library.custom_op("ac_test::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    CALLS.append("jitter")
    return x + torch.rand_like(x)


@torch.library.custom_op("ac_test::announce", mutates_args=())
def announce(x: torch.Tensor) -> torch.Tensor:
    CALLS.append("announce")
    return x.clone()


@torch.library.custom_op("ac_test::halve_", mutates_args=("x",))
def halve_(x: torch.Tensor) -> None:
    x.div_(2)


for custom in (jitter, announce):
    custom.register_fake(torch.empty_like)
    custom.register_autograd(lambda ctx, gradient: gradient)
announce.register_effect(torch.library.EffectType.ORDERED)


def function_with(backward):
    """An identity whose backward is `backward(gradient, state)`."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, state):
            ctx.state = state
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, ctx.state), None

    return Custom.apply


noisy_backward = function_with(
    lambda gradient, state: gradient * torch.rand(state.shape, device=state.device)
)
counting_backward = function_with(lambda gradient, state: gradient * state.add_(1))


def with_halved(x, w, s):
    scale = s + 2
    early = x * scale.exp()
    halve_(scale)
    return (early @ w).tanh() * scale


# Each body takes x and w, which need gradients, and s, which does not.
BODIES = {
    "dropout": lambda x, w, s: F.dropout(x @ w, 0.5).tanh() @ w,
    "twin draws": lambda x, w, s: (x @ w * (torch.randn_like(s) - torch.randn_like(s))).sin(),
    "unused draw": lambda x, w, s: (torch.rand_like(s), (x * torch.rand_like(s)).sin())[1],
    "draw in the backward": lambda x, w, s: F.dropout(noisy_backward(x @ w, s), 0.5).sin(),
    "draw in a custom op": lambda x, w, s: jitter(x @ w).sin(),
    "draw in a subgraph": lambda x, w, s: (
        x * torch.cond(s.sum() > 0, torch.rand_like, torch.cos, (s,))
    ).sin(),
    "attention dropout": lambda x, w, s: F.scaled_dot_product_attention(
        x[None], w[None], x[None], dropout_p=0.4
    ),
    "read, then write": lambda x, w, s: ((x @ w * (s + 1)).sin(), s.mul_(3))[0],
    "write, then read": lambda x, w, s: (x @ w * (s.mul_(3) + 1)).sin(),
    "copy of a view, then write": lambda x, w, s: ((x * s.t()[::2].clone().repeat(2, 1)).sin(), s.zero_())[0],
    "write in the backward": lambda x, w, s: counting_backward(x * (s + 1), s).sin(),
    "write in both passes": lambda x, w, s: counting_backward(x * (s.mul_(2) + 1), s).sin(),
    "mutating custom op": with_halved,
    "tuples": lambda x, w, s: F.layer_norm(x @ w, (4,)).sort().values * torch.var_mean(x, 0)[0],
    "data-dependent size": lambda x, w, s: x.index_add(
        0, (i := (s[0] > 0.3).nonzero()[:, 0]), (x[i] @ w).sin()
    ),
    "cond": lambda x, w, s: torch.cond(s.sum() > 0, torch.sin, torch.tanh, (x @ w,)) @ w,
}
# Inductor removes copies, fuses writes and has its own rules for draws.
RISKY_IN_INDUCTOR = [
    "draw in a custom op",
    "copy of a view, then write",
    "write in both passes",
    "data-dependent size",
]


def run_steps(function, device, schedule):
    torch.manual_seed(0)
    x, w, s = leaf(4, 4, device=device), leaf(4, 4, device=device), torch.rand(4, 4, device=device)
    outputs = [function(x, w, s) for _ in range(2 if schedule == "interleaved" else 1)]
    between = torch.rand(2, device=device)
    for out in outputs:
        if schedule == "retained":
            out.sum().backward(retain_graph=True)
        out.square().sum().backward()
    gradients = [torch.zeros_like(t) if t.grad is None else t.grad for t in (x, w)]
    return outputs, gradients, s, between, torch.rand(2, device=device)


def assert_trains_like_eager(body, budget, compiler="aot_eager", device="cpu", schedule="once"):
    function = body if budget else partial(checkpoint, body)
    compiled = torch.compile(
        lambda *args: function(*args), backend=ac_compile.backend(budget, compiler=compiler), fullgraph=True
    )
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        torch._inductor.config.patch(fallback_random=True),
    ):
        found = run_steps(compiled, device, schedule)
    torch.testing.assert_close(found, run_steps(body, device, schedule))


@pytest.mark.assumption
@pytest.mark.parametrize("budget", [None, "min"], ids=["in a region", "at min"])
@pytest.mark.parametrize("name", BODIES)
def test_trains_like_eager(device, name, budget):
    assert_trains_like_eager(BODIES[name], budget, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("name", RISKY_IN_INDUCTOR)
def test_trains_like_eager_under_inductor(device, name):
    assert_trains_like_eager(BODIES[name], None, "inductor", device)


@pytest.mark.parametrize("schedule", ["retained", "interleaved"])
@pytest.mark.parametrize("name", ["dropout", "read, then write"])
def test_state_belongs_to_the_call(device, name, schedule):
    assert_trains_like_eager(BODIES[name], None, device=device, schedule=schedule)


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", COMPILERS)
def test_retain_graph_after_a_backward_that_overwrites_saved_tensors(device, compiler):
    def function(x, w):
        return ((x @ w).sin() @ w).exp().sum()

    x, w = leaf(8, 8, device=device), leaf(8, 8, device=device)
    expected = torch.autograd.grad(function(x, w), (x, w))
    compiled = torch.compile(function, backend=ac_compile.backend(compiler=compiler))
    torch.autograd.grad(compiled(x, w), (x, w))
    loss = compiled(x, w)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, (x, w), retain_graph=True), expected)


@pytest.mark.parametrize(
    ("op", "tagged", "runs"), [(announce, True, 1), (jitter, False, 1), (jitter, True, 2)]
)
def test_effects_run_once_and_unknown_ops_repeat_only_when_asked(op, tagged, runs):
    def body(x):
        return op(x.repeat(64, 1)).sin().sum(0).repeat(256, 1).sin().sum()

    backend = ac_compile.backend(None if tagged else "min", compiler="aot_eager")
    CALLS.clear()
    torch.compile(partial(checkpoint, body) if tagged else body, backend=backend, fullgraph=True)(
        leaf(8)
    ).backward()
    assert len(CALLS) == runs


@pytest.mark.parametrize("changed", ["input", "output"])
def test_the_caller_may_change_what_eager_would_not_have_saved(changed):
    def function(x, scale):
        hidden = x * 2
        return hidden, (hidden + scale.exp().repeat(50, 1, 1)).sin().sum()

    def gradient(run):
        torch.manual_seed(0)
        x, scale = leaf(4, 4), torch.rand(4, 4)
        hidden, loss = run(x, scale)
        (scale if changed == "input" else hidden).detach().add_(1)
        return torch.autograd.grad(loss, x)

    compiled = torch.compile(function, backend=ac_compile.backend("min", compiler="aot_eager"))
    torch.testing.assert_close(gradient(compiled), gradient(function))


@pytest.mark.parametrize(
    "read", [lambda s: s.as_strided((3,), (2,), 5), lambda s: s[:, 0]], ids=["by position", "a view"]
)
def test_the_copy_of_an_input_keeps_its_strides_and_offset(read):
    def function(x, scale):
        out = checkpoint(lambda a: (a * read(scale).exp()).sin(), x)
        scale.add_(1)
        return out.sum()

    x, scale = leaf(3), torch.rand(4, 4)[1:, ::2]
    expected = torch.autograd.grad((x * read(scale).exp()).sin().sum(), x)
    compiled = torch.compile(function, backend=ac_compile.backend(compiler="aot_eager"))
    torch.testing.assert_close(torch.autograd.grad(compiled(x, scale), x), expected)


def test_an_output_that_the_backward_writes_to():
    class Spend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, credit):
            ctx.save_for_backward(credit)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            ctx.saved_tensors[0].sub_(gradient)
            return gradient * 2, None

    def function(x):
        credit = x.detach() + 5
        return Spend.apply(x, credit), credit

    out, credit = torch.compile(function, backend=ac_compile.backend(compiler="aot_eager"))(
        torch.ones(2, requires_grad=True)
    )
    assert credit.tolist() == [6, 6]
    out.sum().backward()
    assert credit.tolist() == [5, 5]


@pytest.mark.slow
def test_a_subgraph_in_the_backward_overwrites_no_value_still_in_use():
    assert_trains_like_eager(lambda x, w, s: BODIES["cond"](x, w, s).sin(), "min", "inductor")


@pytest.mark.slow
def test_convolutions_and_batch_norm_in_inductors_layout(device):
    def block(inputs):
        return nn.Conv2d(inputs, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.Tanh()

    model = nn.Sequential(*block(3), *block(8), *block(8), nn.AdaptiveAvgPool2d(1)).to(device)
    with ac_compile.record_plans() as plans:
        x = leaf(4, 3, 16, 16, device=device)
        assert_matches_eager(model, x, backend=ac_compile.backend("min"), rtol=1e-3, atol=1e-4)
    assert "convolution" in {tensor.op for tensor in plans[0].recomputed}


def test_a_saved_tensor_keeps_its_value_when_its_name_is_taken_in_the_backward():
    joint = fx.Graph()
    first = [joint.placeholder(name) for name in ("add", "add_1")]
    clash = _placeholder(joint, "add", {})
    joint.output((*first, clash, _placeholder(joint, clash.name, {})))
    assert fx.GraphModule(nn.Module(), joint)(1, 2, 3, 4) == (1, 2, 3, 4)


def test_attention_without_dropout_needs_no_generator_state(device):
    q = leaf(1, 2, 8, 8, device=device)
    with ac_compile.record_plans() as plans:
        backend = ac_compile.backend(compiler="aot_eager")
        assert_matches_eager(
            lambda q: checkpoint(F.scaled_dot_product_attention, q, q, q), q, backend=backend
        )
    assert plans[0].recomputed
    assert not plans[0].saved


def test_duplicate_work_is_merged_but_not_twin_outputs():
    def function(x):
        return (x.exp() * x.exp()).sum(), x.sin(), x.sin(), (x * 0.0).copysign(x * -0.0)

    assert_op_counts(function, leaf(3), forward={aten.exp: 1, aten.sin: 2, aten.mul: 3})


@pytest.mark.assumption
class TestWhatStockCompileSupports:
    backend = ac_compile.backend("min", compiler="aot_eager")

    def test_autocast_with_tied_and_frozen_weights(self, device):
        layer, frozen = nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)
        model = nn.Sequential(layer, nn.Tanh(), frozen, nn.Tanh(), layer).to(device)
        with torch.autocast(device, torch.bfloat16):
            assert_matches_eager(
                model, leaf(32, 8, device=device), backend=self.backend, rtol=2e-2, atol=2e-2
            )

    def test_a_tensor_subclass(self):
        def function(x):
            return checkpoint(lambda a: (a * torch.rand(4)).sin(), x).sum()

        x = TwoTensor(torch.randn(4), torch.randn(4)).requires_grad_()
        gradients = []
        for run in (function, torch.compile(function, backend=ac_compile.backend(compiler="aot_eager"))):
            torch.manual_seed(1)
            (gradient,) = torch.autograd.grad(run(x), x)
            gradients.append((gradient.a, gradient.b))
        torch.testing.assert_close(*gradients)

    @pytest.mark.parametrize("compiler", COMPILERS)
    def test_nested_compile_region(self, compiler):
        @torch.compiler.nested_compile_region
        def layer(x, w):
            return (x @ w).tanh() @ w

        with ac_compile.record_plans() as plans:
            backend = ac_compile.backend("90%", compiler=compiler)
            function = lambda x, w: layer(layer(layer(layer(x, w), w), w), w).sum()  # noqa: E731
            assert_matches_eager(function, leaf(256, 4), leaf(4, 4), backend=backend, rtol=1e-4, atol=1e-4)
        assert len(plans) == 1

    @pytest.mark.parametrize("compiler", COMPILERS)
    def test_flex_attention(self, device, compiler):
        from torch.nn.attention.flex_attention import flex_attention

        if device == "cpu":
            pytest.skip("torch has no backward for flex_attention on a CPU")

        def function(q):
            return checkpoint(
                lambda q: flex_attention(q, q.sin(), q, lambda s, b, h, i, j: s + (i - j) / 128), q
            )

        backend = ac_compile.backend(compiler=compiler)
        assert_matches_eager(
            function, leaf(1, 2, 128, 16, device=device), backend=backend, rtol=2e-2, atol=2e-2
        )


@pytest.mark.slow
def test_a_chain_of_20000_ops_meets_no_recursion_limit():
    length = 20_000 // 3
    assert length > sys.getrecursionlimit()
    with torch._subclasses.FakeTensorMode():
        value = torch.empty(16)
    graph = fx.Graph()

    def add(op, *args):
        node = graph.call_function(op, args) if args else graph.placeholder(op)
        node.meta["val"] = value
        return node

    chain, gradient = [add("primals_1")], add("tangents_1")
    for _ in range(length):
        chain.append(add(aten.sin.default, chain[-1]))
        chain[-1].meta.update(
            partitioner_tag="is_forward", recompute=torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE
        )
    for x in reversed(chain[:-1]):
        gradient = add(aten.mul.Tensor, gradient, add(aten.cos.default, x))
    graph.output((chain[-1], gradient))
    _, backward = ac_compile.Partitioner()(fx.GraphModule(nn.Module(), graph), [], num_fwd_outputs=1)
    assert len(backward.graph.find_nodes(op="call_function", target=aten.sin.default)) == length - 1
