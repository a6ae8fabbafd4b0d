"""Untraced code runs its Python once, is repeated only for the budget, and computes what it first did."""

import copy
import warnings
from collections import Counter

import pytest
import torch
from helpers import policy
from torch import nn
from torch.nn import functional as F
from torch.utils import checkpoint as torch_checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from training_kit import EXACT, WIDTH, Block, Stack, rows, train

import ac_compile

pytestmark = pytest.mark.usefixtures("briefly")


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


def ops_in_backward(loss):
    with Counting() as counting:
        loss.backward()
    return counting.counts


def assert_trains_as_eager(model, budget, x, reference=None):
    twin = reference or copy.deepcopy(model)
    found = train(ac_compile.compile(model, budget, **EXACT), [(x,)] * 2)[1]
    torch.testing.assert_close(found, train(twin, [(x,)] * 2)[1])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


class Hidden(Block):
    @torch.compiler.disable
    def inner(self, x):
        return super().forward(x)

    def forward(self, x):
        return self.inner(x).sum()


@pytest.mark.parametrize(("budget", "repeats"), [("1GiB", 0), ("min", 1)])
def test_even_the_first_step_repeats_only_what_the_budget_needs(budget, repeats):
    def loss(x):
        return hidden(rnn(x)[0])

    hidden, rnn = Hidden(), nn.RNN(WIDTH, WIDTH, nonlinearity="relu")
    step = ac_compile.compile(loss, budget, **EXACT)
    for _ in range(2):
        counts = ops_in_backward(step(rows(count=3)))
        assert (counts["gelu"], counts["relu"] + counts["relu_"]) == (repeats, 3 * repeats)


def test_what_the_first_step_holds_gives_way_to_one_large_tensor():
    class Wide(Hidden):
        def forward(self, x):
            return widened(self.inner(x))

    widened = torch.compiler.disable(lambda x: x.repeat(1, 256).sum())
    model, x = Wide(), rows()
    with pytest.raises(ac_compile.BudgetError) as refusal:
        ac_compile.compile(model, 1, **EXACT)(x)
    floor = refusal.value.floor
    assert max(train(ac_compile.compile(model, floor, **EXACT), [(x,)] * 2)[0]) <= floor


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_recurrent_layer_is_repeated_with_the_weights_and_the_dropout_that_it_had(kind):
    class Swapping(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = kind(WIDTH, WIDTH, 2)

        def forward(self, x):
            total = 0
            for self.rnn.dropout in (0.5, 0.0):
                weights = {"weight_hh_l0": F.dropout(self.rnn.weight_hh_l0, 0.5)}
                total = total + torch.func.functional_call(self.rnn, weights, x)[0].square().mean()
            return total

    assert_trains_as_eager(Swapping(), "min", rows(count=12).view(4, 3, WIDTH))


@pytest.mark.parametrize("budget", ["1GiB", "min"])
def test_an_input_that_eager_does_not_save_may_be_overwritten_in_the_step(budget):
    class Overwriting(Block):
        @torch.compiler.disable
        def gate(self, x):
            return (x + 1).tanh()

        def forward(self, x):
            by_a_graph, by_eager_code = self.up(x), self.up(x.cos())
            by_a_graph += self.gate(by_a_graph)
            add_in_place(by_eager_code, self.gate(by_eager_code))
            return (by_a_graph * by_eager_code).mean()

    add_in_place = torch.compiler.disable(lambda x, y: x.add_(y))
    assert_trains_as_eager(Overwriting(), budget, rows(count=8))


def test_the_copy_of_such_an_input_is_counted():
    class Overwriting(Block):
        @torch.compiler.disable
        def gate(self, x):
            return (x[:, :1] + x[:, -1:]).tanh()

        def forward(self, x):
            return add_in_place(wide := self.up(x), self.gate(wide))

    add_in_place = torch.compiler.disable(lambda x, y: x.add_(y).sum())
    model, x = Overwriting(), rows()
    with pytest.raises(ac_compile.BudgetError, match="a copy for a repeat") as refusal:
        ac_compile.compile(model, 1, **EXACT)(x)
    floor = refusal.value.floor
    assert max(train(ac_compile.compile(model, floor, **EXACT), [(x,)] * 2)[0]) <= floor


@pytest.mark.assumption
def test_a_function_transform_does_not_make_the_code_before_it_run_twice():
    class Scoring(Block):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(WIDTH)

        @torch.compiler.disable
        def forward(self, x):
            x = self.norm(x)
            return super().forward(x + torch.func.grad(lambda y: y.sin().sum())(x)).square().mean()

    forbid = torch.autograd.graph.disable_saved_tensors_hooks
    assert_trains_as_eager(Scoring(), "min", rows(count=8))
    assert torch.autograd.graph.disable_saved_tensors_hooks is forbid


class Noisy(Stack):
    """Dynamo cannot trace its regions, and torch's checkpoint would draw other noise in the backward."""

    def __init__(self, depth, **settings):
        super().__init__(depth)
        self.settings = settings

    def noisy(self, block, x, noise):
        torch._dynamo.graph_break()
        return block(x * torch.rand(x.shape, generator=noise))

    def forward(self, x):
        noise = torch.Generator().manual_seed(1)
        for block in self.blocks:
            if self.settings:
                x = torch_checkpoint.checkpoint(self.noisy, block, x, noise, **self.settings)
            else:
                x = self.noisy(block, x, noise)
        return x.square().mean()


@pytest.mark.assumption
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("has_budget", [False, True])
def test_a_region_that_dynamo_cannot_trace_is_right_and_saves_its_memory(use_reentrant, has_budget):
    model, batches = Noisy(4, use_reentrant=use_reentrant), [(rows().requires_grad_(),)] * 2
    torchs_peak = train(copy.deepcopy(model), batches)[0][0]
    plain, before = copy.deepcopy(model), dict(vars(torch_checkpoint))
    plain.settings = {}
    budget = int(1.1 * torchs_peak)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(checkpoint|budget)")
        peaks, found = train(ac_compile.compile(model, budget if has_budget else None, **EXACT), batches)
    assert max(peaks) <= budget
    torch.testing.assert_close(found, train(plain, batches)[1])
    assert vars(torch_checkpoint) == before


@pytest.mark.assumption
def test_such_a_region_keeps_its_policy():
    model = Noisy(1, use_reentrant=False, context_fn=policy(addmm="MUST_SAVE"))
    counts = ops_in_backward(ac_compile.compile(model, **EXACT)(rows(count=8)))
    assert (counts["addmm"], counts["gelu"]) == (0, 1)


def test_such_regions_inside_a_disabled_method_are_counted_one_at_a_time():
    class Functional(Block):
        @torch.compiler.disable
        def forward(self, x):
            for _ in range(6):
                x = torch_checkpoint.checkpoint(super().forward, x, use_reentrant=False)
            return x.square().mean()

    model, batches = Functional(), [(rows(),)] * 2
    usual, expected = train(copy.deepcopy(model), batches)
    budget = int(1.5 * usual[0])
    peaks, found = train(ac_compile.compile(model, budget, **EXACT), batches)
    assert max(peaks) <= budget
    torch.testing.assert_close(found, expected)
