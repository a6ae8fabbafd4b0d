"""Tiling through `backend`: when it is chosen, and that the budget and the gradients hold."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ac_compile
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")
COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
ROWS, CLASSES = 509, 1040
LOGITS = ROWS * CLASSES * 4


class Head(nn.Module):
    def __init__(self, chance=0.0, returns_logits=False):
        super().__init__()
        self.linear, self.chance, self.returns_logits = nn.Linear(8, CLASSES), chance, returns_logits

    def forward(self, x, labels):
        logits = F.dropout(self.linear(x), self.chance)
        loss = F.cross_entropy(logits, labels)
        return (loss, logits) if self.returns_logits else loss


def batch(rows=ROWS, device="cpu"):
    return torch.randn(rows, 8, device=device), torch.randint(CLASSES, (rows,), device=device)


def gradients(run, model, args, retain_graph=False):
    torch.manual_seed(1)
    return torch.autograd.grad(0.3 * run(*args), list(model.parameters()), retain_graph=retain_graph)


def step(model, args, budget, dynamic=None, **options):
    run = torch.compile(model, backend=ac_compile.backend(budget, **options), dynamic=dynamic)
    with ac_compile.record_plans() as plans:
        found = gradients(run, model, args)
    return run, found, plans[-1]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_budget_below_the_logits_is_met_without_a_repeat(compiler, device):
    model, args = Head().to(device), batch(device=device)
    run, found, plan = step(model, args, LOGITS // 2, compiler=compiler)
    torch.testing.assert_close(found, gradients(model, model, args))
    assert "with its gradients in the forward" in plan.tiled[0]
    assert not any("mm" in info.op for info in plan.recomputed)
    assert measure_peak(lambda: gradients(run, model, args)) <= LOGITS // 2


def test_nothing_is_tiled_when_the_budget_is_roomy():
    assert step(Head(), batch(), 10 * LOGITS, compiler="aot_eager")[2].tiled == ()


def test_tiling_can_be_switched_off():
    with pytest.raises(ac_compile.BudgetError) as refusal:
        step(Head(), batch(), LOGITS // 2, compiler="aot_eager", tiling=False)
    assert refusal.value.floor >= 2 * LOGITS


def test_a_tiled_floor_succeeds_as_a_budget():
    model, args = Head(), batch()
    with pytest.raises(ac_compile.BudgetError) as refusal:
        step(model, args, 1000, compiler="aot_eager")
    assert refusal.value.floor < LOGITS
    run, _, _ = step(model, args, refusal.value.floor, compiler="aot_eager")
    assert measure_peak(lambda: gradients(run, model, args)) <= refusal.value.floor


def test_the_refusal_says_that_returned_logits_must_exist():
    run = torch.compile(Head(returns_logits=True), backend=ac_compile.backend(LOGITS, compiler="aot_eager"))
    with pytest.raises(
        ac_compile.BudgetError, match=r"output 1, \[509, 1040\], is returned, so it must exist"
    ):
        run(*batch())


def test_early_gradients_survive_a_second_backward():
    model, args = Head(), batch()
    run, found, _ = step(model, args, LOGITS // 2, compiler="aot_eager")
    loss = run(*args)
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close([0.15 * p.grad for p in model.parameters()], list(found))


@pytest.mark.parametrize("compiler", COMPILERS)
def test_packed_dropout_masks_are_the_untiled_ones(compiler, device):
    model, args = Head(chance=0.25).to(device), batch(2 * ROWS, device)
    _, expected, untiled = step(model, args, "min", compiler=compiler, tiling=False)
    _, found, plan = step(model, args, "min", compiler=compiler)
    torch.testing.assert_close(found, expected)
    assert any("one bit" in text for text in plan.tiled)
    assert plan.peak < untiled.peak


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_budget_holds_at_every_dynamic_length(compiler):
    model, budget = Head(), LOGITS * 3 // 4
    run, _, plan = step(model, batch(), budget, dynamic=True, compiler=compiler)
    assert plan.tiled
    for rows in (512, 511, 450, *[5] * (compiler == "aot_eager")):
        args = batch(rows)
        torch.testing.assert_close(gradients(run, model, args), gradients(model, model, args))
        assert measure_peak(lambda args=args: gradients(run, model, args)) <= budget
