"""Any program that checkpointing fits, whether or not anything can compile it."""

import copy
import functools
import threading
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.nn.parallel import DataParallel, parallel_apply
from torch.utils.checkpoint import checkpoint
from training_kit import EXACT, WIDTH, Block, Broken, Stack, check_half, rows, train

import ac_compile
from ac_compile.graph import compiled
from ac_compile.training.assessing import Assessor

pytestmark = pytest.mark.usefixtures("briefly")
COMPILERS = ["eager", "aot_eager"]


@contextmanager
def hearing():
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        yield (messages := [])
    messages += [str(each.message) for each in heard if "ac_compile" in each.filename]


def check_against_checkpointing(model, blocks_of, batches, **options):
    """At the very peak that checkpointing takes, from the first step. Returns the warnings."""
    theirs = copy.deepcopy(model)
    for block in blocks_of(theirs):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    usual, expected = train(theirs, batches)
    with hearing() as messages:
        peaks, found = train(ac_compile.compile(model, max(usual), **EXACT | options), batches)
    assert max(peaks) <= max(usual), (peaks, usual)
    torch.testing.assert_close(found, expected)
    return messages


class Skipping(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.adapter = nn.Sequential(nn.Linear(sizes[0], 2), nn.Linear(2, sizes[1]))

    def forward(self, x):
        return super().forward(x) + (self.adapter(x) if torch.rand(()) < 0.7 else 0)


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def forward(self, x):
        return self.second(self.first(x).tanh()) / 4


class Solver(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = Field()

    def forward(self, y):
        time = torch.zeros(())
        while time < 1:
            y, time = y + self.field(y) / 8, time + 1 / 12
        return y.square().mean()


class Dropping(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block(x) if torch.rand(()) < 0.8 else x
        return x.square().mean()


def adapted():
    model = Stack(0)
    model.blocks.extend(
        nn.Sequential(Skipping(WIDTH, 4 * WIDTH), nn.GELU(), Skipping(4 * WIDTH, WIDTH)) for _ in range(6)
    )
    return model


@pytest.mark.assumption
@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("build", "blocks_of"),
    [(adapted, lambda model: model.blocks), (Solver, lambda model: [model.field.first, model.field.second])],
    ids=["breaks inside Sequentials", "a loop that reads data"],
)
def test_checkpointings_peak_is_enough(build, blocks_of, compiler):
    check_against_checkpointing(build(), blocks_of, [(rows(),)] * 4, compiler=compiler)


def test_a_rarer_path_that_may_well_fit_is_no_reason_to_try_the_blocks_in_pieces(monkeypatch):
    """With these seeds the first two steps skip the adapters that the peak is in."""
    monkeypatch.setattr(torch, "manual_seed", lambda seed, usual=torch.manual_seed: usual(seed + 60))
    check_against_checkpointing(adapted(), lambda model: model.blocks, [(rows(),)] * 4)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_layers_that_are_skipped_at_random_never_pass_the_budget_in_silence(compiler):
    model, x = Dropping(depth=8), rows()
    budget = train(copy.deepcopy(model), [(x,)])[0][0] // 2
    ac_compile.compile(model, budget, **EXACT | {"compiler": compiler})
    for seed in range(8):
        torch.manual_seed(seed)
        model.zero_grad()
        with hearing() as messages:
            peak = ac_compile.testing.measure_peak(lambda: model(x).backward())
        assert peak <= budget or any("budget" in message for message in messages)


@pytest.mark.parametrize(("share", "repeated"), [(2.0, 0), (0.6, 4), (0.3, 7)])
def test_with_no_compiler_only_as_many_blocks_are_repeated_as_the_budget_needs(share, repeated, monkeypatch):
    monkeypatch.setattr(InstructionTranslator, "run", lambda _: pytest.fail("Dynamo traced something"))
    model, batches = Stack(depth=8, dropout=0.2), [(rows(),)] * 2
    check_half(model, batches, share=share, tolerance={"rtol": 0, "atol": 0}, compiler="eager")
    with ac_compile.record_plans() as plans:
        train(model, batches[:1])
    assert plans[0].notes == (f"the step recomputes {repeated} of its 8 uncompiled blocks",)


def test_returned_logits_count_only_if_the_caller_keeps_them():
    class Labelling(Stack):
        def forward(self, x):
            logits = x.repeat(1, 8)
            return {"loss": super().forward(x) + logits.mean(), "logits": logits}

    def dropping():
        model(x)["loss"].backward()
        model.zero_grad()

    def keeping():
        outputs = model(x)
        outputs["loss"].backward()
        model.zero_grad()

    model, x = ac_compile.compile(Labelling(), "min", compiler="eager"), rows()
    budget = int(1.02 * ac_compile.testing.measure_peak(dropping))
    ac_compile.compile(model, budget, compiler="eager")
    with hearing() as messages:
        assert max(ac_compile.testing.measure_peak(dropping) for _ in range(3)) <= budget
    assert not messages
    with pytest.warns(UserWarning, match="budget"):
        assert ac_compile.testing.measure_peak(keeping) > budget


def test_with_no_compiler_lengths_may_change():
    batches = [(rows(count=count),) for count in (600, 1024, 700, 1000, 200, 210, 1024)]
    peaks, budget = check_half(Stack(), batches, compiler="eager")
    assert peaks[-1] > 0.75 * budget


def test_a_backend_cannot_do_without_a_compiler():
    with pytest.raises(ValueError, match=r"ac_compile.compile\(function, budget, compiler='eager'\)"):
        ac_compile.backend("1GiB", compiler="eager")


@pytest.mark.slow
@pytest.mark.assumption
def test_a_machine_with_no_compiler_trains_within_the_budget_and_is_told_once():
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        (message,) = check_against_checkpointing(
            Stack(), lambda model: model.blocks, [(rows(),)] * 3, compiler="inductor"
        )
    assert "InvalidCxxCompiler" in message and "Install a compiler" in message


def failing_where(monkeypatch, fails):
    within = compiled.CompiledGraph.within

    def failing(graph, limits, *rest):
        if fails(graph.source.kept.module.code, limits):
            raise RuntimeError("no kernel for this")
        return within(graph, limits, *rest)

    monkeypatch.setattr(compiled.CompiledGraph, "within", failing)


def test_a_block_that_fails_to_compile_is_the_only_one_left_uncompiled(monkeypatch):
    class Odd(Block):
        def forward(self, x):
            return super().forward(x).atan()

    failing_where(monkeypatch, lambda code, _: "atan" in code)
    model = Stack(depth=5)
    model.blocks[2] = Odd()
    with ac_compile.record_plans() as plans, hearing() as messages:
        check_half(model, [(rows(),)] * 3)
    (message,) = messages
    assert "blocks.2" in message and "no kernel for this" in message
    assert any("of its 1 uncompiled blocks" in note for note in plans[-1].notes)


def test_a_faster_plan_that_fails_to_compile_leaves_the_lowest(monkeypatch):
    failing_where(monkeypatch, lambda _, limits: min(limits.peak, limits.held) > 1)
    with pytest.warns(UserWarning, match="Could not compile.*no kernel for this"):
        peaks, _ = check_half(Broken(), [(rows(),)] * 3)
    assert peaks[2] <= peaks[0]


@pytest.mark.assumption
def test_a_frame_on_which_dynamo_fails_runs_uncompiled(monkeypatch):
    monkeypatch.setattr(InstructionTranslator, "run", lambda _: {}["a bug"])
    (message,) = check_against_checkpointing(Stack(), lambda model: model.blocks, [(rows(),)] * 2)
    assert "a bug" in message


@pytest.mark.assumption
def test_a_block_that_unrolls_a_long_loop_is_left_uncompiled_and_the_others_are_not():
    class Scan(Block):
        def forward(self, x):
            state, states = 0, []
            for part in super().forward(x).chunk(256):
                state = (state * 0.5 + part).tanh()
                states.append(state)
            return torch.cat(states)

    model = Stack(depth=4)
    model.blocks[1], model.blocks[2] = Scan(), Scan()
    with ac_compile.record_plans() as plans:
        (message,) = check_against_checkpointing(model, lambda model: model.blocks, [(rows(),)] * 2)
    assert "blocks.1 (Scan)" in message and "unrolled" in message
    assert any("of its 2 uncompiled blocks" in note for note in plans[-1].notes)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_model_is_left_as_it_was_found_even_by_a_step_that_fails(compiler):
    def attributes():
        return [set(vars(module)) - {"_compiled_call_impl"} for module in model.modules()]

    model = Dropping(depth=3)
    before = attributes()
    step = ac_compile.compile(lambda x: model(x), "1GiB", **EXACT | {"compiler": compiler})
    step(rows(count=8)).backward()
    assert attributes() == before
    with pytest.raises(RuntimeError):
        step(torch.zeros(8, WIDTH + 1))
    assert attributes() == before


def test_a_step_with_many_custom_functions_is_judged_twice_and_no_more(monkeypatch):
    class Same(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x.clone())

    judged, assess = [], Assessor.assess
    monkeypatch.setattr(Assessor, "assess", lambda *args: judged.append(0) or assess(*args))
    step = ac_compile.compile(
        lambda x: functools.reduce(lambda y, _: Same.apply(y).sin(), range(50), x), "1GiB", compiler="eager"
    )
    step(rows(count=8).requires_grad_()).sum().backward()
    assert len(judged) == 2


def test_a_length_is_not_judged_again_because_another_has_been_planned(monkeypatch):
    step = ac_compile.compile(Stack(), "1GiB", compiler="eager")
    train(step, [(rows(count=count),) for count in (60, 64, 64, 64, 64)])
    train(step, [(rows(count=1024),)] * 3)
    judged, assess = [], Assessor.assess
    monkeypatch.setattr(Assessor, "assess", lambda *args: judged.append(0) or assess(*args))
    train(step, [(rows(count=64),)])
    assert not judged


def test_a_model_under_a_device_map_runs_uncompiled_through_its_hooks():
    hooks = pytest.importorskip("accelerate.hooks")
    model, batches = Stack(), [(rows(),)] * 2
    usual, expected = train(copy.deepcopy(model), batches)
    model.hf_device_map = {"blocks.0": "cpu", "blocks.1": "cpu:0"}
    for block in model.blocks:
        hooks.add_hook_to_module(block, hooks.AlignDevicesHook(execution_device="cpu"))
    forwards = [block.forward for block in model.blocks]
    with ac_compile.record_plans() as plans:
        peaks, found = train(ac_compile.compile(model, usual[0] // 2), batches)
    torch.testing.assert_close(found, expected)
    assert max(peaks) <= usual[0] // 2 and "uncompiled blocks" in plans[-1].notes[0]
    assert [block.forward for block in model.blocks] == forwards


@pytest.mark.assumption
def test_data_parallel_over_several_devices_is_refused_with_the_remedy():
    wrapped = DataParallel(Stack(depth=1))
    step = ac_compile.compile(lambda x: wrapped(x), "1GiB", compiler="eager")
    if not wrapped.device_ids:
        step(rows(count=8)).backward()
    wrapped.device_ids = [0, 1]
    with pytest.raises(RuntimeError, match="Use DistributedDataParallel"):
        ac_compile.compile(lambda x: wrapped(x), "1GiB")(rows(count=8))

    model, errors = ac_compile.compile(Stack(depth=1), "1GiB"), []

    def replica():
        try:  # A CPU has no replicas, so this is only a frame of the module that would run them.
            eval("model(x)", {"__name__": parallel_apply.__module__, "model": model, "x": rows(count=8)})
        except RuntimeError as error:
            errors.append(str(error))

    (thread := threading.Thread(target=replica)).start()
    thread.join()
    assert "Use DistributedDataParallel" in errors[0]
