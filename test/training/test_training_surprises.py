"""Steps that are not like the last: never over the budget in silence, and planned for afterwards."""

import copy
import dataclasses
import threading
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from training_kit import EXACT, WIDTH, Block, Stack, rows, train

import ac_compile
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")


@contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*(budget|keeps compiling)")
        yield


def peak_of(model, *args):
    return train(model, [args])[0][0]


class Routed(Stack):
    """The share of the rows that data sends through a wide eager layer."""

    def forward(self, x, chosen):
        x = self.blocks[1](self.blocks[0](x))
        x = self.blocks[3](self.blocks[2](x))
        return widened(x, chosen)


@torch.compiler.disable
def widened(x, chosen):
    return x[chosen].repeat(1, 4).sin().sin().sum()


def test_eager_memory_that_grows_with_data_is_told_once_and_then_fits():
    x, few, many = rows(), torch.arange(1024) < 16, torch.arange(1024) < 1000
    model, budget = Routed(depth=4), 3_000_000
    with quietly():
        train(ac_compile.compile(model, budget, **EXACT), [(x, few)] * 2)
    with pytest.warns(
        UserWarning, match=r"MiB, over the budget of 2.9 MiB: its eager code took more"
    ) as told:
        assert peak_of(model, x, many) > budget
    with quietly():
        assert max(train(model, [(x, many), (x, few), (x, many)])[0]) <= budget
    assert len(told) == 1


def test_a_batch_that_hides_its_size_is_told_of_and_never_refused():
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

    class Unpacking(Stack):
        def forward(self, batch):
            return super().forward(batch.x)

    model, budget = ac_compile.compile(Unpacking(depth=2), 1_500_000, **EXACT), 1_500_000
    with quietly():
        peaks, _ = train(model, [(Batch(rows(count=count)),) for count in (100, 100, 800, 800)])
    assert 0.8 * budget < peaks[3] and max(peaks) <= budget
    with pytest.warns(UserWarning, match="over the budget.*larger tensors"):
        train(model, [(Batch(rows(count=4000)),)] * 2)


class Sometimes(Stack):
    extra = 0

    def forward(self, x):
        for block in self.blocks[: 3 + self.extra]:
            x = block(x)
        return x.sum()


def test_a_rare_branch_is_planned_for_and_does_not_slow_the_other_steps_for_long():
    model, x, budget = Sometimes(), rows().requires_grad_(), 2_800_000
    ac_compile.compile(model, budget, blocks=Block, **EXACT)
    lowest, usual = (peak_of(model, x) for _ in range(2))
    model.extra = 3
    with pytest.warns(UserWarning, match="other graphs"):
        assert peak_of(model, x) > budget
    with quietly():
        for model.extra in (0, 0, 3, 0, 0, 3, 0):
            assert 1.3 * lowest < peak_of(model, x) <= budget
    assert usual <= budget


def test_forwards_that_overlap_share_the_budget_from_the_second_step():
    def step(model):
        model.zero_grad()
        return measure_peak(lambda: F.triplet_margin_loss(*map(model, triple)).backward())

    model, triple = nn.Sequential(Block(), Block(), Block()), [rows() for _ in range(3)]
    twin = copy.deepcopy(model)
    budget = step(twin) // 2
    step(ac_compile.compile(model, budget, **EXACT))
    with quietly():
        assert 0.7 * budget < max(step(model) for _ in range(3)) <= budget
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))


def test_a_forward_more_than_usual_is_told_of():
    model, x = ac_compile.compile(Stack(depth=3), 2_800_000, **EXACT), rows()
    with quietly():
        train(model, [(x,)] * 2)
        for _ in range(5):
            last = model(x)
            del last
    with pytest.warns(UserWarning, match="an earlier one awaited its backward"):
        (model(x) + model(x)).backward()


def test_a_model_that_is_never_called_says_so():
    model, x = ac_compile.compile(nn.ModuleDict({"net": Block()}), "1GiB", **EXACT), rows(count=8)
    with quietly():
        model.net(x)
    with pytest.warns(UserWarning, match=r"ModuleDict.net is being called.*no budget applies"):
        model.net(x)

    model = ac_compile.compile(Block(), "1GiB", **EXACT)
    with quietly():
        for part in (model.up, model, model.up, model.up):
            part(x)


