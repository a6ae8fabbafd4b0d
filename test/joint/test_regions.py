"""With no budget, checkpoint regions take about the memory that they take in eager."""

import contextlib

import pytest
import torch
from helpers import COMPILERS, assert_peak_near_eagers, checkpoint, plan_and_peak
from torch import nn
from torch.nn import functional as F

import ac_compile
from ac_compile.testing import assert_matches_eager

pytestmark = pytest.mark.usefixtures("briefly")
WIDTH, ROWS, DEPTH = 16, 512, 6


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


class Regions(nn.Module):
    def __init__(self, arrange, body=lambda block, h: h + block(F.rms_norm(h, (WIDTH,)))):
        super().__init__()
        self.blocks, self.arrange, self.body = nn.ModuleList(mlp() for _ in range(DEPTH)), arrange, body

    def forward(self, x):
        regions = [lambda h, block=block: checkpoint(self.body, block, h) for block in self.blocks]
        return self.arrange(regions, x).square().mean()


def in_a_row(regions, h):
    for region in regions:
        h = region(h)
    return h


def nested(regions, h):
    return checkpoint(lambda h: in_a_row(regions, h), h)


def with_skips(regions, h):
    """Code that comes after all the regions multiplies by what each one returned."""
    skips = []
    for region in regions:
        skips.append(region(h))
        h = h + 1
    for skip in skips:
        h = h.cos() * skip
    return h


def with_gates(regions, h):
    gates = [region(h + number).sigmoid() for number, region in enumerate(regions)]
    for gate in gates:
        h = h.cos() * (gate * 2)
    return h


BODIES = {
    "norm first": lambda block, h: h + block(F.rms_norm(h, (WIDTH,))),
    "activation first": lambda block, h: block(h.sin()) + h,
    "norm last": lambda block, h: F.layer_norm(h.sin() + block(h.cos()), (WIDTH,)),
    "view last": lambda block, h: block(h.tanh()).tanh().view(-1, 2, WIDTH // 2).flatten(1),
    "draw first": lambda block, h: block(F.dropout(h, 0.1)),
}


@pytest.mark.parametrize("body", BODIES)
def test_regions_in_a_row_whatever_they_begin_and_end_with(body, device):
    assert_peak_near_eagers(
        Regions(in_a_row, BODIES[body]).to(device), torch.randn(ROWS, WIDTH, device=device)
    )


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("arrange", [in_a_row, nested, with_skips, with_gates])
def test_regions_are_repeated_one_at_a_time(arrange, compiler):
    model, x = Regions(arrange), torch.randn(ROWS, WIDTH)
    assert_peak_near_eagers(model, x, compiler=compiler)


def test_a_budget_that_eager_checkpointing_meets_is_met():
    model, x = Regions(in_a_row), torch.randn(ROWS, WIDTH)
    budget = ac_compile.testing.measure_peak(lambda: torch.autograd.grad(model(x), [*model.parameters()]))
    assert plan_and_peak(model, ac_compile.backend(budget, compiler="aot_eager"), x)[1] <= budget


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="not in this torch"
)
class TestPyTorchsRegionBudget:
    class Annotated(nn.Module):
        def __init__(self, *shares):
            super().__init__()
            self.shares, self.parts = (
                shares,
                nn.ModuleList(nn.Sequential(mlp(), mlp(), mlp()) for _ in shares),
            )

        def forward(self, x):
            for share, part in zip(self.shares, self.parts, strict=True):
                with self.annotation(share):
                    x = part(x)
            with self.annotation(self.shares[-1]):
                return x.square().mean()

        def annotation(self, share):
            is_on = share is not None and torch.compiler.is_compiling()
            return (
                torch.autograd.graph.region_activation_memory_budget(share)
                if is_on
                else contextlib.nullcontext()
            )

    def peak(self, backend, *shares):
        torch.compiler.reset()
        model, x = self.Annotated(*shares), torch.randn(ROWS, WIDTH)
        run = torch.compile(model, backend=backend, fullgraph=True)
        run(x).backward()
        return ac_compile.testing.measure_peak(lambda: torch.autograd.grad(run(x), [*model.parameters()]))

    @pytest.mark.parametrize(("share", "budget"), [(0.0, None), (0.2, None), (0.6, None), (0.2, "1GiB")])
    def test_it_saves_what_it_does_with_pytorchs_partitioner(self, share, budget):
        ours = ac_compile.backend(budget, compiler="aot_eager")
        assert self.peak(ours, share, share) <= 1.1 * self.peak("aot_eager", share, share)
        assert_matches_eager(self.Annotated(share, share), torch.randn(ROWS, WIDTH), backend=ours)

    def test_a_part_of_a_graph_saves_its_own_share(self):
        ours = ac_compile.backend(compiler="aot_eager")
        none, half, whole = (self.peak(ours, *shares) for shares in [(None, None), (0.2, None), (0.2, 0.2)])
        assert whole < 0.75 * half < 0.75**2 * none

    @pytest.mark.assumption
    def test_under_compile(self):
        model, x = self.Annotated(0.2, 0.2), torch.randn(ROWS, WIDTH)
        stock = self.peak("aot_eager", 0.2, 0.2)
        ac_compile.compile(model, compiler="aot_eager")(x)
        assert ac_compile.testing.measure_peak(lambda: model(x).backward()) <= 1.1 * stock


@pytest.mark.assumption
def test_pytorchs_global_budget_is_honoured_too():
    model, x = nn.Sequential(*(mlp() for _ in range(DEPTH))), torch.randn(ROWS, WIDTH)
    model.register_forward_hook(lambda module, args, out: out.square().mean())
    usual, _ = plan_and_peak(model, ac_compile.backend(compiler="aot_eager"), x)
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=0.4):
        plan, peak = plan_and_peak(model, ac_compile.backend(compiler="aot_eager"), x)
    assert sum(t.nbytes for t in plan.saved) <= 0.4 * sum(t.nbytes for t in usual.saved)
    assert peak <= 0.55 * usual.peak
