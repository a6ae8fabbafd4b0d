"""Sizes that depend on data are counted by what the graph knows of them."""

import pytest
import sympy
import torch
from helpers import COMPILERS, leaf
from torch.nn import functional as F

import ac_compile
from ac_compile.joint import Sizes
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")
ROWS, WIDTH, EXPERTS = 512, 32, 6


@pytest.fixture(autouse=True)
def capture_sizes():
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield


def mixture(x, counts, up, down):
    for layer in range(len(counts)):
        parts = x.split(counts[layer].tolist())
        x = x + torch.cat([F.gelu(part @ up[e]) @ down[e] for e, part in enumerate(parts)])
    return x.square().mean()


def routings(layers, rows=ROWS):
    """An even one, then all the rows to one expert, a different one in each layer."""
    even = torch.full((layers, EXPERTS), rows // EXPERTS)
    even[:, 0] += rows % EXPERTS
    lopsided = (F.one_hot((torch.arange(layers) * 2 + e) % EXPERTS, EXPERTS) * rows for e in range(EXPERTS))
    return [even, *lopsided]


def peaks_of(run, x, weights, layers):
    def step(counts):
        return torch.autograd.grad(run(x, counts, *weights), weights)

    for counts in routings(layers, len(x))[:2]:
        expected = torch.autograd.grad(mixture(x, counts, *weights), weights)
        torch.testing.assert_close(step(counts), expected, rtol=1e-3, atol=1e-3)
    return [measure_peak(step, counts) for counts in routings(layers, len(x))]


def experts():
    return [(torch.randn(EXPERTS, *shape) / 8).requires_grad_() for shape in [(WIDTH, 64), (64, WIDTH)]]


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_parts_of_a_split_add_up_to_the_whole(compiler):
    x, weights = torch.randn(ROWS, WIDTH), experts()
    budget = int(1.1 * max(peaks_of(mixture, x, weights, layers=2)))
    run = torch.compile(mixture, backend=ac_compile.backend(budget, compiler=compiler), fullgraph=True)
    with ac_compile.record_plans() as plans:
        peak = max(peaks_of(run, x, weights, layers=2))
    assert peak <= plans[0].peak <= min(budget, 1.15 * peak)
    assert "the peak holds however they share it" in str(plans[0])
    assert not any("mm" in info.op for info in plans[0].recomputed)


def test_a_tight_budget_holds_for_every_routing():
    x, weights = torch.randn(ROWS, WIDTH), experts()
    budget = int(0.7 * max(peaks_of(mixture, x, weights, layers=4)))
    run = torch.compile(mixture, backend=ac_compile.backend(budget, compiler="aot_eager"), fullgraph=True)
    assert max(peaks_of(run, x, weights, layers=4)) <= budget


def selected_twice(x):
    x = x[x[:, 0] > 0]
    return x[x[:, 1] > 0]


SELECTIONS = {
    "mask": lambda x: x[x[:, 0] > 0],
    "nonzero": lambda x: x[(x[:, 0] > 0).nonzero()[:, 0]],
    "masked_select": lambda x: x[:, 0].masked_select(x[:, 1] > 0)[:, None],
    "of a selection": selected_twice,
}


@pytest.mark.assumption
@pytest.mark.parametrize("rows", [40, 6000], ids=["below 4096", "above"])
@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_is_no_longer_than_its_dynamic_source(name, rows):
    def function(x, w):
        return (SELECTIONS[name](x) * w).sin().sum()

    x, w = torch.ones(rows, 4), leaf(4)
    torch._dynamo.mark_dynamic(x, 0)
    run = torch.compile(function, backend=ac_compile.backend(compiler="aot_eager"), fullgraph=True)
    with ac_compile.record_plans() as plans:
        run(x, w)
    peak = measure_peak(lambda: torch.autograd.grad(run(x, w), w))
    assert peak <= plans[0].peak <= 1.3 * peak
    assert f"counted as {rows}, its known bound" in str(plans[0])


def test_a_selection_inside_a_subgraph_counts():
    def function(x, w):
        with torch.no_grad():
            scale = torch.cond(x.sum() > 0, lambda x: x[x > 0].repeat(8).sin().sum(), torch.sum, (x,))
        return (w * scale).sum()

    x, w = torch.ones(5000), leaf(4)
    run = torch.compile(function, backend=ac_compile.backend(compiler="aot_eager"), fullgraph=True)
    with ac_compile.record_plans() as plans:
        run(x, w)
    assert measure_peak(lambda: torch.autograd.grad(run(x, w), w)) <= plans[0].peak


def test_memory_of_an_unknown_size_is_refused():
    with pytest.raises(NotImplementedError, match=r"depends on u7.*cannot be counted"):
        Sizes({}).most(64 * sympy.Symbol("u7", integer=True))
