"""Ops that run a subgraph: their time and their memory are those of what is inside."""

from unittest import mock

import pytest
import torch
from helpers import checkpoint, leaf
from torch.nn.attention import flex_attention as flex

import ac_compile
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.assumption


def plan_and_peak(function, budget, *args):
    run = torch.compile(function, backend=ac_compile.backend(budget, compiler="aot_eager"), fullgraph=True)
    with ac_compile.record_plans() as plans:
        torch.autograd.grad(run(*args), args)
    return plans[0], measure_peak(lambda: torch.autograd.grad(run(*args), args))


def test_a_branch_costs_what_its_ops_cost():
    def heavy(x):
        return x @ x @ x @ x

    def slowdown(run):
        def function(x, w):
            return checkpoint(lambda: run(x.detach()) * w).sum() + (x @ x).sum()

        return plan_and_peak(function, None, leaf(256, 256), leaf(256))[0].slowdown

    assert slowdown(heavy) > 1.3
    in_a_branch = slowdown(lambda x: torch.cond(x.sum() > 0, heavy, torch.sin, (x,)))
    assert in_a_branch == pytest.approx(slowdown(heavy), rel=0.05)


SCORE_MODS = {
    "none": None,
    "positions": lambda score, b, h, i, j: score + (i - j) / 128,
    "long": lambda score, b, h, i, j: ((score / 20).tanh() * score.sin()).exp() * score.cos(),
}


@pytest.mark.parametrize(
    ("name", "heads", "width"), [("none", 2, 128), ("positions", 1, 16), ("long", 2, 16)]
)
def test_the_plan_covers_flex_attentions_reference_code(name, heads, width, device):
    def function(q):
        return flex.flex_attention(q * 2, q.sin(), q.cos(), SCORE_MODS[name]).square().sum()

    # It refuses a backward on a CPU for lack of a compiled kernel. The reference code needs none.
    with mock.patch.object(flex, "_validate_device", lambda *_: None):
        plan, peak = plan_and_peak(function, None, leaf(1, heads, 128, width, device=device))
    assert peak <= plan.peak <= 1.5 * peak


def test_the_plan_covers_a_loop():
    from torch._higher_order_ops.map import map as loop

    def function(x, w):
        return loop(lambda row, w: (row @ w).sin().cos(), x, w).square().sum()

    plan, peak = plan_and_peak(function, None, leaf(4, 64, 8), leaf(8, 256))
    assert peak <= plan.peak <= 1.5 * peak
