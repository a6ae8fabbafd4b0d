"""Code that Dynamo cannot trace: its memory is measured, and the tape repeats it when the budget asks."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from training_kit import EXACT, WIDTH, Block, Stack, check_half, rows, train

import ac_compile
from ac_compile.cost import scratch
from ac_compile.watch import Twins

pytestmark = pytest.mark.usefixtures("briefly")


class Recurrent(nn.Module):
    checkpoints = False

    def __init__(self, kind, depth):
        super().__init__()
        self.layers = nn.ModuleList(kind(WIDTH, WIDTH) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = (checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x))[0]
        return x.square().mean()


class Hidden(Stack):
    checkpoints = False

    @torch.compiler.disable
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return x.square().mean()


def floor_of(model, batch):
    with pytest.raises(ac_compile.BudgetError) as refusal:
        ac_compile.compile(model, 1000, **EXACT)(*batch)
    return refusal.value.floor


@pytest.mark.parametrize(
    "make", [lambda: Recurrent(nn.LSTM, 6), lambda: Recurrent(nn.GRU, 6), lambda: Hidden(dropout=0.2)]
)
def test_a_budget_that_checkpointing_meets_is_met(make):
    model = make()
    batches = [(rows().view(16, -1, WIDTH),)] * 3
    twin = copy.deepcopy(model)
    twin.checkpoints = True
    usual, expected = train(twin, batches)
    budget = max(usual)
    peaks, found = train(ac_compile.compile(model, budget, **EXACT), batches)
    assert max(peaks) <= budget
    torch.testing.assert_close(found, expected)


def test_a_recurrent_layer_inside_a_repeated_block_is_part_of_that_block():
    class Remembering(Block):
        def __init__(self):
            super().__init__()
            self.memory = nn.LSTM(WIDTH, WIDTH)

        def forward(self, x):
            return super().forward(self.memory(x)[0])

    model, batches = Hidden(), [(rows().view(16, -1, WIDTH),)] * 3
    model.blocks = nn.ModuleList(Remembering() for _ in range(6))
    peaks, budget = check_half(model, batches, share=0.7)
    assert 0.75 * budget < peaks[1] == peaks[2]


def test_only_as_much_is_repeated_as_the_budget_asks():
    peaks, budget = check_half(Hidden(depth=8), [(rows(),)] * 3, share=0.6)
    assert peaks[0] < 0.6 * budget < 0.75 * budget < peaks[1] == peaks[2]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(WIDTH, 64, 2),
        lambda: nn.Conv1d(64, 256, 3),
        lambda: nn.Sequential(nn.Linear(WIDTH, 256), nn.LayerNorm(256), nn.Softmax(-1)),
    ],
    ids=["LSTM", "convolution", "norm"],
)
def test_the_floor_of_eager_code_is_close_to_its_peak(layer):
    class Eager(nn.Sequential):
        def forward(self, x):
            result = run(self[0], x)
            return (result[0] if isinstance(result, tuple) else result).sum()

    run = torch.compiler.disable(lambda function, x: function(x))
    model, batch = Eager(layer()), (rows().view(16, -1, WIDTH).requires_grad_(),)
    floor = floor_of(model, batch)
    peaks, _ = train(ac_compile.compile(model, floor, **EXACT), [batch] * 2)
    assert 0.85 * floor < max(peaks) <= floor


@pytest.mark.parametrize(
    "head",
    [
        lambda logits: (logits[:, 1:].log_softmax(-1).sum(), logits.argmax(-1), logits.softmax(-1).max())[0],
        lambda logits: sum(logits[row].sin().sum() for row in range(4)),
        lambda logits: (logits + logits.flip(0).sin()).view(-1).tanh().sum(),
        lambda logits: (logits[:, :, None, :64] * logits[:, :, :32, None]).sum(-1).tanh().sum(),
    ],
    ids=["metrics get no gradient", "slices add up in place", "a sum hands its gradient on", "or expands it"],
)
def test_gradients_that_never_exist_are_not_counted(head):
    layer, x = nn.Linear(WIDTH, 256), rows().view(4, -1, WIDTH)
    with pytest.raises(ac_compile.BudgetError) as refusal:
        ac_compile.compile(lambda: head(layer(x)), 1000, compiler="eager")()
    floor = refusal.value.floor
    step = ac_compile.compile(lambda: head(layer(x)), floor, compiler="eager")
    assert 0.8 * floor < ac_compile.testing.measure_peak(lambda: step().backward()) <= floor


STEPS = [
    lambda block, a, b: block.down(F.gelu(block.up(a))),
    lambda block, a, b: a + block.down(block.up(b)[None])[0],
    lambda block, a, b: block.down(torch.cat([a, b, a, b], 1)),
    lambda block, a, b: block.up(a).sin().view(-1, 4, WIDTH).sum(1),
    lambda block, a, b: (block.up(a) + block.up(b)).view(-1, 4, WIDTH).mean(1),
    lambda block, a, b: a + b,
    lambda block, a, b: a * b,
    lambda block, a, b: a.tanh(),
    lambda block, a, b: F.dropout(a, 0.2),
    lambda block, a, b: F.layer_norm(a, (WIDTH,)),
    lambda block, a, b: (a * 2).relu_(),
    lambda block, a, b: a.clone().add_(b.sin()),
    lambda block, a, b: a.t().contiguous().t() + b,
    lambda block, a, b: (a + b).mul_(b),
    lambda block, a, b: ((c := a + b) + 1).sin() + c.tanh_(),
]


@pytest.mark.parametrize("seed", [*range(10), 35])
def test_a_random_block_keeps_to_its_floor_and_to_checkpointings_peak(seed):
    class Drawn(Block):
        def forward(self, x):
            values = [x]
            for step, *places in program:
                values.append(step(self, *(values[-1 - place % len(values)] for place in places)))
            return (values[-1] + values[-2]).tanh() + x

    draw = random.Random(seed)
    program = [(draw.choice(STEPS), draw.choice([0, 0, 1, 2, 5]), draw.randrange(4)) for _ in range(8)]
    model, batch = Hidden(), (rows().requires_grad_(),)
    model.blocks = nn.ModuleList(Drawn() for _ in range(3))
    theirs = copy.deepcopy(model)
    theirs.checkpoints = True
    floor, (usual,) = floor_of(model, batch), train(theirs, [batch])[0]
    for budget in (floor, usual):
        batch[0].grad = None
        assert train(ac_compile.compile(model, budget, **EXACT), [batch])[0][0] <= budget


def test_the_floor_of_repeated_grus_is_close_to_their_peak():
    model, batch = Recurrent(nn.GRU, 2), (rows().view(16, -1, WIDTH),)
    floor = floor_of(model, batch)
    assert 0.9 * floor < train(ac_compile.compile(model, floor, **EXACT), [batch])[0][0] <= floor


@pytest.mark.parametrize("is_probed_whole", [True, False])
@pytest.mark.parametrize("layout", ["time first", "batch first", "packed", "GRU"])
def test_the_floor_of_a_recurrent_layer_has_its_librarys_workspace(
    layout, is_probed_whole, device, monkeypatch
):
    def loss():
        if layout == "packed":
            return layer(nn.utils.rnn.pack_padded_sequence(x, range(256, 0, -4)))[0].data.square().sum()
        return layer(x)[0].square().sum()

    if layout in ("packed", "GRU") and device == "cpu":
        pytest.skip("a CPU runs it step by step, with no library")
    if not is_probed_whole:
        monkeypatch.setitem(scratch.LIMITS, device, (2**25, 4e9))
    monkeypatch.setattr(scratch, "_rough", {})
    kind = nn.GRU if layout == "GRU" else nn.LSTM
    layer = kind(64, 128, 2, batch_first=layout == "batch first").to(device)
    x = torch.randn(256, 64, 64, device=device)
    with pytest.raises(ac_compile.BudgetError) as refusal:
        ac_compile.compile(loss, 1000, compiler="eager")()
    step = ac_compile.compile(loss, floor := refusal.value.floor, compiler="eager")
    assert 0.6 * floor < ac_compile.testing.measure_peak(lambda: step().backward()) <= floor


def test_a_long_recurrent_layer_with_no_backward_is_probed_too(monkeypatch):
    def loss():
        with torch.no_grad():
            features = frozen(x)[0]
        return head(features).sum()

    monkeypatch.setitem(scratch.LIMITS, "cpu", (2**18, 4e9))
    frozen, head, x = nn.LSTM(WIDTH, 48), nn.Linear(48, 1), rows(count=4096).view(-1, 8, WIDTH)
    budget = 2 * ac_compile.testing.measure_peak(lambda: loss().backward())
    step = ac_compile.compile(loss, budget, compiler="eager")
    assert ac_compile.testing.measure_peak(lambda: step().backward()) <= budget


def test_what_the_tape_copies_is_counted():
    class Overwriting(Block):
        @torch.compiler.disable
        def forward(self, x):
            left, right = self.up(x).unsafe_chunk(2, -1)
            return (left.sigmoid_() * right.add_(1).tanh_()).sum()

    model, batch = Overwriting(), (rows(),)
    floor = floor_of(model, batch)
    assert max(train(ac_compile.compile(model, floor, **EXACT), [batch] * 2)[0]) <= floor


@torch.library.custom_op("ac_test::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(None)
    return x * len(CALLS)


CALLS = []


def test_the_tape_leaves_a_custom_op_and_a_function_transform_alone():
    class Unusual(Block):
        @torch.compiler.disable
        def forward(self, x):
            slope = torch.func.grad(lambda y: y.sin().sum())(x) if self.transforms else x
            return (super().forward(slope) * counted(x)).sum()

    x = rows(count=8)
    for Unusual.transforms in (False, True):
        model, results = Unusual(), []
        for each in (copy.deepcopy(model), ac_compile.compile(model, "min", **EXACT)):
            CALLS.clear()
            results.append(train(each, [(x,)] * 2)[1])
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("power", [1, 2])
def test_a_plan_serves_longer_batches_as_far_as_their_eager_memory_allows(power):
    """Lengths of 260 and 270 are planned for as 384, which fits only if eager memory is linear."""

    def head(x):
        return (x @ x.t() if power == 2 else x.repeat(1, WIDTH)).sin().sum()

    model = Stack(depth=1, between=lambda x: x * untraced(x))
    untraced, batches = torch.compiler.disable(head), [(rows(count=n),) for n in (260, 270, 380)]
    budget = int(1.5 * train(copy.deepcopy(model), batches[1:2])[0][0])
    train(ac_compile.compile(model, budget, **EXACT), batches[:2])
    if power == 2:
        with pytest.raises(ac_compile.BudgetError):
            model(*batches[2])
    else:
        with ac_compile.record_plans() as plans:
            assert train(model, batches[2:])[0][0] <= budget
        assert all("up to 384" in plan.notes[0] for plan in plans)


def test_equal_blocks_that_are_only_tallied_count_as_much_as_if_they_were_recorded(monkeypatch):
    peaks = []
    for are_tallied in (True, False):
        monkeypatch.setattr(Twins, "are_alike", Twins.are_alike if are_tallied else lambda *_: False)
        torch.manual_seed(0)
        model = ac_compile.compile(Stack(8, dropout=0.1), "4MiB", compiler="eager")
        measured, _ = train(model, [(rows(count=count),) for count in (256, 1024, 1024, 700)])
        peaks.append((measured, ac_compile.summary(model).peak))
    assert peaks[0][0] == peaks[1][0] and peaks[0][1] == pytest.approx(peaks[1][1], rel=0.01)


def test_a_block_that_stops_being_like_the_others_is_told_of():
    class Swelling(Block):
        copies = 1

        def forward(self, x):
            return super().forward(x.repeat(self.copies, 1))[: len(x)].clone()

    model = Stack(6)
    model.blocks = nn.ModuleList(Swelling() for _ in range(6))
    ac_compile.compile(model, "3MiB", compiler="eager")
    assert max(train(model, [(rows(),)] * 3)[0]) <= 3 * 2**20
    model.blocks[4].copies = 4
    with pytest.warns(UserWarning, match="over the budget"):
        assert train(model, [(rows(),)])[0][0] > 3 * 2**20
