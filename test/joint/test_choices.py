"""What turns numbers into a choice that steers data runs once, and the backward follows that choice."""

import pytest
import torch
from helpers import aten, checkpoint, leaf, policy
from torch.nn import functional as F

import ac_compile
from ac_compile import Partitioner
from ac_compile.testing import assert_op_counts

pytestmark = pytest.mark.usefixtures("briefly")


@torch.library.custom_op("ac_test::route", mutates_args=())
def route(scores: torch.Tensor) -> torch.Tensor:
    return scores.argmin(-1)


route.register_fake(lambda scores: scores.new_empty(scores.shape[:-1], dtype=torch.int64))

# Each picks one of 16 experts for each row of scores.
PICKS = {
    "topk": (aten.topk, lambda s: s.topk(4).indices[:, -1]),
    "argmax": (aten.argmax, lambda s: s.argmax(-1)),
    "argsort": (aten.sort, lambda s: s.argsort(-1)[:, 7]),
    "max": (aten.max, lambda s: s.max(-1).indices),
    "median": (aten.median, lambda s: s.median(-1).indices),
    "bucketize": (
        aten.bucketize,
        lambda s: torch.bucketize(s.mean(-1), torch.arange(1, 16, dtype=s.dtype) / 16),
    ),
    "multinomial": (aten.multinomial, lambda s: s.multinomial(1)[:, 0]),
    "a code": (aten._to_copy, lambda s: (s[:, 0] * 15).long()),
    "a custom op": (torch.ops.ac_test.route, lambda s: route(s.detach())),
}


def experts_chosen_by(pick):
    return lambda x, w: (w[pick((x @ w).sigmoid())] * x).sin()


@pytest.mark.parametrize("name", PICKS)
def test_a_choice_is_saved_inside_a_region(name):
    op, pick = PICKS[name]
    body = experts_chosen_by(pick)
    assert_op_counts(
        lambda x, w: checkpoint(body, x, w), leaf(64, 16), leaf(16, 16), forward={op: 1}, backward={op: 0}
    )


def test_a_choice_is_saved_at_the_lowest_peak():
    def function(x, w):
        return (x.gather(1, (x @ w).argsort(1)).sum(1, keepdim=True) * x.repeat(1, 8)).sin().sum()

    args = leaf(64, 16), leaf(16, 16)
    assert_op_counts(function, *args, backward={aten.sort: 0}, partition_fn=Partitioner("min"))


def test_must_recompute_overrides_that():
    body = experts_chosen_by(PICKS["argmax"][1])

    def function(x, w):
        return checkpoint(body, x, w, context_fn=policy(argmax="MUST_RECOMPUTE"))

    assert_op_counts(function, leaf(64, 16), leaf(16, 16), backward={aten.argmax: 1})


def test_masks_of_dropout_and_of_continuous_functions_are_no_choices():
    def function(x, w):
        return checkpoint(lambda: F.dropout(F.leaky_relu(x @ w), 0.5).clamp(-1, 1) @ w).sum()

    plan = ac_compile.explain(function, (leaf(64, 16), leaf(16, 16))).plan
    assert plan.recomputed
    assert [info for info in plan.saved if info.shape == (64, 16)] == []


@pytest.mark.slow
@pytest.mark.parametrize("budget", [None, "min"], ids=["in regions", "at min"])
def test_the_backward_sends_tokens_where_the_forward_did_in_bfloat16(budget, device):
    """Each tally's gradient counts where the backward sent the tokens."""
    choices = [
        lambda s: s.topk(4).indices[:, -1],
        lambda s: (s[:, 0] * 15.5).long(),
        lambda s: (s > 0.5).sum(-1).clamp(max=15),
    ]
    x, tag = torch.randn(2048, 16, device=device).bfloat16(), torch.rand(2048, device=device)
    weights = [leaf(16, 16, device=device).detach().bfloat16().requires_grad_() for _ in choices]
    tallies = torch.zeros(len(choices), 16, device=device, requires_grad=True)

    def layer(choose, h, w, tally):
        normed = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * (1 + w[0])
        pick = choose((normed @ w).sigmoid())
        return (
            h * 1.1 + w[pick] * normed,
            (tally[pick] * tag).sum(),
            (F.one_hot(pick, 16) * tag[:, None]).sum(0),
        )

    def loss():
        h, total, sent = x, 0, []
        for choose, w, tally in zip(choices, weights, tallies, strict=True):
            h, counted, by_expert = (
                layer(choose, h, w, tally) if budget else checkpoint(layer, choose, h, w, tally)
            )
            total, sent = total + counted, [*sent, by_expert]
        return total + h.float().square().mean(), torch.stack(sent)

    total, sent = torch.compile(loss, backend=ac_compile.backend(budget, tiling=False), fullgraph=True)()
    total.backward()
    torch.testing.assert_close(tallies.grad, sent, rtol=1e-4, atol=1e-2)


@pytest.mark.slow
def test_the_backward_of_amax_finds_the_maximum_in_bfloat16(device):
    def function(x, w):
        return checkpoint(lambda: ((x * w).sin() * 1.3 + x).amax(1)).float().sum()

    x, w = (torch.randn(*shape, device=device).bfloat16().requires_grad_() for shape in [(256, 64), (64,)])
    compiled = torch.compile(function, backend=ac_compile.backend())
    found, expected = (torch.autograd.grad(run(x, w), x)[0] for run in (compiled, function))
    assert found.isfinite().all()
    assert ((found != 0) == (expected != 0)).all(1).float().mean() > 0.9  # The rest are near ties.
