"""Below what one saved input for each block takes, blocks' outputs are dropped and made again."""

import copy
from functools import cache

import pytest
import torch
import transformers as hf
from torch import nn
from training_kit import EXACT, ROWS, WIDTH, Stack, packed, quantized, rows, train

import ac_compile
from ac_compile.planner import Planner
from ac_compile.segments import remaking, sections
from ac_compile.step import binomial

pytestmark = pytest.mark.usefixtures("briefly")
DEPTH, OUTPUT = 40, 4 * ROWS * WIDTH
# Forty outputs, and what a block needs to run, would not fit.
BUDGET = 36 * OUTPUT


@pytest.fixture(autouse=True)
def small_models_count(monkeypatch):
    monkeypatch.setattr(sections, "LEAST_SHARED", 40)


@cache
def fewest_runs(length, slots):
    if not length or not slots:
        return length and float("inf")
    return min(
        first + fewest_runs(length - first, slots - 1) + fewest_runs(first - 1, slots)
        for first in range(1, length + 1)
    )


@pytest.mark.parametrize("slots", [1, 2, 3, 5, 9])
def test_a_row_makes_as_few_values_again_as_is_possible_within_its_slots(slots):
    for length in range(1, 30):
        made, row = [], remaking.Stack(length, slots)

        def run(args, made=made):
            made.append(
                torch.multiprocessing.reductions.StorageWeakRef((y := args[0].sin()).untyped_storage())
            )
            # Besides the slots, only this run's own input and result.
            assert sum(not each.expired() for each in made) <= slots + 2
            return y

        y = expected = x = torch.randn(8, requires_grad=True)
        for place in range(length):
            y, expected = row.run(run, [y], 0 if place else None, is_random=False), expected.sin()
        loss, y = y.sum(), None
        assert torch.equal(*(torch.autograd.grad(each, x)[0] for each in (loss, expected.sum())))
        assert len(made) == fewest_runs(length, slots) == length + binomial.reruns(length, slots)


def check(model, batches, budget=BUDGET, loss_of=lambda result: result, tolerance=None, **options):
    """Returns each step's peak, and the last plan."""
    _, expected = train(copy.deepcopy(model), batches, loss_of)
    with ac_compile.record_plans() as plans:
        peaks, found = train(ac_compile.compile(model, budget, **EXACT | options), batches, loss_of)
    torch.testing.assert_close(found, expected, **tolerance or {})
    assert max(peaks) <= budget and peaks[-1] <= plans[-1].peak
    return peaks, plans[-1]


def is_nested(plan):
    return any("blocks' outputs are held at a time" in note for note in plan.notes)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_the_gradients_are_eagers_to_the_bit_and_the_generator_ends_where_eagers_does(dropout):
    model, batch = Stack(DEPTH, dropout=dropout), (rows(),)
    train(copy.deepcopy(model), [batch] * 2)
    state = torch.get_rng_state()
    peaks, plan = check(
        model, [batch] * 2, BUDGET + 8 * OUTPUT * bool(dropout), tolerance={"rtol": 0, "atol": 0}
    )
    assert is_nested(plan) and torch.equal(torch.get_rng_state(), state)
    assert peaks[-1] > 0.8 * plan.peak


def test_lengths_that_vary():
    _, plan = check(Stack(DEPTH), [(rows(count=count),) for count in (ROWS, 900, 1000, 900)])
    assert is_nested(plan)


