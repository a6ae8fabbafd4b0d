"""An epoch's last and smaller batch leaves the full ones on their plan, and never stops the run."""

import copy

import pytest
import torch
from torch import nn

import ac_compile
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")
FULL, LENGTH, WIDTH = 32, 256, 32


class Mixer(nn.Module):
    """It mixes both tokens and features, so only the batch can be tiled far."""

    def __init__(self):
        super().__init__()
        self.up, self.across = nn.Linear(WIDTH, 8 * WIDTH), nn.Parameter(torch.eye(LENGTH))

    def forward(self, x):
        return (self.across @ self.up(x).softmax(-1)).softmax(-2).square().sum()


def with_backend(step, budget, compiler):
    return torch.compile(step, backend=ac_compile.backend(budget, compiler=compiler))


def run(device, sizes, share, ends_in_a_break=False, entry=ac_compile.compile, **options):
    """Checks each step's peak and gradients, and returns how many graphs had been traced after each."""
    model = Mixer().to(device)
    plain, traced = copy.deepcopy(model), []

    def step(x):
        loss = model(x)
        if ends_in_a_break:
            torch._dynamo.graph_break()
        return loss

    batches = [torch.randn(size, LENGTH, WIDTH, device=device) for size in sizes]
    budget = int(share * measure_peak(lambda: plain(batches[0]).backward()))
    compiled = entry(step, budget, **{"compiler": "aot_eager"} | options)
    for x in batches:
        model.zero_grad(), plain.zero_grad()
        plain(x).backward()
        assert measure_peak(lambda x=x: compiled(x).backward()) <= budget
        torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))
        traced.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    return [count - traced[0] for count in traced]


@pytest.mark.assumption
@pytest.mark.parametrize("ends_in_a_break", [False, True])
def test_a_budget_that_needs_a_loop_over_the_batch_holds_in_the_next_epoch(device, ends_in_a_break):
    assert run(device, [FULL, FULL, 24, FULL, 24], 1 / 16, ends_in_a_break) == [0, 0, 1, 1, 1]


@pytest.mark.assumption
def test_it_holds_under_backend_too(device):
    assert run(device, [FULL, 24, FULL, 24], 1 / 24, entry=with_backend) == [0, 1, 1, 1]


@pytest.mark.slow
def test_it_holds_under_inductor(device):
    run(device, [FULL, FULL, 24, FULL], 1 / 16, compiler="inductor")


def test_it_holds_if_the_batch_size_was_made_a_symbol(device):
    run(device, [FULL, 4, FULL, 24], 1 / 10)


def test_it_holds_if_the_largest_batch_is_named(device):
    run(device, [FULL, FULL, 24, FULL], 1 / 10, largest=(FULL, LENGTH, WIDTH))


def test_batch_sizes_that_keep_changing_share_a_graph(device):
    assert run(device, [FULL, FULL, 30, 28, 26, 24], 1.0) == [0, 0, 1, 2, 2, 2]


@pytest.mark.parametrize("largest", [None, (1024, 32)])
def test_a_smaller_batch_that_has_no_plan_warns_and_the_run_goes_on(device, largest):
    """Its tensors are too small to be worth tiling, so its graph says nothing of the largest batch's."""
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)).to(device)
    full, last = torch.randn(1024, 32, device=device), torch.randn(600, 32, device=device)
    budget = measure_peak(lambda: model(full).square().mean().backward()) // 3
    compiled = ac_compile.compile(
        lambda x: model(x).square().mean(), budget, compiler="aot_eager", largest=largest
    )

    def peak_of(x):
        model.zero_grad()
        return measure_peak(lambda: compiled(x).backward())

    assert max(peak_of(full), peak_of(full)) <= budget
    with pytest.warns(UserWarning, match="drop_last"):
        peak_of(last)
    assert peak_of(full) <= budget
