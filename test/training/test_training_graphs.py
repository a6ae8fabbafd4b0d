"""One budget across graphs, blocks and eager code."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from training_kit import EXACT, Block, Broken, Classifier, Stack, check_half, rows, train

import ac_compile
from ac_compile.graph import lowering

pytestmark = pytest.mark.usefixtures("briefly")


@pytest.mark.assumption
def test_graph_breaks_share_one_budget(device):
    exactly = {"rtol": 0, "atol": 0}
    peaks, budget = check_half(Broken().to(device), [(rows(device),)] * 2, tolerance=exactly)
    assert peaks[0] < 0.6 * budget < 0.8 * budget < peaks[1]


def test_a_block_is_traced_once_and_late_calls_keep_their_activations(device):
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    model = Stack(depth=8).to(device)
    batch = (rows(device).requires_grad_(),)
    # Room for half of the calls to keep more, which is well worth a second plan.
    check_half(model, [batch] * 2, share=0.62, blocks=Block)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
    with ac_compile.record_plans() as plans:
        model(*batch)
    assert plans[0].slowdown > plans[-1].slowdown


def test_eager_code_between_graphs_counts_and_the_floor_succeeds(device):
    wide = torch.compiler.disable(lambda x: x.repeat(1, 6).sin().cos()[:, : x.shape[1]].contiguous())
    model, batch = Stack(depth=3, between=wide).to(device), (rows(device),)
    with pytest.raises(ac_compile.BudgetError, match="eager code") as refusal:
        ac_compile.compile(model, 1000, **EXACT)(*batch)
    floor = refusal.value.floor
    peaks, _ = train(ac_compile.compile(model, floor, **EXACT), [batch] * 2)
    assert 0.6 * floor < max(peaks) <= floor
    with pytest.raises(ac_compile.BudgetError):
        ac_compile.compile(model, floor - 1, **EXACT)(*batch)


@pytest.mark.assumption
def test_lengths_may_change_without_using_up_recompiles(device):
    batches = [(rows(device, count),) for count in (600, 1000, 1024, 700, 200, 200)]
    with torch._dynamo.config.patch(recompile_limit=2):
        peaks, budget = check_half(Stack().to(device), batches, blocks=Block)
    assert peaks[2] > 0.8 * budget


def test_a_frozen_block_counts_and_draws_once():
    model = Stack(depth=2, dropout=0.3)
    model.blocks[0].requires_grad_(False)
    model.blocks[1] = nn.Linear(16, 1)
    with pytest.raises(ac_compile.BudgetError) as refusal:
        ac_compile.compile(model, 1000, blocks=Block, **EXACT)(rows())
    batches = [(rows(),)] * 2
    _, expected = train(copy.deepcopy(model), batches)
    peaks, found = train(ac_compile.compile(model, refusal.value.floor, blocks=Block, **EXACT), batches)
    assert max(peaks) <= refusal.value.floor
    torch.testing.assert_close(found, expected)


def test_a_share_is_of_the_whole_step():
    model, batches = Stack(), [(rows(),)] * 2
    usual = train(ac_compile.compile(model, blocks=Block, **EXACT), batches)[0][0]
    peaks, _ = train(ac_compile.compile(model, "50%", blocks=Block, **EXACT), batches)
    assert 0.4 * usual < max(peaks) <= 0.51 * usual


def test_a_step_that_leaves_its_route_says_so_and_the_next_is_safe():
    class Looping(Stack):
        rounds = 3

        def forward(self, x):
            for _ in range(self.rounds):
                x = self.blocks[0](x)
            return x.sum()

    model, batch, budget = Looping(depth=1), (rows(),), 2_300_000
    train(ac_compile.compile(model, budget, blocks=Block, **EXACT), [batch] * 2)
    model.rounds = 8
    with pytest.warns(UserWarning, match="other graphs"):
        train(model, [batch])
    assert max(train(model, [batch] * 2)[0]) <= budget


@pytest.mark.assumption
def test_out_of_recompiles_it_warns_and_new_sizes_run_uncompiled_within_the_budget():
    batches = [(rows(count=count),) for count in (1000, 1010, 1020, 1020, 1000)]
    warns = pytest.warns(UserWarning, match="keeps compiling")
    with torch._dynamo.config.patch(recompile_limit=1), warns, ac_compile.record_plans() as plans:
        check_half(Stack(), batches, dynamic=False)
    assert any("uncompiled blocks" in note for plan in plans for note in plan.notes)


def test_a_miss_can_be_a_warning():
    model = ac_compile.compile(nn.Linear(16, 4), 10, on_miss="warn", **EXACT)
    with pytest.warns(UserWarning, match="cannot be met"):
        model(rows()).sum().backward()
    assert torch.equal(model.bias.grad, torch.full((4,), 1024.0))


def test_the_model_stays_itself():
    model, x = Block(), rows()
    names, expected = list(model.state_dict()), model(x)
    assert ac_compile.compile(model, 10, **EXACT) is model
    assert list(model.state_dict()) == names
    with torch.no_grad():
        assert torch.equal(model(x), expected)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), expected)


def test_blocks_stay_themselves_and_keep_their_checkpoint_switch():
    model, x = Stack(depth=2, between=nn.Identity()), rows(count=8)
    ac_compile.checkpoint_module(model.blocks[0])
    expected = model(x)
    ac_compile.compile(model, "1GiB", blocks=Block, **EXACT)(x)
    model.blocks[0].forward.enabled = False
    stored = pickle.dumps(model)
    assert b"ac_compile.training" not in stored
    for twin in (copy.deepcopy(model), pickle.loads(stored)):
        assert torch.equal(twin(x), expected) and not twin.blocks[0].forward.enabled
        assert twin.blocks[1].forward.__self__ is twin.blocks[1]
    assert torch.equal(torch.compile(model.forward, backend="eager", fullgraph=True)(x), expected)


def test_a_bare_backend_says_once_that_its_budget_is_per_graph():
    def run(function):
        compiled = torch.compile(function, backend=ac_compile.backend("1GiB", **EXACT))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compiled(rows().requires_grad_())  # Dropped without a backward.
            kept = compiled(rows().requires_grad_())
            kept.backward()
            compiled(rows().requires_grad_()).backward()
        return [warning for warning in caught if "ac_compile.compile" in str(warning.message)]

    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos().sum()

    assert len(run(lambda x: x.sin().sum())) == 0
    assert len(run(broken)) == 1


@pytest.mark.parametrize(
    ("keywords", "error", "text"),
    [
        ({"model": "gpt2"}, TypeError, "needs a function or an nn.Module, not a str"),
        ({"blocks": nn.Conv2d}, ValueError, "Conv2d, which is not in the model.*Block"),
        ({"blocks": [Block()]}, ValueError, "an instance of Block"),
        ({"blocks": "Block"}, TypeError, "'Block', which is neither"),
        ({"blocks": []}, ValueError, "blocks is empty"),
        ({"dinamic": True}, TypeError, "Did you mean 'dynamic'"),
        ({"backend": "inductor"}, TypeError, "compiler="),
        ({"mode": "fast"}, ValueError, "mode='fast'"),
        ({"loss_only": "yes"}, TypeError, "loss_only='yes'"),
    ],
)
def test_bad_arguments_are_refused_at_once(keywords, error, text):
    with pytest.raises(error, match=text):
        ac_compile.compile(**{"model": Stack(depth=1), "budget": "min"} | keywords)


@pytest.mark.slow
def test_inductor_holds_the_budget_across_blocks(device):
    model, batches = Stack().to(device), [(rows(device).requires_grad_(),)] * 2
    close = {"rtol": 1e-3, "atol": 1e-5}
    check_half(model, batches, share=0.3, tolerance=close, blocks=Block, compiler="inductor")


@pytest.mark.slow
def test_compile_with_its_defaults(device):
    """Inductor and tiling, over a change of length, below what the logits take whole."""

    class Loss(Classifier):
        def forward(self, x, labels):
            return super().forward(x, labels)["loss"]

    model = Loss(classes=1024, dropout=0.0).to(device)
    batches = [(rows(device, n), torch.randint(1024, (n,), device=device)) for n in (1024, 1024, 1000, 1000)]
    _, expected = train(copy.deepcopy(model), batches)
    with ac_compile.record_plans() as plans:
        peaks, found = train(ac_compile.compile(model, "4MiB"), batches)
    assert max(peaks) <= 4 * 2**20
    assert all(plan.tiled for plan in plans)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("budget", ["1200KiB", "50%"])
def test_a_graph_that_is_the_whole_step_is_compiled_once_and_runs_that_plan_from_the_start(
    budget, monkeypatch
):
    built, emit = [], lowering.emit_pick
    monkeypatch.setattr(lowering, "emit_pick", lambda pick, **rest: built.append(pick) or emit(pick, **rest))
    model, batches = Stack(depth=3), [(rows(),)] * 3
    _, expected = train(copy.deepcopy(model), batches)
    with ac_compile.record_plans() as plans:
        peaks, found = train(ac_compile.compile(model, budget, **EXACT), batches)
    torch.testing.assert_close(found, expected)
    assert len(built) == 1 + budget.endswith("%")  # A share needs the peak with no budget.
    assert max(peaks) <= plans[0].budget and max(peaks) < 1.01 * min(peaks)
