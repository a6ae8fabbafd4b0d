"""Outputs that nobody differentiates, and forwards that run twice."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_kit import EXACT, ROWS, Block, Classifier, rows, train

import ac_compile

pytestmark = pytest.mark.usefixtures("briefly")
LOGITS = ROWS * 256 * 4


def labelled(device="cpu"):
    return rows(device), torch.randint(256, (ROWS,), device=device)


def loss(result):
    return result["loss"]


def test_unused_logits_cost_no_tangent_from_the_first_step(device):
    model, batches = Classifier().to(device), [labelled(device)] * 2
    stock = torch.compile(copy.deepcopy(model), backend=ac_compile.backend(**EXACT))
    usual, expected = train(stock, batches, loss)
    peaks, found = train(ac_compile.compile(model, **EXACT), batches, loss)
    assert max(peaks) <= usual[1] - 0.9 * LOGITS
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.assumption
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda result: result["logits"].square().mean(),
        lambda result: result["loss"] + result["logits"].mean(),
    ],
    ids=["alone", "with the loss"],
)
def test_logits_can_be_differentiated_after_all(device, loss_of):
    """With dropout, so the second run of the graph has to draw the same mask and leave the generator be."""
    model, batch = Classifier().to(device), labelled(device)
    stock = torch.compile(copy.deepcopy(model), backend="aot_eager")
    _, expected = train(stock, [batch], loss_of)
    next_draw = torch.rand(4, device=device)
    ac_compile.compile(model, "1GiB", **EXACT)
    for _ in range(2):
        torch.testing.assert_close(train(model, [batch], loss_of)[1], expected)
        assert torch.equal(torch.rand(4, device=device), next_draw)


def test_spared_logits_behave_as_saved_tensors_do():
    model = ac_compile.compile(Classifier(), **EXACT)
    x, labels = labelled()
    result, watched = model(x, labels), weakref.ref(x)
    del x
    result["loss"].backward()
    gc.collect()
    assert watched() is None
    with pytest.raises(RuntimeError, match="second time"):
        result["logits"].sum().backward()


@pytest.fixture
def recording_functions():
    """`speed_up_tracing` leaves the profiler only the allocator's events."""
    torch.autograd._enable_record_function(True)
    yield
    torch.autograd._enable_record_function(False)


@pytest.mark.parametrize(("tiling", "runs"), [(False, 2), (True, 1)])
def test_a_choice_is_made_again_only_by_a_bitwise_equal_run(tiling, runs, recording_functions):
    class Routed(Classifier):
        def forward(self, x, labels):
            return super().forward(x.gather(1, self.block(x).topk(16).indices), labels)

    model = ac_compile.compile(Routed(dropout=0.0), "1GiB", compiler="aot_eager", tiling=tiling)
    with torch.profiler.profile() as trace:
        model(*labelled())["logits"].sum().backward()
    assert runs == sum(event.name == "CompiledFunction" for event in trace.events())


def test_a_graph_that_changes_buffers_runs_once():
    model, batch = Classifier(dropout=0.0), labelled()
    model.block = nn.BatchNorm1d(16)
    twin = copy.deepcopy(model)
    found, expected = (
        train(each, [batch], lambda result: result["logits"].square().mean())[1]
        for each in (ac_compile.compile(model, **EXACT), twin)
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_returned_logits_are_named_and_loss_only_goes_below_them():
    model, batches = Classifier(dropout=0.0), [labelled()]
    _, expected = train(model, batches, loss)
    with pytest.raises(ac_compile.BudgetError, match=r"returned .*\[1024, 256\].*loss_only=True"):
        ac_compile.compile(model, LOGITS, **EXACT)(*batches[0])
    ac_compile.compile(model, LOGITS, loss_only=True, compiler="aot_eager")
    peaks, found = train(model, batches, loss)
    assert peaks[0] <= LOGITS
    torch.testing.assert_close(found, expected)
    with torch.no_grad():
        assert list(model(*batches[0])) == ["loss", "logits"]


def test_a_tiny_batch_does_not_limit_the_tiles_of_a_large_one():
    model = Classifier(dropout=0.0)
    model.block = nn.Identity()
    batches = [(rows(count=count), torch.randint(256, (count,))) for count in (6, 5, 4 * ROWS)]
    _, expected = train(model, batches, loss)
    ac_compile.compile(model, 4 * LOGITS, loss_only=True, compiler="aot_eager")
    peaks, found = train(model, batches, loss)
    assert max(peaks) <= 4 * LOGITS
    torch.testing.assert_close(found, expected)


def test_a_double_backward_through_detached_logits_is_eagers():
    def gradients(model):
        torch.manual_seed(1)
        result = model(x, labels)
        (slope,) = torch.autograd.grad(result["logits"].square().sum(), x, create_graph=True)
        return torch.autograd.grad(result["loss"] + slope.square().mean(), list(model.parameters()))

    model, (x, labels) = Classifier(), labelled()
    x.requires_grad_()
    expected = gradients(model)
    torch.testing.assert_close(gradients(ac_compile.compile(model, **EXACT)), expected)


@pytest.mark.parametrize("kind", [nn.Buffer, lambda value: nn.Parameter(value, requires_grad=False)])
@pytest.mark.parametrize("change", [lambda centre: centre.add_(1), lambda centre: centre.data.add_(1)])
def test_a_statistic_may_change_before_the_logits_first_gradient(kind, change):
    class Centred(Classifier):
        def forward(self, x, labels):
            return super().forward(x - self.centre, labels)

    def gradient(model):
        result = model(*batch)
        change(model.centre)
        return torch.autograd.grad(result["loss"] + result["logits"].square().mean(), model.head.weight)

    model, batch = Centred(dropout=0.0), labelled()
    model.centre = kind(torch.zeros(ROWS + 1, 16)[1:])
    torch.testing.assert_close(gradient(ac_compile.compile(copy.deepcopy(model), **EXACT)), gradient(model))


@pytest.mark.slow
def test_a_second_run_on_another_thread_is_compiled_with_the_forwards_settings():
    def gradient(model):
        torch.manual_seed(1)
        result = model(*batch)
        (thread := threading.Thread(target=(result["loss"] + result["logits"].mean()).backward)).start()
        thread.join()
        return model.head.weight.grad

    model, batch = Classifier(dropout=0.5), labelled()
    with torch._inductor.config.patch(fallback_random=True):
        torch.testing.assert_close(gradient(ac_compile.compile(copy.deepcopy(model))), gradient(model))


@pytest.mark.parametrize(
    ("use_reentrant", "compiler"),
    [(False, "aot_eager"), pytest.param(True, "inductor", marks=pytest.mark.slow)],
)
def test_a_checkpoint_around_a_compiled_model_repeats_what_its_forward_did(use_reentrant, compiler):
    def gradients(model, calls):
        torch.manual_seed(1)
        x.grad = None
        sum(
            checkpoint(model, x, use_reentrant=use_reentrant).square().mean() for _ in range(calls)
        ).backward()
        return x.grad

    model, x = nn.Sequential(Block(0.3), Block(0.3)), rows().requires_grad_()
    compiled = ac_compile.compile(copy.deepcopy(model), "1GiB", compiler=compiler, tiling=False)
    for calls in (1, 1, 2, 2):
        torch.testing.assert_close(gradients(compiled, calls), gradients(model, calls))
