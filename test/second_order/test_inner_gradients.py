import copy
import importlib
import inspect
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from inner_gradients import (
    WIDTH,
    Potential,
    assert_same,
    check,
    mlp,
    molecule,
    on_forces,
    points,
    slope_of,
    train,
)
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional as F

import ac_compile
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")
FEW = [(points(32),), (points(32),)]


def penalty(model, x, between=lambda y: y):
    x = x.detach().requires_grad_()
    y = between(model(x))
    return y.mean() + slope_of(y, x).square().mean()


def broken(y):
    torch._dynamo.graph_break()
    return y.tanh()


def with_a_break(model, x):
    return penalty(model, x, broken)


def with_a_log(model, x):
    return penalty(model, x, lambda y: ([y.mean().item()], y)[1])


def twice(model, x, between=lambda y: y):
    x = x.clone().requires_grad_(True)
    first = slope_of(between(model(x)), x)
    return (first[:, 1] - slope_of(between(first[:, 0]), x)[:, 0]).square().mean()


def twice_with_breaks(model, x):
    return twice(model, x, broken)


def by_attribute(model, x):
    x.requires_grad = True
    return slope_of(model(x), x).square().mean()


def unless_compiling(model, x):
    if not torch.compiler.is_compiling():
        x.requires_grad_()
    return slope_of(model(x), x).square().mean()


def with_unused(model, x):
    x, spare = x.detach().requires_grad_(), torch.ones_like(x).requires_grad_()
    y = model(x).sum()
    found = torch.autograd.grad(y, [x, spare], create_graph=True, allow_unused=True)
    filled = torch.autograd.grad(y, [x, spare], create_graph=True, materialize_grads=True)
    assert found[1] is None
    return (found[0] * filled[0] + filled[1]).mean()


def unused_as_far_as_a_graph_can_see(model, x):
    x = x.detach().requires_grad_()
    y = broken(model(x)).sum()
    torch._dynamo.graph_break()  # The gradient is then the first thing that reads `y`.
    return torch.autograd.grad(y, x, create_graph=True, materialize_grads=True)[0].square().sum() + y


def with_a_write_to_an_input(model, x):
    x, total = x.detach().requires_grad_(), torch.zeros(len(x), 1)
    torch._dynamo.graph_break()
    total += model(x)
    y = x.sin()
    torch._dynamo.graph_break()
    return slope_of(total.square() * y, x).square().mean()


def meta_learning(model, x, between=lambda y: y):
    weights = dict(model.named_parameters())
    for _ in range(2):
        inner = between(torch.func.functional_call(model, weights, x).square().mean())
        slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
        weights = {name: w - 0.5 * slope for (name, w), slope in zip(weights.items(), slopes, strict=True)}
    return torch.func.functional_call(model, weights, x.flip(1)).square().mean()


def meta_learning_with_breaks(model, x):
    return meta_learning(model, x, broken)


def with_respect_to_a_feature(model, x):
    """It is used on both sides of the break, so a gradient that missed one side would raise nothing."""
    h = model[0](x).relu_()
    y = model[1:](h)
    torch._dynamo.graph_break()
    return slope_of(y + h.sin(), h).square().mean()


def twice_with_respect_to_a_feature(model, x):
    h = model[0](x)
    first = slope_of(model[1:](h), h)
    torch._dynamo.graph_break()
    return slope_of(first * h, h).square().mean()


def unrolled_meta_learning(model, x):
    def descend(weights, inner):
        slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
        return {name: w - 0.5 * slope for (name, w), slope in zip(weights.items(), slopes, strict=True)}

    weights = descend(dict(model.named_parameters()), model(x).square().mean())
    inner = torch.func.functional_call(model, weights, x).square().mean()
    torch._dynamo.graph_break()
    return torch.func.functional_call(model, descend(weights, inner), x.flip(1)).square().mean()


def by_func_grad(model, x):
    return torch.func.grad(lambda x: model(x).sum())(x).square().mean()


def by_vmap_of_jacrev(model, x):
    return torch.func.vmap(torch.func.jacrev(model))(x).square().mean()


def by_functional(model, x):
    _, slope = torch.autograd.functional.vjp(model, x, x[:, :1], create_graph=True)
    return slope.square().mean()


