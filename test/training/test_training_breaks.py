"""Blocks that Dynamo cuts in pieces, against the same blocks under torch's checkpoint."""

import copy
import warnings

import pytest
import torch
from tiny_transformers import hf
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from training_kit import EXACT, Block, Stack, rows, train

import ac_compile

pytestmark = [pytest.mark.usefixtures("briefly"), pytest.mark.filterwarnings("error:This step may take")]
ROWS = 256


@torch.compiler.disable
def note(block, hidden):
    block.log.append(hidden.detach().mean().item())


class Logging(Block):
    """Its widest tensor crosses the break."""

    def forward(self, x):
        hidden = F.gelu(self.up(x))
        note(self, hidden)
        return x + self.down(F.dropout(hidden.tanh().sin(), 0.1))


class Deep(nn.Module):
    def __init__(self, depth=12, checkpoints=False):
        super().__init__()
        self.blocks, self.checkpoints = nn.ModuleList(Logging() for _ in range(depth)), checkpoints
        for block in self.blocks:
            block.log = []

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return x.square().mean()


def checkpointed(model, batches):
    twin = copy.deepcopy(model)
    twin.checkpoints = True
    peaks, gradients = train(twin, batches)
    return max(peaks), gradients


@pytest.mark.assumption
@pytest.mark.parametrize("blocks", [None, Logging])
def test_blocks_with_breaks_are_repeated_one_at_a_time(blocks):
    model, batches = Deep(), [(rows(),)] * 3
    usual, expected = checkpointed(model, batches)
    budget = usual
    peaks, found = train(ac_compile.compile(model, budget, blocks=blocks, **EXACT), batches)
    assert max(peaks) <= budget
    torch.testing.assert_close(found, expected)
    assert [len(block.log) for block in model.blocks] == [3] * 12


def test_pieces_stay_compiled_where_they_fit():
    model = ac_compile.compile(Deep(4), "1GiB", **EXACT)
    train(model, batches := [(rows(count=ROWS),)])
    with ac_compile.record_plans() as plans:
        train(model, batches)
    assert all("of the 8 graph calls" in plan.notes[-1] for plan in plans) and plans


def test_a_hopeless_budget_is_refused_at_once_with_a_floor_that_holds():
    model, batches = Deep(), [(rows(count=ROWS),)] * 2
    with pytest.raises(ac_compile.BudgetError) as refusal:
        ac_compile.compile(model, 1000, **EXACT)(*batches[0])
    floor = refusal.value.floor
    assert 0.9 * floor < max(train(ac_compile.compile(model, floor, **EXACT), batches)[0]) <= floor


def test_a_model_that_is_one_graph_gets_no_stand_ins():
    model = ac_compile.compile(Stack(depth=2), "1GiB", **EXACT)
    train(model, [(rows(count=ROWS),)])
    assert not any("forward" in vars(module) for module in model.modules())


def mixtral(experts):
    """The loop over its experts cannot be traced."""
    config = hf.MixtralConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=experts,
        use_cache=False,
        experts_implementation="eager",
    )
    model, ids = hf.MixtralForCausalLM(config).train(), torch.randint(128, (4, 128))
    model.gradient_checkpointing_enable()
    return model, [{"input_ids": ids, "labels": ids}] * 3


@pytest.mark.slow
def test_checkpointed_layers_are_inside_checkpointings_peak_from_the_first_step():
    model, batches = mixtral(experts=4)
    usual, expected = train(copy.deepcopy(model), batches, lambda result: result.loss)
    budget = int(0.9 * max(usual))
    peaks, found = train(ac_compile.compile(model, budget, **EXACT), batches, lambda result: result.loss)
    assert max(peaks) <= budget
    torch.testing.assert_close(found, expected)


class Checkpointing(Block):
    """As a layer of Transformers does it. Nothing crosses its break, so its pieces take less than it does."""

    gradient_checkpointing = True

    def __init__(self):
        super().__init__()
        self._gradient_checkpointing_func = lambda run, x: checkpoint(run, x, use_reentrant=False)

    def forward(self, x):
        return self._gradient_checkpointing_func(self.run, x)

    def run(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


def test_checkpointed_layers_go_back_to_pieces_for_a_budget_below_checkpointings_peak():
    model, batches = Stack(), [(rows(),)] * 3
    model.blocks = nn.ModuleList(Checkpointing() for _ in range(3))
    usual, expected = train(copy.deepcopy(model), batches)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        peaks, found = train(ac_compile.compile(model, budget := int(0.9 * max(usual)), **EXACT), batches)
    assert sum("over the budget" in str(warning.message) for warning in heard) == 1
    assert max(peaks[1:]) <= budget
    torch.testing.assert_close(found, expected)


def test_checkpointed_layers_that_are_whole_stay_compiled_and_share_a_graph():
    class Whole(Checkpointing):
        run = Block.forward

    model = Stack(between=torch.compiler.disable(lambda x: x))
    model.blocks = nn.ModuleList(Whole() for _ in range(20))
    batches = [(rows(count=ROWS).requires_grad_(),)] * 2
    _, expected = train(copy.deepcopy(model), batches)
    with ac_compile.record_plans() as plans:
        _, found = train(ac_compile.compile(model, "1GiB", **EXACT), batches)
    assert all("runs 20 of the 20 graph calls" in plan.notes[-1] for plan in plans) and plans
    torch.testing.assert_close(found, expected)
