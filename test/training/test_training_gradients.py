"""Where weights outweigh activations, gradients are freed as eager frees them."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from training_kit import EXACT, Stack, train

import ac_compile
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")
WIDTH = 128


class Heavy(nn.Module):
    def __init__(self, depth=3, breaks=False):
        super().__init__()
        layers = (nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.blocks, self.breaks = (
            nn.ModuleList(copy.deepcopy(nn.Sequential(*layers)) for _ in range(depth)),
            breaks,
        )

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


def checkpointed(model):
    theirs = copy.deepcopy(model)
    for block in theirs.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return theirs


def accumulating(model):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return model


def stepping_in_the_backward(model):
    def step(parameter):
        parameter.data.add_(parameter.grad, alpha=-0.01)
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    return model


def peaks_of(model, *batch, steps=3):
    return [measure_peak(lambda: model(*batch).backward()) for _ in range(steps)]


@pytest.mark.assumption
@pytest.mark.parametrize("prepare", [accumulating, stepping_in_the_backward])
@pytest.mark.parametrize(
    ("rows", "breaks", "compiler"),
    [(128, False, "aot_eager"), (128, True, "aot_eager"), (4, False, "aot_eager"), (128, False, "eager")],
    ids=["sections", "after a break", "one gradient at a time", "no compiler"],
)
def test_checkpointings_peak_is_enough(prepare, rows, breaks, compiler):
    model, x = Heavy(breaks=breaks), torch.randn(rows, WIDTH)
    theirs = prepare(checkpointed(model))
    budget = max(peaks_of(theirs, x))
    assert budget < sum(parameter.nbytes for parameter in model.parameters())
    assert (
        max(peaks_of(ac_compile.compile(prepare(model), budget, **EXACT | {"compiler": compiler}), x))
        <= budget
    )
    for ours, expected in zip(model.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close((ours, ours.grad), (expected, expected.grad))


def test_the_first_micro_batch_makes_the_gradients_and_the_others_do_not():
    model, x = Heavy(), torch.randn(128, WIDTH)
    first, later = peaks_of(checkpointed(model), x, steps=2)
    ac_compile.compile(model, first, **EXACT)
    for _ in range(2):
        model.zero_grad()
        peaks = peaks_of(model, x)
        assert peaks[0] <= first and max(peaks[1:]) <= first
    assert later < first


@pytest.mark.parametrize("surprise", ["a hook that only looks", "autograd.grad"])
def test_gradients_that_stay_after_all_are_told_of_and_then_refused(surprise):
    model, x = Heavy(), torch.randn(128, WIDTH)
    budget = max(peaks_of(accumulating(checkpointed(model)), x))
    if surprise == "autograd.grad":
        backward = functools.partial(torch.autograd.grad, inputs=list(accumulating(model).parameters()))
    else:
        backward = torch.Tensor.backward
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda _: None)
    ac_compile.compile(model, budget, **EXACT)
    with pytest.warns(UserWarning, match="gradients stayed"):
        assert measure_peak(lambda: backward(model(x))) > budget
    if surprise != "autograd.grad":
        model.zero_grad()
    with pytest.raises(ac_compile.BudgetError):
        model(x)


class Tied(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.table, self.blocks = nn.Embedding(4096, WIDTH), Heavy(depth=2).blocks
        self.to(dtype)

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = x + block(x)
        return F.cross_entropy(F.linear(x, self.table.weight).float(), ids)


@pytest.mark.assumption
@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(
    ("compiler", "share"), [("aot_eager", 1), pytest.param("inductor", 0.85, marks=pytest.mark.slow)]
)
def test_a_tied_embedding_in_half_precision_takes_no_more_than_in_eager(compiler, share, accumulates):
    model, ids = Tied(torch.bfloat16), torch.randint(4096, (16,))
    theirs, prepare = checkpointed(model), accumulating if accumulates else lambda same: same
    budget = int(share * peaks_of(prepare(theirs), ids, steps=1)[0])
    assert peaks_of(ac_compile.compile(prepare(model), budget, compiler=compiler), ids, steps=1)[0] <= budget
    torch.testing.assert_close(model.table.weight.grad, theirs.table.weight.grad, atol=0.02, rtol=0.05)


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_shares_of_a_tied_weights_gradient_are_added_in_place(compiler, monkeypatch):
    class Wide(Stack):
        def __init__(self):
            super().__init__(3)
            self.table = nn.Embedding(2**15, 16)

        def forward(self, tokens):
            x = self.table(tokens)
            for block in self.blocks:
                x = block(x)
            return F.linear(x, self.table.weight).square().mean()

    monkeypatch.setattr("ac_compile.segments.sections.LEAST_SHARED", 1)
    model, batches = Wide(), [(torch.tensor([5]),)] * 3
    usual, expected = train(copy.deepcopy(model), batches)
    budget = int(2.2 * model.table.weight.nbytes)
    peaks, found = train(ac_compile.compile(model, budget, compiler=compiler, tiling=False), batches)
    assert max(peaks) <= budget < min(usual) and ac_compile.summary(model).parts == 5
    torch.testing.assert_close(found, expected)