def test_a_counter_among_the_arguments_gets_fast_plans_and_few_graphs():
    class Scheduled(Stack):
        def forward(self, x, step):
            return super().forward(x) * (1 + step)

    model, x = ac_compile.compile(Scheduled(depth=2), "1GiB", **EXACT), rows()
    with quietly(), torch._dynamo.config.patch(recompile_limit=2):
        peaks, _ = train(model, [(x, step) for step in range(14)])
    (lowest,), _ = train(ac_compile.compile(Scheduled(depth=2), "min", **EXACT), [(x, 0)])
    assert min(peaks[-3:]) > 1.2 * lowest


def test_two_threads_share_a_model_and_its_graphs():
    model, x = (
        ac_compile.compile(Stack(depth=2), "1GiB", blocks=Block, **EXACT),
        rows(count=8).requires_grad_(),
    )
    results = []

    def work(steps=40):
        results.extend(torch.autograd.grad(model(x), x)[0] for _ in range(steps))

    work(2)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    threads = [threading.Thread(target=work) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        [*map(action, threads)]
    assert len(results) == 82 and not any("forward" in vars(block) for block in model.blocks)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
    torch.testing.assert_close(results, [torch.autograd.grad(copy.deepcopy(model)(x), x)[0]] * 82)


class Greedy(torch.autograd.Function):
    """Its backward takes far more than its forward."""

    @staticmethod
    def forward(ctx, x):
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(1024, 24 * WIDTH).contiguous()[:, :WIDTH].clone()


@pytest.mark.assumption
def test_a_custom_functions_backward_is_measured_and_then_planned_for():
    class Custom(Stack):
        def forward(self, x):
            return torch.compiler.disable(Greedy.apply)(self.blocks[2](self.blocks[1](self.blocks[0](x))))

    model, x, budget = Custom(depth=3), rows(), 3_000_000
    with quietly():
        peaks, _ = train(ac_compile.compile(model, budget, **EXACT), [(x,)] * 3)
    assert 0.7 * budget < max(peaks) <= budget
    ac_compile.compile(model, 1_500_000, **EXACT)
    with pytest.warns(UserWarning, match="over the budget.*custom autograd Function"):
        assert peak_of(model, x) > 1_500_000
    with pytest.raises(ac_compile.BudgetError, match="the backward of Greedy"):
        model(x)


def test_measuring_a_backward_for_a_floor_changes_nothing_outside_the_step():
    class Accumulating(Greedy):
        @staticmethod
        def backward(ctx, grad):
            gradient = Greedy.backward(ctx, grad + torch.rand(()))
            total.add_(1)
            return gradient

    total, model = torch.zeros(()), Block()
    step = ac_compile.compile(lambda x: torch.compiler.disable(Accumulating.apply)(model(x)), 1000, **EXACT)
    x, state = rows(), torch.get_rng_state()
    with pytest.raises(ac_compile.BudgetError, match=r"1\.\d MiB +1 x the backward of Accumulating"):
        step(x)
    assert total == 0 and model.up.weight.grad is None and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("is_module", [True, False])
def test_a_cell_that_is_called_many_times_keeps_the_budget_from_the_second_step(is_module):
    def step():
        hidden = x
        for _ in range(100):
            hidden = cell(hidden)
        hidden.sum().backward()

    cell, x = Block(), rows(count=64).requires_grad_()
    budget = measure_peak(step) // 2
    cell = ac_compile.compile(cell if is_module else cell.forward, budget, **EXACT)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        assert measure_peak(step) <= budget or heard
    with quietly():
        assert max(measure_peak(step) for _ in range(2)) <= budget


def test_every_step_that_passes_the_budget_is_told_of():
    def step():
        hidden = x
        for _ in range(40):
            hidden = cell(hidden)
        hidden.sum().backward()

    cell, x = ac_compile.compile(Block(), 200_000, **EXACT), rows(count=64).requires_grad_()
    for _ in range(3):
        with pytest.warns(UserWarning, match="over the budget"):
            assert measure_peak(step) > 200_000