def with_views_across_a_break(model, x):
    x = x.detach().requires_grad_()
    h = model[0](x)
    left, right, whole = h[:, :8], h[:, 8:], h.flatten()
    torch._dynamo.graph_break()
    y = model[1:](torch.cat([right, left], 1)).sum() + whole.sin().sum()
    torch._dynamo.graph_break()
    return slope_of(y, x).square().mean()


def with_a_write_after_a_break(model, x):
    x = x.detach().requires_grad_()
    h = model[0](x).clone()
    torch._dynamo.graph_break()
    y = (h + 1).sin().sum(1, keepdim=True)
    torch._dynamo.graph_break()
    torch.compiler.disable(h.mul_)(2)
    return slope_of(y + model[1:](h), x).square().mean()


def on_an_earlier_graphs_result(model, x):
    x = x.detach().requires_grad_()
    h = model[0](x)
    torch._dynamo.graph_break()
    return slope_of(model[1:](h * x), x).square().mean()


LOSSES = [
    penalty,
    with_a_break,
    twice,
    twice_with_breaks,
    by_attribute,
    unless_compiling,
    with_unused,
    unused_as_far_as_a_graph_can_see,
    meta_learning,
    meta_learning_with_breaks,
    unrolled_meta_learning,
    with_respect_to_a_feature,
    twice_with_respect_to_a_feature,
    by_func_grad,
    by_vmap_of_jacrev,
    by_functional,
    with_views_across_a_break,
    with_a_write_after_a_break,
    on_an_earlier_graphs_result,
]


@pytest.mark.assumption
@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradients_are_eagers(loss):
    check(mlp(2), loss, FEW)


def test_a_graph_that_gives_an_input_a_history_runs_uncompiled():
    model = mlp(1)
    expected = train(copy.deepcopy(model), with_a_write_to_an_input, FEW)[1]
    compiled = ac_compile.compile(with_a_write_to_an_input, "1GiB", compiler="aot_eager")
    with pytest.warns(UserWarning, match="overwrites an input"):
        assert_same(train(model, compiled, FEW)[1], expected)


@pytest.mark.parametrize("loss", [penalty, with_a_break, twice, by_func_grad])
def test_two_fifths_of_eagers_peak_hold(loss):
    check(mlp(4), loss, [(points(),)] * 3, share=0.4)


@pytest.mark.slow
@pytest.mark.assumption
@pytest.mark.parametrize("loss", [penalty, with_a_break])
def test_under_inductor_dropout_draws_the_same_in_the_gradient(loss):
    model = mlp(2, lambda: nn.Sequential(nn.Tanh(), nn.Dropout(0.3)))
    check(model, loss, [(points(),)] * 2, share=0.6, compiler="inductor")


@pytest.mark.parametrize("loss", [penalty, with_a_break])
@pytest.mark.parametrize("budget", [None, "1GiB"])
def test_statistics_are_updated_once(loss, budget):
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)), nn.BatchNorm1d(WIDTH)
    )
    model = nn.Sequential(model, nn.Dropout(0.2), mlp(1))
    expected = train(copy.deepcopy(model), loss, FEW)[1]
    assert_same(train(model, ac_compile.compile(loss, budget, compiler="aot_eager"), FEW)[1], expected)


def test_with_no_compiler_the_gradients_are_eagers():
    check(mlp(3), twice, FEW, compiler="eager")


def test_a_break_on_the_way_is_named_once_and_one_after_the_gradient_is_not():
    def logged(model, x):
        loss = penalty(model, x)
        return loss / (1 + abs(loss.item()))

    line = inspect.getsourcelines(broken)[1] + 1
    (message,) = check(mlp(1), with_a_break, FEW)
    assert f"{__file__}:{line}" in message
    assert check(mlp(1), logged, FEW) == []