class Rectified(nn.Module):
    """It saves its own output, and reads a tensor that every block reads."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, condition):
        return (x.view(-1, WIDTH) + self.down(self.up(x + condition).sin()) / 8).relu()


class Conditioned(nn.Module):
    def __init__(self, returns_loss):
        super().__init__()
        self.stem, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(Rectified() for _ in range(DEPTH))
        self.returns_loss = returns_loss

    def forward(self, x):
        condition = self.stem(x).tanh()
        for block in self.blocks:
            x = block(x, condition)
        return self.stem(x).square().mean() if self.returns_loss else x


@pytest.mark.parametrize("returns_loss", [False, True])
def test_shared_tensors_saved_outputs_and_a_loss_outside(returns_loss):
    _, plan = check(Conditioned(returns_loss), [(rows(),)] * 3, loss_of=torch.sum)
    assert is_nested(plan)


def test_a_second_backward_agrees_and_changed_weights_fare_as_in_eager():
    model, x = ac_compile.compile(Stack(DEPTH), BUDGET, **EXACT), rows()
    loss, weights = model(x), list(model.parameters())
    first, second = (torch.autograd.grad(loss, weights, retain_graph=keep) for keep in (True, False))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    loss = model(x)
    with torch.no_grad():
        model.blocks[3].down.bias.add_(1)  # Eager does not save it.
    torch.testing.assert_close(torch.autograd.grad(loss, weights), first, rtol=0, atol=0)
    loss = model(x)
    with torch.no_grad():
        model.blocks[DEPTH - 1].up.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_blocks_that_update_statistics_run_only_once():
    model = Stack(0)
    model.blocks.extend(
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh()) for _ in range(12)
    )
    twin, batches = copy.deepcopy(model), [(rows(),)]
    train(twin, batches)
    _, plan = check(model, batches, 16 * OUTPUT, tolerance={"rtol": 1e-3, "atol": 1e-5})
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert not is_nested(plan)


def test_an_input_that_something_else_holds_is_warned_of():
    row, y, stash = remaking.Stack(6, 1), torch.randn(8, requires_grad=True), []
    with pytest.warns(UserWarning, match="may pass its budget"):
        for place in range(6):
            y = row.run(
                lambda args: (stash.append(args[0]), args[0].sin())[1], [y], 0 if place else None, False
            )


@pytest.mark.slow
def test_lora_on_one_long_row_trains_below_one_saved_input_for_each_layer():
    """The 8B Llama at 512K tokens, in small, with the defaults."""
    peft = pytest.importorskip("peft")
    layers, length, width = 32, 1024, 64
    sizes = {"hidden_size": width, "intermediate_size": 224, "num_hidden_layers": layers, "vocab_size": 2048}
    config = hf.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, use_cache=False, **sizes)
    # One in the attention and one in the MLP. Tracing adapters is most of this test's time.
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"])
    model, tokens = (
        peft.get_peft_model(hf.LlamaForCausalLM(config), adapters),
        torch.randint(2048, (1, length)),
    )
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(
                weight, std=0.02
            )  # As after some training: zeros would leave half with no gradient.
    options = {"compiler": "inductor", "tiling": True, "loss_only": True}
    batches, budget = [{"input_ids": tokens, "labels": tokens}] * 2, layers * 4 * length * width
    _, plan = check(
        model, batches, budget, lambda result: result.loss, {"rtol": 1e-3, "atol": 1e-7}, **options
    )
    assert is_nested(plan) and plan.tiled


def test_products_with_four_bit_weights_are_tiled_and_run_again():
    _, plan = check(quantized(DEPTH, "nf4"), [(rows(count=4 * ROWS)[None],)], 4 * 14 * OUTPUT, tiling=True)
    assert is_nested(plan) and plan.tiled


@pytest.mark.parametrize("kind", ["nf4", "nested", "int8"])
def test_what_a_packed_product_unpacks_is_in_the_plans_peak(kind):
    model = nn.Sequential(packed(nn.Linear(512, 1024), kind), nn.Linear(1024, 1))
    model[0].requires_grad_(False)
    peaks, plan = check(model, [(torch.randn(256, 512),)], 2**23, torch.sum)
    assert peaks[0] > 0.9 * plan.peak


def test_products_with_int8_weights_are_tiled():
    """The wide result of one product, with its int32 twin, would be over this budget."""
    _, plan = check(quantized(1, "int8"), [(rows(count=4 * ROWS)[None],)], 4 * 7 * OUTPUT, tiling=True)
    assert plan.tiled


def test_a_refusal_names_the_blocks_floor_where_the_whole_graphs_search_falls_short(monkeypatch):
    """As it does on a graph of many thousands of ops, which would take minutes here."""
    searched = Planner.lowest
    short = property(lambda own: own.classic if len(own.problem.ops) > 10 * DEPTH else searched.__get__(own))
    monkeypatch.setattr(Planner, "lowest", short)
    with pytest.raises(ac_compile.BudgetError) as refusal:
        ac_compile.compile(Stack(DEPTH), "1KiB", **EXACT)(rows())
    assert refusal.value.floor <= BUDGET
    torch.compiler.reset()
    check(Stack(DEPTH), [(rows(),)] * 2, refusal.value.floor)
