"""`compile` of a function: the budget covers its call and the backward of what it returns."""

import functools
import gc
import inspect
import math
import warnings
import weakref
from collections import defaultdict, deque

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from training_kit import EXACT, ROWS, WIDTH, Block, Classifier, Stack, rows

import ac_compile
from ac_compile.testing import measure_peak
from ac_compile.training import free_memory

pytestmark = pytest.mark.usefixtures("briefly")


def steps(model, loss, count=3):
    """Each step's peak, and the last one's gradients."""
    peaks = []
    for _ in range(count):
        model.zero_grad()
        torch.manual_seed(0)
        peaks.append(measure_peak(lambda: loss().backward()))
    return peaks, [parameter.grad for parameter in model.parameters()]


def check_share(model, loss, share, **options):
    (usual,), expected = steps(model, loss, 1)
    budget = int(share * usual)
    peaks, found = steps(model, ac_compile.compile(loss, budget, **EXACT | options))
    assert max(peaks) <= budget
    torch.testing.assert_close(found, expected)
    return peaks, budget


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_the_loss_tiles_although_the_model_returns_its_logits(device):
    model, x = Classifier(classes=1024, dropout=0.0).to(device), rows(device)
    labels = torch.randint(1024, (ROWS,), device=device)
    _, budget = check_share(model, lambda: model(x, labels)["loss"], 0.25, tiling=True)
    assert budget < ROWS * 1024 * 4


def test_a_frozen_teacher_two_forwards_and_a_logged_number_share_the_budget(device):
    student, teacher = (nn.Sequential(Block(), Block()).to(device) for _ in range(2))
    views, logged = (rows(device), rows(device)), []

    def loss():
        with torch.no_grad():
            target = teacher(views[0])
        logged.append(target.mean().item())
        return sum(F.mse_loss(student(view), target) for view in views)

    peaks, budget = check_share(student, loss, 0.5)
    assert peaks[0] < 0.8 * budget < peaks[2]
    assert logged == pytest.approx([logged[0]] * 4)


def test_blocks_are_found_through_a_methods_object():
    class Trainer:
        def __init__(self):
            self.models, self.batch = {"student": Stack()}, rows().requires_grad_()

        def compute_loss(self):
            return self.models["student"](self.batch)

    trainer, before = Trainer(), graphs_compiled()
    check_share(trainer.models["student"], trainer.compute_loss, 0.5, blocks=Block)
    assert graphs_compiled() == before + 1


@pytest.mark.parametrize(
    "decorate",
    [
        lambda f: ac_compile.compile("1GiB", **EXACT)(f),
        lambda f: ac_compile.compile(budget=2**30, **EXACT)(f),
        lambda f: ac_compile.compile(ac_compile.compile(f, 10, **EXACT), "1GiB", **EXACT),
    ],
    ids=["positional", "keyword", "compiled again"],
)
def test_a_decorated_method_keeps_its_signature_and_frees_its_object(decorate):
    class Task(Block):
        @decorate
        def training_step(self, batch, index=0):
            """Documented."""
            return self(batch).sum()

    task, x = Task(), rows(count=8)
    with ac_compile.record_plans() as plans:
        found = task.training_step(x)
    torch.testing.assert_close(found, task(x).sum())
    assert [plan.budget for plan in plans] == [2**30]
    assert list(inspect.signature(task.training_step).parameters) == ["batch", "index"]
    assert task.training_step.__doc__ == "Documented."
    weight = weakref.ref(task.up.weight)
    del task, found
    gc.collect()
    assert weight() is None


def test_partials_and_callable_objects_work_and_no_grad_runs_them_as_they_are():
    class Loss:
        def __call__(self, model, x):
            return model(x).sum()

    model, x = Block(), rows(count=8)
    for function, args in ((Loss(), (model, x)), (functools.partial(Loss(), model), (x,))):
        compiled = ac_compile.compile(function, "1GiB", **EXACT)
        with ac_compile.record_plans() as plans:
            with torch.no_grad():
                assert torch.equal(compiled(*args), function(*args)) and not plans
            torch.testing.assert_close(compiled(*args), function(*args))
        assert len(plans) == 1


def test_auto_leaves_room_for_the_state_of_the_parameters_that_are_used(monkeypatch, tmp_path):
    monkeypatch.setattr(free_memory, "free_bytes", lambda _: 10**6)
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    hidden = {number: None for number in range(999)} | {0: nn.Linear(WIDTH, 1000, bias=False)}
    step = ac_compile.compile(lambda x: hidden[0](x).sum(), "auto", **EXACT)
    for _ in range(2):
        hidden[0].zero_grad()
        with ac_compile.record_plans() as plans:
            step(rows(count=8)).backward()
    assert plans[0].budget == math.ceil(0.97 * int(0.9 * (10**6 - 2 * hidden[0].weight.nbytes)))


class Logging(Block):
    def __init__(self):
        super().__init__()
        self.history, self.recent, self.metrics = [], deque(maxlen=99), defaultdict(list, loss=[])
        self.count = 0

    def as_a_number(self, loss):
        self.history.append(loss.item())

    def as_a_tensor(self, loss):
        self.history.append(loss.detach())

    def in_a_queue(self, loss):
        self.recent.append({"loss": loss.item()})

    def in_a_dict(self, loss):
        self.metrics["loss"].append(loss.item())

    def by_counting(self, loss):
        self.count += 1


@pytest.mark.assumption
@pytest.mark.parametrize("way", ["as_a_number", "as_a_tensor", "in_a_queue", "in_a_dict", "by_counting"])
def test_logging_does_not_compile_the_model_again_in_each_step(way):
    def loss(x):
        log(found := model(x).sum())
        return found

    model, x = Logging(), rows(count=8)
    step, log, compiled = ac_compile.compile(loss, "1GiB", **EXACT), getattr(model, way), []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*(budget|keeps compiling)")
        for _ in range(6):
            step(x).backward()
            compiled.append(graphs_compiled())
    assert compiled[2 if way == "by_counting" else 1] == compiled[-1]
    assert len([*model.history, *model.recent, *model.metrics["loss"]]) + model.count == 6


@pytest.mark.assumption
def test_a_frame_whose_guards_never_hold_is_given_up_and_its_model_is_not():
    def loss(x):
        seen[f"step {len(seen)}"] = True
        return model(x)

    model, x, seen = Stack(depth=3), rows(), {}
    budget = int(0.7 * steps(model, lambda: model(x), 1)[0][0])
    step = ac_compile.compile(loss, budget, **EXACT)
    with pytest.warns(UserWarning, match="keeps compiling (loss|the function)"):
        peaks, _ = steps(model, lambda: step(x), 5)
    assert max(peaks) <= budget


def test_a_function_with_no_gradient_says_what_to_wrap():
    def train_step(x):
        (loss := model(x).sum()).backward()
        return loss.item()

    model = Block()
    with pytest.raises(TypeError, match=r"train_step returned a float.*function that returns the loss"):
        ac_compile.compile(train_step, "1GiB", **EXACT)(rows(count=8))


@pytest.mark.parametrize(
    ("given", "text"),
    [
        (torch.ones(1), "not a Tensor. Wrap the function that returns the loss, without calling it"),
        (type("Trainer", (), {"compute_loss": None})(), "not a Trainer. Wrap trainer.compute_loss"),
        (Block, "not the class Block"),
        (torch.compile(lambda x: x), "what torch.compile returned"),
    ],
)
def test_what_cannot_be_wrapped_says_what_can(given, text):
    with pytest.raises(TypeError, match=text):
        ac_compile.compile(given, "1GiB")
