"""Inductor holds no more than the planner expected, where on its own it would."""

import pytest
import torch
from helpers import checkpoint, leaf
from torch.nn import functional as F

import ac_compile
from ac_compile.graph.frontiers import Frontiers
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.slow


def a_part_made_long_before_its_concatenation(finish=lambda part: part):
    def step(x, wide, weight):
        skip = finish(x @ wide[:, :4])
        late = (x @ wide) @ wide.t()
        return (torch.cat([skip, late.repeat(1, 31)], 1) @ weight).sum()

    return step, (torch.randn(2048, 4), torch.randn(4, 256), leaf(128, 2))


def a_part_that_a_loop_makes_long_before():
    return a_part_made_long_before_its_concatenation(torch.sin)


def a_concatenation_that_dies_in_an_elementwise_op():
    def step(x, weight):
        return ((torch.cat([x.sin(), x.cos()], 1) * 2) @ weight).sum()

    return step, (torch.randn(2048, 64), leaf(128, 2))


def an_input_of_both_a_convolution_and_its_backward():
    def step(x, first, second):
        return checkpoint(lambda: F.conv2d(x.repeat(1, 16, 1, 1) * first, second).sin()).sum()

    return step, (torch.randn(4, 4, 32, 32), torch.randn(64, 1, 1), leaf(4, 64, 3, 3))


def a_mask_that_is_read_in_slices():
    def step(x, weight):
        product, keep = x @ weight, torch.rand(4096, 64) > 0.5
        return product.sum() * (keep[:64].sum() + keep[-8:].sum())

    return step, (leaf(8, 8), leaf(8, 8))


@pytest.mark.parametrize(
    "case",
    [
        a_part_made_long_before_its_concatenation,
        a_part_that_a_loop_makes_long_before,
        a_concatenation_that_dies_in_an_elementwise_op,
        an_input_of_both_a_convolution_and_its_backward,
        a_mask_that_is_read_in_slices,
    ],
)
def test_the_compiled_peak_is_the_planned_one(case):
    step, args = case()
    compiled, trained = torch.compile(step, backend=ac_compile.backend()), args[-1]
    found = torch.autograd.grad(compiled(*args), trained)
    if case is not a_mask_that_is_read_in_slices:  # Inductor has random numbers of its own.
        torch.testing.assert_close(found, torch.autograd.grad(step(*args), trained), rtol=1e-3, atol=1e-2)
    measured = measure_peak(lambda: torch.autograd.grad(compiled(*args), trained))
    assert measured <= 1.08 * ac_compile.explain(step, args).peak


def test_no_fused_kernel_lifts_an_mlp_with_adapters_over_its_plan(monkeypatch):
    """One kernel would hold both shares of the product's gradient while it wrote three results."""

    def adapted(x, weight, down, up):
        return x @ weight + 2 * (x @ down @ up)

    def step(x, gate, up, down):
        return adapted(F.silu(adapted(x, *gate)) * adapted(x, *up), *down).square().sum()

    layers = [(torch.randn(a, b) / 8, leaf(a, 2), leaf(2, b)) for a, b in ((8, 128), (8, 128), (128, 8))]
    x, trained = leaf(1024, 8), [weight for layer in layers for weight in layer[1:]]
    plans, plan = [], Frontiers.plan
    monkeypatch.setattr(Frontiers, "plan", lambda *args: (plans.append(plan(*args)), plans[-1])[1])
    budget = int(4.53 * 1024 * 128 * 4)
    compiled = torch.compile(step, backend=ac_compile.backend(budget, tiling=False))
    with torch._functorch.config.patch(enable_autograd_cache=False):
        found = torch.autograd.grad(compiled(x, *layers), trained)
    torch.testing.assert_close(found, torch.autograd.grad(step(x, *layers), trained), rtol=1e-2, atol=0)
    measured = measure_peak(lambda: torch.autograd.grad(compiled(x, *layers), trained))
    assert measured <= budget and len(plans) == 1


def test_the_halves_of_a_fused_projection_get_their_gradients_in_one_loop():
    def step(x, both, down):
        gate, up = (x @ both).chunk(2, -1)
        return ((F.silu(gate) * up) @ down).sum()

    x, trained = torch.randn(2048, 4), (leaf(4, 256), leaf(128, 4))
    compiled = torch.compile(step, backend=ac_compile.backend("min", tiling=False))
    found, expected = (torch.autograd.grad(run(x, *trained), trained) for run in (compiled, step))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-1)
    half = 2048 * 128 * 4
    # The projection, the product's gradient, and the projection's.
    assert measure_peak(lambda: torch.autograd.grad(compiled(x, *trained), trained)) < 5.1 * half


def test_a_result_that_stays_in_registers_beside_its_input_is_planned_without_memory():
    def step(x, wide, weight):
        gate = (product := x @ wide).sigmoid()
        return ((gate * (1 + product * (1 - gate))).double() @ weight).sum()

    args = torch.randn(2048, 4), torch.randn(4, 256), torch.randn(256, 2).double().requires_grad_()
    compiled = torch.compile(step, backend=ac_compile.backend())
    compiled(*args).backward()
    assert ac_compile.explain(step, args).peak <= 1.02 * measure_peak(lambda: compiled(*args).backward())


def with_our_backend(step):
    return torch.compile(step, backend=ac_compile.backend())


def with_a_bare_partitioner(step):
    return torch.compile(step, options={"custom_partitioner_fn": ac_compile.Partitioner()})


PARTS = {
    "a product": lambda y, weight: (part := y @ weight, part),
    "a pointwise result": lambda y, weight: (part := (y @ weight).tanh(), part),
    "a view of the same shape": lambda y, weight: ((part := y @ weight).view(-1).view(part.shape), part),
}


@pytest.mark.parametrize(
    ("compiled", "part"),
    [(with_our_backend, "a product"), *((with_a_bare_partitioner, part) for part in PARTS)],
)
def test_nothing_is_written_over_a_part_of_a_concatenation(compiled, part):
    """Inductor would hand the whole's memory out again while that result still lives there."""

    def step(x, y, weight, scale):
        joined, second = PARTS[part](y, weight)
        mixed = torch.cat([x @ weight, joined]) @ weight
        kept = second + mixed[:64]
        later = (mixed @ weight) @ weight
        return ((kept @ later[:32]).square() * scale).sum()

    args = *torch.randn(2, 64, 32), torch.randn(32, 32) / 6, leaf(32)
    results = step(*args), compiled(step)(*args)
    torch.testing.assert_close(*(torch.autograd.grad(each, args[-1]) for each in results), rtol=1e-4, atol=0)
