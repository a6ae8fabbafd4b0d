"""A traced step computes what its Python says, and blocks share a graph only if they compute the same."""

import copy
import threading

import numpy as np
import pytest
import torch
from helpers import COMPILERS
from torch._dynamo.convert_frame import compile_lock
from training_kit import EXACT, Block, Stack, rows, train

import ac_compile
from ac_compile.training import run

pytestmark = [pytest.mark.usefixtures("briefly"), pytest.mark.assumption]


def assert_blocks_train_as_eager(model, **options):
    """As a function, for which Dynamo is given most freedom."""
    twin, batches = copy.deepcopy(model), [(rows(count=8),)] * 3
    forward = ac_compile.compile(model.forward, "1GiB", blocks=type(model.blocks[0]), **EXACT | options)
    model.forward = forward
    with torch._inductor.config.patch(fallback_random=True):
        torch.testing.assert_close(train(model, batches)[1], train(twin, batches)[1])


@pytest.mark.parametrize(
    "hook",
    [
        lambda layer: layer.register_forward_hook(lambda module, args, result: result + 1),
        lambda layer: layer.register_forward_pre_hook(lambda module, args: args[0] * 2),
    ],
    ids=["forward", "before the forward"],
)
def test_a_hook_inside_one_block(hook):
    model = Stack(depth=3)
    hook(model.blocks[2].up)
    assert_blocks_train_as_eager(model)


def test_a_hook_that_is_added_later():
    model, x = ac_compile.compile(Stack(depth=1), "1GiB", **EXACT), rows(count=8)
    model(x).backward()
    model.blocks[0].register_forward_hook(lambda module, args, result: result * 0)
    assert model(x) == 0


@pytest.mark.parametrize("compiler", COMPILERS)
def test_floats_that_differ_by_layer(compiler):
    class Scaled(Block):
        def forward(self, x):
            return super().forward(x) * self.scale

    model = Stack(0)
    model.blocks.extend(Scaled(0.1 * place) for place in (1, 1, 2))
    for place, block in enumerate(model.blocks):
        block.scale = 1 / (place + 2)
    assert_blocks_train_as_eager(model, compiler=compiler)


def test_a_sign_that_alternates_with_the_layer():
    class Signed(Block):
        def forward(self, x):
            return super().forward(x) * (-1) ** self.index + 1

    model = Stack(0)
    model.blocks.extend(Signed() for _ in range(4))
    for index, block in enumerate(model.blocks):
        block.index = index
    assert_blocks_train_as_eager(model)


@pytest.mark.filterwarnings("ignore:Dynamo keeps compiling")
@pytest.mark.parametrize(
    "factor", [lambda i: (-1) ** i, lambda i: (-0.5) ** i, lambda i: ((i - 3) ** 3 > 0) + 1]
)
@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_a_negative_number_to_a_power_that_changes(factor, entry):
    def loss(x, step):
        return (x * factor(step)).sum()

    x, power = rows(count=2).requires_grad_(), torch.SymInt.__rpow__
    if entry == "compile":
        compiled = ac_compile.compile(loss, **EXACT)
    else:
        compiled = torch.compile(loss, backend=ac_compile.backend(**EXACT))
    torch.testing.assert_close(*([each(x, step) for step in range(1, 5)] for each in (compiled, loss)))
    assert torch.SymInt.__rpow__ is power


@pytest.mark.parametrize("entry", ["compile", "backend"])
def test_numpys_random_numbers_stay_numpys(entry):
    def loss(x):
        return (x * torch.from_numpy(np.random.rand(2, 1))).sum()

    def observed(function):
        np.random.seed(0)
        torch.manual_seed(0)
        return function(x), np.random.rand(), torch.rand(1)

    x = rows(count=2).requires_grad_()
    if entry == "compile":
        compiled = ac_compile.compile(loss, "1GiB", **EXACT)
    else:
        compiled = torch.compile(loss, backend=ac_compile.backend(**EXACT))
    torch.testing.assert_close(observed(compiled), observed(loss))
    assert not torch._dynamo.config.use_numpy_random_stream


def test_a_step_that_plans_and_a_step_that_is_traced_do_not_wait_for_each_other(monkeypatch):
    """One thread is inside Dynamo, about to add a precedent. The other starts a step that must plan."""
    model, failures = ac_compile.compile(Stack(depth=1), "1GiB", **EXACT), []
    is_tracing, is_planning = threading.Event(), threading.Event()
    foretell, begin = run.Run.add_precedent, run.Run._begin

    def slow_foretell(*args):
        is_tracing.set()
        is_planning.wait(1)  # It never comes if the other thread has to wait its turn.
        return foretell(*args)

    def planning_begin(*args, **kwargs):
        if is_tracing.is_set():
            is_planning.set()
            if not compile_lock.acquire(timeout=20):
                failures.append("deadlock")
                raise TimeoutError
            compile_lock.release()
        return begin(*args, **kwargs)

    monkeypatch.setattr(run.Run, "add_precedent", slow_foretell)
    monkeypatch.setattr(run.Run, "_begin", planning_begin)
    other = threading.Thread(target=lambda: is_tracing.wait(60) and model(rows(count=8)).backward())
    other.start()
    model(rows(count=8)).backward()
    other.join()
    assert is_planning.is_set() and not failures


@pytest.mark.slow
@pytest.mark.parametrize("budget", [None, "1GiB"])
def test_a_forward_with_no_gradient_draws_what_a_replay_outside_the_call_will(budget):
    """As a cached contrastive loss does. Its gradients are wrong if the two dropouts differ."""
    model, x, first_pass = Block(dropout=0.5), rows(count=64), []

    @torch.compiler.disable
    def stand_in_for(embeddings):
        first_pass.append(embeddings)
        return embeddings.detach().requires_grad_().sum()

    def loss_of(x):
        with torch.no_grad():
            embeddings = model(x)
        return stand_in_for(embeddings)

    compiled = ac_compile.compile(loss_of, budget)
    for seed in range(3):
        torch.manual_seed(seed)
        compiled(x).backward()
        torch.manual_seed(seed)
        torch.testing.assert_close(first_pass[-1], model(x))