def test_code_that_cannot_be_traced_is_named_and_counted(device):
    def loss(model, x):
        return penalty(torch.compiler.disable(model.forward), x)

    model, batches = mlp().to(device), [(points().to(device),)] * 2
    usual = max(train(model, loss, batches)[0])
    with pytest.warns(UserWarning, match=__file__), pytest.raises(ac_compile.BudgetError) as refusal:
        train(model, ac_compile.compile(loss, usual // 4, compiler="aot_eager"), batches)
    check(model, loss, batches, share=refusal.value.floor / usual + 1e-6)


@pytest.mark.slow
def test_schnet_trains_on_changing_molecules_in_a_third_of_the_memory_and_settles(monkeypatch):
    pytest.importorskip("torch_geometric")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example, counts = importlib.import_module("force_field"), []
    batches = sorted(example.batches(5, count=8), key=lambda batch: batch.edges.size(1))
    batches = [(batches[place],) for place in (1, 4, 3, 0, 2)]

    def count(step):
        counts.append(counters["aot_autograd"]["total"])

    assert check(example.schnet(32, 3), example.loss_of, batches, share=1 / 3, between=count) == []
    assert counts[-3] == counters["aot_autograd"]["total"]


def test_forces_with_respect_to_an_input_are_tiled_along_the_edges():
    with ac_compile.record_plans() as plans:
        check(Potential(), on_forces, [molecule()] * 2, share=0.2)
    assert any(plan.tiled for plan in plans)


@pytest.mark.assumption
@pytest.mark.parametrize(
    "count", [lambda owners: int(owners.max()) + 1, lambda owners: owners[-1].item() + 1]
)
def test_a_scatter_that_is_sized_by_its_index_is_traced_and_guarded(count):
    def loss(model, x, owners):
        return penalty(model, x, lambda y: y.new_zeros(count(owners), 1).index_add(0, owners, y).sin())

    batches = [(points(32), torch.arange(32) * molecules // 32) for molecules in (4, 6, 3, 1, 4)]
    assert check(mlp(1), loss, batches) == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_evaluating_forces_keeps_the_budget(mode):
    def forces():
        with mode():
            found.append(model(*batch)[1])

    model, batch, found = Potential(4).eval(), molecule(), []
    budget = measure_peak(forces) // 2
    ac_compile.compile(model, budget, compiler="aot_eager")
    assert max(measure_peak(forces) for _ in range(3)) <= budget
    torch.testing.assert_close(found[1:], found[:1] * 3, rtol=1e-3, atol=1e-5)
    assert not found[-1].requires_grad


@pytest.mark.assumption
def test_a_gradient_that_another_thread_took_is_differentiated_before_the_forward():
    """As on a GPU. In the other order, the forward's backward would run beside what the gradient saved."""
    model, x, order = ac_compile.compile(mlp(1), "1GiB", compiler="aot_eager"), points(8).requires_grad_(), []
    for _ in range(1000):  # This thread has made many nodes, and the new one none.
        x.sin()
    y = model(x)
    with ThreadPoolExecutor(1) as thread:
        slope = thread.submit(slope_of, y, x).result()
    y.grad_fn.register_prehook(lambda _: order.append("forward"))
    slope.grad_fn.register_prehook(lambda _: order.append("gradient"))
    torch.autograd.backward([y, slope], [torch.ones_like(y), torch.ones_like(slope)])
    assert order == ["gradient", "forward"]


def test_a_gradient_of_what_the_compiled_call_returns(device):
    model, batches = mlp().to(device), [(points().to(device),)] * 4
    usual, expected = train(copy.deepcopy(model), penalty, batches)
    ac_compile.compile(model, max(usual) // 2, compiler="aot_eager")
    peaks, found = train(model, penalty, batches)
    assert_same(found, expected)
    assert max(peaks) <= max(usual) // 2


@pytest.mark.assumption
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_gradient_that_nothing_foretold_is_right_or_else_is_the_next_time(dropout):
    def loss(model, x):
        x = x.detach().requires_grad_()
        return hidden[0](model(x).sum(), x, None, True, True)[0].square().mean()

    hidden, model = [torch.autograd.grad], mlp(1, lambda: nn.Sequential(nn.Tanh(), nn.Dropout(dropout)))
    expected = train(copy.deepcopy(model), loss, FEW)[1]
    ac_compile.compile(model, "1GiB", compiler="aot_eager")
    if dropout:
        with pytest.raises(RuntimeError, match="run the step again"):
            train(model, loss, FEW)
    assert_same(train(model, loss, FEW)[1], expected)


SCALE = 1.0


class Slope(torch.autograd.Function):
    """Its own backward is no true derivative, so differentiating its forward would show."""

    @staticmethod
    def forward(ctx, x, grad):
        ctx.save_for_backward(x, grad)
        return grad * x.cos()

    @staticmethod
    def backward(ctx, outer):
        x, grad = ctx.saved_tensors
        return -SCALE * math.pi * outer * grad * x.sin(), outer * x.cos()


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return Slope.apply(*ctx.saved_tensors, grad)


class Counting(Sine):
    calls = 0

    @staticmethod
    def backward(ctx, grad):
        Counting.calls += 1
        return grad * ctx.saved_tensors[0].cos()


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function.apply(x)


@pytest.mark.assumption
@pytest.mark.parametrize("loss", [penalty, with_a_break])
def test_a_custom_function_has_its_own_double_backward_and_is_guarded(loss, monkeypatch):
    def change(step):
        monkeypatch.setitem(globals(), "SCALE", 1.0 + step // 2)

    check(mlp(4, lambda: Applying(Sine)), loss, [(points(),)] * 3, share=0.4, between=change)


def test_a_custom_function_with_a_side_effect_runs_as_in_eager():
    check(mlp(1, lambda: Applying(Counting)), penalty, FEW)
    assert Counting.calls == 2 * len(FEW) * 2


def test_what_the_trace_read_is_guarded():
    def loss(model, x):
        return penalty(model, x, lambda y: settings["activation"](y) * settings["factor"])

    def change(step):
        settings.update(factor=1.0 + (step > 0), activation=F.softplus if step > 1 else torch.tanh)

    settings = {}
    check(mlp(1), loss, FEW * 2, between=change)


@pytest.mark.assumption
def test_an_input_that_gains_a_history_or_a_hook_is_traced_again():
    def slope(x, y):
        return slope_of((x * y * weight).sin().sum(), x)

    weight, x = nn.Parameter(torch.randn(8)), torch.randn(8, requires_grad=True)
    compiled = ac_compile.compile(slope, "1GiB", compiler="aot_eager")
    other = torch.randn(8, requires_grad=True)
    torch.testing.assert_close(compiled(x, other), slope(x, other))
    torch.testing.assert_close(compiled(x, 2 * x), slope(x, 2 * x))
    x.register_hook(lambda gradient: 3 * gradient)
    torch.testing.assert_close(compiled(x, other), slope(x, other))


@pytest.mark.assumption
def test_a_gradient_with_respect_to_what_cannot_be_cut_out_is_refused():
    def inner(x):
        torch._dynamo.graph_break()
        h = model[0](x)
        return h, slope_of(model[1:](h), x)

    def loss(x):
        h, slope = inner(x)
        return slope_of(slope * h, h).square().mean()

    model = mlp(2)
    with pytest.raises(RuntimeError, match="would be incomplete"):
        ac_compile.compile(loss, "1GiB", compiler="aot_eager")(points(8).requires_grad_())


def test_evaluating_with_respect_to_a_feature():
    def slope(x):
        with torch.enable_grad():
            h = model[0](x)
            return torch.autograd.grad((model[1:](h) + h.sin()).sum(), h)[0]

    model, x = mlp(2), points(8)
    with torch.no_grad():
        torch.testing.assert_close(ac_compile.compile(slope, "1GiB", compiler="aot_eager")(x), slope(x))


def test_an_inputs_own_gradient_is_eagers():
    def loss(x):
        return slope_of(model(x.requires_grad_()), x).square().mean()

    model, ours = mlp(1), points(8)
    eagers = ours.clone()
    loss(eagers).backward()
    ac_compile.compile(loss, "1GiB", compiler="aot_eager")(ours).backward()
    torch.testing.assert_close(ours.grad, eagers.grad)


@pytest.mark.assumption
def test_explain_gives_a_peak_that_compile_keeps():
    model, x = mlp(), points()
    usual = train(model, twice, [(x,)])[0][0]
    report = ac_compile.explain(twice, (model, x), budget=usual // 4)
    assert report.fits
    check(model, twice, [(x,)] * 2, share=report.peak / usual + 0.01)


@pytest.mark.parametrize(
    "step", [lambda: (with_a_log, (mlp(), points())), lambda: (on_forces, (Potential(1), *molecule()))]
)
def test_explain_sees_through_breaks_and_leaves_the_inputs_alone(step):
    function, args = step()
    usual = train(args[0], function, [args[1:]])[0][0]
    report = ac_compile.explain(function, args, budget="min")
    assert usual / 2 < report.rivals[0].peak < 1.1 * usual  # Inductor fuses some of it.
    assert report.peak < usual / 3 and not any(x.requires_grad for x in args[1:])
