"""Random programs on a batch, as users get them by default: tiled, dynamic, under either compiler."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from hypothesis import strategies as st
from programs import no_region, torch_region
from properties import brief_search, budgets
from torch.nn import functional as F

import ac_compile
from ac_compile.testing import measure_peak
from ac_compile.tiling import offers

BATCH, LENGTH, WIDTH = 8, 10, 12
NEAR_EAGER = 1.25


def widened(a, w):
    return a @ torch.cat([w] * 6, 1)


def channels(a, w):
    """Wide too, and only the batch can be tiled."""
    return F.conv1d(a, torch.cat([w[:, :LENGTH, None]] * 8))


def untied(a):
    """Compilers break ties differently, and padding makes ties."""
    return a + torch.arange(WIDTH) / 61


def routed(a, b, w):
    score, pick = untied(a @ w).topk(2)
    return b * score.sigmoid().sum(-1, keepdim=True) + w[pick[..., 0]]


# Each takes two values of BATCH x LENGTH x WIDTH and a square weight, and returns one.
ROW_WISE_AND_MIXING = {
    "linear": lambda a, b, w: F.linear(a, w, w[0]).tanh(),
    "wide": lambda a, b, w: F.glu(widened(a, w)).unflatten(-1, (3, WIDTH)).mean(-2),
    "attend": lambda a, b, w: (a @ b.mT).softmax(-1) @ a,
    "fused": lambda a, b, w: F.scaled_dot_product_attention(a[:, None], b[:, None], a[:, None])[:, 0],
    "gram": lambda a, b, w: a @ (a.flatten(0, 1).t() @ b.flatten(0, 1) / 80).sin(),
    "across": lambda a, b, w: a.softmax(0) + b.log_softmax(1),
    "centre": lambda a, b, w: a - b.mean(0),
    "total": lambda a, b, w: a * (b.sum((0, 2), keepdim=True) / 10).cos(),
    "spread": lambda a, b, w: a * b.var(1, keepdim=True).sin() + untied(b).amax(2, keepdim=True),
    "first": lambda a, b, w: a * b[:, 0, None] + b[1],
    "scramble": lambda a, b, w: a.transpose(0, 2).reshape(a.shape),
    "refold": lambda a, b, w: a.reshape(-1, 5, 4, 3).softmax(2).reshape(a.shape),
    "halves": lambda a, b, w: torch.cat([half.sin() for half in a.chunk(2, -1)][::-1], -1),
    "unbind": lambda a, b, w: torch.stack([row.cos() for row in a.unflatten(1, (2, 5)).unbind(1)], 2).flatten(
        1, 2
    ),
    "running": lambda a, b, w: a.cumsum(1).flip(2) / LENGTH,
    "lookup": lambda a, b, w: a[:, :, torch.arange(WIDTH).flip(0) // 2],
    "norm": lambda a, b, w: F.layer_norm(untied(a), (WIDTH,), w[1], w[2]),
    "rms": lambda a, b, w: a + F.gelu(widened(F.rms_norm(a, (WIDTH,), w[1], 0.1), w))[..., :WIDTH],
    "groups": lambda a, b, w: F.group_norm(untied(a).contiguous(), 2, w[0, :LENGTH], w[1, :LENGTH]),
    "convolve": lambda a, b, w: F.conv1d(a, w[:LENGTH, :LENGTH, None]).sin(),
    "dropout": lambda a, b, w: torch.native_dropout(a.contiguous(), 0.25, True)[0] + b,
    "error": lambda a, b, w: a * F.smooth_l1_loss(a, b.cos()),
}
ALONG_THE_ROWS = {
    "shift": lambda a, b, w: F.pad(a[:, :-1], (0, 0, 0, 1)) + b,
    "delay": lambda a, b, w: torch.cat([b[:, :2], a[:, :-2]], 1),
    "head": lambda a, b, w: F.pad(widened(a, w).sin()[..., :WIDTH][:-5], (0, 0, 0, 0, 0, 5)) + b,
    "tail": lambda a, b, w: F.pad(a[3:].sin(), (0, 0, 0, 0, 3, 0)) + b,
    "few": lambda a, b, w: b * channels(a, w).cos().mean((1, 2))[:3].sum(),
    "crop": lambda a, b, w: F.pad(F.pad(a, (0, 0, 0, -7)).sin(), (0, 0, 0, 7), value=0.5) * b,
    "longer": lambda a, b, w: widened(F.pad(a, (0, 0, 0, 0, 0, 3)), w).tanh()[:-3, :, ::6],
    "stride": lambda a, b, w: a[:, ::2].repeat_interleave(2, 1) + b,
    "roll": lambda a, b, w: a.roll(1, 0) * b.flip(0).cos(),
    "overwrite": lambda a, b, w: a.slice_scatter(b[:, :4].sin(), 1, 0, 4),
}
CHOOSING = {
    "route": routed,
    "best": lambda a, b, w: a + b.gather(-1, untied(a).argmax(-1, keepdim=True)),
    "sorted": lambda a, b, w: b.gather(-1, untied(a).argsort(-1)) * a,
    "code": lambda a, b, w: b * w[(a.mean(-1).sin() * 5 + 5.6).long()],
    "masked": lambda a, b, w: a.masked_fill(b > 0.123, 0.5),
    "none": lambda a, b, w: torch.where(b > 1e9, a.sin(), b) + a,
}
STEPS = ROW_WISE_AND_MIXING | ALONG_THE_ROWS | CHOOSING


def entropy(scores):
    return F.cross_entropy(scores, torch.arange(len(scores)) % WIDTH)


ENDS = {
    "mean": lambda a, w: a.sin().mean(),
    "values": lambda a, w: a.sin(),
    "entropy": lambda a, w: entropy(widened(a, w).flatten(0, 1)),
    "shifted": lambda a, w: entropy(widened(a, w)[:, :-1].flatten(0, 1)),
    "some labels": lambda a, w: entropy(channels(a, w).tanh().mean(2)[:-5]),
    "empty mask": lambda a, w: torch.where(a[..., :1] > 1e9, widened(a, w).square(), 0).sum().sqrt(),
}

_step = st.sampled_from(list(STEPS))
_region = st.lists(_step, min_size=1, max_size=2).map(tuple)
mixed_steps = st.lists(_step | _step | _region, min_size=1, max_size=3).map(tuple)
"""Names of steps. A tuple inside is a checkpointed region."""
_chain = st.builds(lambda region, count: (region,) * count, _region, st.integers(4, 5))
chains = _chain | _chain.map(lambda regions: (regions,))


@dataclass(frozen=True)
class Case:
    steps: tuple
    end: str
    budget: str | None
    dynamic: bool = False


_ends, _sometimes = st.sampled_from(list(ENDS)), st.sampled_from([False] * 4 + [True])
budgeted_cases = st.builds(Case, mixed_steps, _ends, budgets, _sometimes)
lowest_cases = st.builds(Case, mixed_steps, _ends, st.just("min"))
chained_cases = st.builds(Case, chains, _ends, st.none(), _sometimes)
cases = st.integers(0, 3).flatmap(lambda roll: budgeted_cases if roll else chained_cases)


def program_of(steps, end, region=no_region):
    def run(steps, before, latest, w):
        for step in steps:
            if isinstance(step, tuple):
                latest = region(lambda *values, body=step: run(body, *values), before, latest, w)
            else:
                before, latest = latest, STEPS[step](latest, before, w)
        return latest

    def program(x, w):
        first = x.cos()
        return ENDS[end](run(steps, first, (x @ w).sin(), w) + first, w)

    return program


def inputs_of(batch=BATCH):
    torch.manual_seed(batch)
    return torch.randn(batch, LENGTH, WIDTH).requires_grad_(), (
        torch.randn(WIDTH, WIDTH) / 3
    ).requires_grad_()


def step(function, inputs):
    torch.manual_seed(1)
    result = function(*inputs)
    return result.detach(), *torch.autograd.grad(result, inputs, torch.ones_like(result))


@contextmanager
def tiny_tiles():
    with mock.patch.object(offers, "LEAST_BYTES", 2**11):
        yield


def check(case, compiler="aot_eager"):
    """Eager's gradients, within the plan and the budget, and with no budget, near eager's peak."""
    torch.compiler.reset()
    plain, tagged = (program_of(case.steps, case.end, region) for region in (no_region, torch_region))
    backend = ac_compile.backend(case.budget, compiler=compiler, on_miss="warn")
    compiled = torch.compile(tagged, backend=backend, fullgraph=True)
    for batch in [BATCH, BATCH - 1][: 1 + case.dynamic]:
        inputs = inputs_of(batch)
        if case.dynamic:
            torch._dynamo.maybe_mark_dynamic(inputs[0], 0)
        with (
            ac_compile.record_plans() as plans,
            warnings.catch_warnings(record=True) as caught,
            torch._inductor.config.patch(fallback_random=True),
            brief_search(),
            tiny_tiles(),
        ):
            warnings.simplefilter("always")
            found = step(compiled, inputs)
            peak = measure_peak(step, compiled, inputs)
        for name, ours, theirs in zip(
            ("result", "x.grad", "w.grad"), found, step(plain, inputs), strict=True
        ):
            assert (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-5, f"{name} is not eager's"
        (plan,) = plans
        assert peak <= plan.peak, f"a peak of {peak} is above the plan's {plan.peak}"
        if batch == BATCH:  # A miss is reported once, as the graph is compiled.
            missed = any("cannot be met" in str(warning.message) for warning in caught)
            assert missed == (case.budget is not None and plan.peak > plan.budget)
        if case.budget is None:
            # Eager checkpointing makes its choices again, and we save them.
            choices = sum(info.nbytes for info in plan.saved if info.dtype in ("int64", "bool"))
            eager = measure_peak(step, tagged, inputs)
            assert peak <= NEAR_EAGER * eager + choices, f"a peak of {peak} is far above eager's {eager}"
    return plan
