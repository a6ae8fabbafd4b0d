"""Random programs: every candidate computes what the original does, whichever rows it follows."""

import os
import warnings

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from joints import KINDS, capture, check_candidates
from programs import build, programs
from torch.nn import functional as F

import ac_compile
from ac_compile.rewrite import offers

EXAMPLES = int(os.environ.get("TILED_PROGRAMS", "4"))
SHAPE = BATCH, LENGTH, WIDTH = 3, 10, 12
seeded = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

# Each takes two values of SHAPE and a square weight, and returns one. Between them they use most rules.
STEPS = {
    "linear": lambda a, b, w: F.linear(a, w, w[0]).tanh(),
    "wide": lambda a, b, w: F.glu(a @ torch.cat([w] * 6, 1)).unflatten(-1, (3, WIDTH)).mean(-2),
    "attend": lambda a, b, w: (a @ b.mT).softmax(-1) @ a,
    "fused": lambda a, b, w: F.scaled_dot_product_attention(a[:, None], b[:, None], a[:, None])[:, 0],
    "gram": lambda a, b, w: a @ (a.flatten(0, 1).t() @ b.flatten(0, 1)).sin(),
    "across": lambda a, b, w: a.softmax(0) + b.log_softmax(1),
    "centre": lambda a, b, w: a - b.mean(0),
    "total": lambda a, b, w: a * b.sum((0, 2), keepdim=True).cos(),
    "spread": lambda a, b, w: a * b.var(1, keepdim=True).sin() + b.amax(2, keepdim=True),
    "shift": lambda a, b, w: F.pad(a[:, :-1], (0, 0, 0, 1)) + b,
    "delay": lambda a, b, w: torch.cat([b[:, :2], a[:, :-2]], 1),
    "first": lambda a, b, w: a * b[:, 0, None] + b[1],
    "scramble": lambda a, b, w: a.transpose(0, 2).reshape(SHAPE),
    "refold": lambda a, b, w: a.reshape(5, 6, 4, 3).softmax(2).reshape(SHAPE),
    "halves": lambda a, b, w: torch.cat([half.sin() for half in a.chunk(2, -1)][::-1], -1),
    "unbind": lambda a, b, w: torch.stack([row.cos() for row in a.unbind(0)][::-1]),
    "running": lambda a, b, w: a.cumsum(1).flip(2) / LENGTH,
    "lookup": lambda a, b, w: a[:, :, torch.arange(WIDTH).flip(0) // 2],
    "norm": lambda a, b, w: F.layer_norm(a, (WIDTH,), w[1], w[2]),
    "groups": lambda a, b, w: F.group_norm(a.contiguous(), 2, w[0, :LENGTH], w[1, :LENGTH]),
    "convolve": lambda a, b, w: F.conv1d(a, w[:LENGTH, :LENGTH, None]).sin(),
    "dropout": lambda a, b, w: torch.native_dropout(a, 0.25, True)[0] + b,
    "masked": lambda a, b, w: a.masked_fill(b > 0, 0.5),
    "error": lambda a, b, w: a * F.smooth_l1_loss(a, b.cos()),
}
ENDS = {
    "mean": lambda a: a.sin().mean(),
    "entropy": lambda a: F.cross_entropy(a.flatten(0, 1), torch.arange(BATCH * LENGTH) % WIDTH),
    "values": lambda a: a.sin(),
}


@pytest.fixture(autouse=True)
def tiny_tiles(monkeypatch):
    monkeypatch.setattr(offers, "LEAST_BYTES", 2**10)


steps_and_end = st.lists(st.sampled_from(list(STEPS)), min_size=3, max_size=5), st.sampled_from(list(ENDS))


def program_of(steps, end):
    def program(x, w):
        before, latest = x.cos(), (x @ w).sin()
        for step in steps:
            before, latest = latest, STEPS[step](latest, before, w)
        return ENDS[end](latest + before)

    torch.manual_seed(0)
    return program, torch.randn(SHAPE, requires_grad=True), (torch.randn(WIDTH, WIDTH) / 3).requires_grad_()


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(*steps_and_end)
def test_programs_of_row_wise_and_mixing_ops(kind, steps, end):
    check_candidates(capture(*program_of(steps, end), kind=kind))


def test_tiled_programs_keep_to_their_plans_and_to_eagers_gradients():
    tiled = []

    @seeded
    @given(*steps_and_end, st.sampled_from(["min", "40%", "60%"]))
    def holds(steps, end, budget):
        torch.compiler.reset()
        program, *inputs = program_of(["wide", *steps], end)
        backend = ac_compile.backend(budget, compiler="aot_eager", on_miss="warn")
        compiled = torch.compile(program, backend=backend, fullgraph=True)

        def step(function):
            torch.manual_seed(1)
            result = function(*inputs)
            return result, *torch.autograd.grad(result, inputs, torch.ones_like(result))

        with ac_compile.record_plans() as plans, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*cannot be met")
            found = step(compiled)
        for ours, theirs in zip(found, step(program), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * theirs.abs().max().item())
        assert ac_compile.testing.measure_peak(step, compiled) <= plans[0].peak
        tiled.append(bool(plans[0].tiled))

    holds()
    assert any(tiled)


@seeded
@given(programs)
def test_programs_with_mutation_and_draws(statements):
    module, leaf, extra = build(statements)
    check_candidates(capture(module, leaf.clone(), extra))
