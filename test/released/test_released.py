"""What was stored with a release opens whole, and what was written against one keeps working."""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest
import torch
from store import batch, network

import ac_compile
from ac_compile import testing
from ac_compile.report.options import parser

HERE = Path(__file__).parent
# Each public callable with its parameters as they were released. Later ones must be optional.
SIGNATURES = {
    ac_compile.BudgetError: "message, floor",
    ac_compile.Partitioner: "budget=None",
    ac_compile.Plan: "peak, budget, solve_seconds, slowdown, saved, recomputed, at_peak, tiled=(), notes=()",
    ac_compile.allow_mutation_on_saved_tensors: "",
    ac_compile.backend: "budget=None, *, compiler='inductor', on_miss='raise', tiling=True",
    ac_compile.checkpoint: "function, *args, policy_fn=None, preserve_rng_state=True, **kwargs",
    ac_compile.checkpoint_module: "module, policy=None",
    ac_compile.compile: "model, budget=None, *, blocks=None, loss_only=False, **kwargs",
    ac_compile.explain: "model, args, kwargs=None, *, budget=None, device=None",
    ac_compile.list_operators: "function, /, *args, **kwargs",
    ac_compile.recompute: "policy=None",
    ac_compile.record_plans: "",
    testing.assert_matches_eager: "function, /, *args, kwargs=None, backend=None, rtol=None, atol=None, "
    "**compile_options",
    testing.assert_op_counts: "function, /, *args, forward=None, backward=None, partition_fn=None, "
    "decompositions=None",
    testing.count_ops: "gm, args, *, op=None, freq=None, freq_ge=None",
    testing.measure_peak: "step, /, *args, device=None, **kwargs",
}
FLAGS = (
    "--batch 2 --seq 4k --dtype bf16 --autocast fp16 --device a100-40gb --memory 24GB --budget 50% --quiet"
)


def gradients(model):
    return torch.autograd.grad(model(batch()).square().sum(), [*model.parameters()])


@pytest.fixture(scope="module")
def stored():
    return torch.load(HERE / "cc8aca1.pt", weights_only=False)


def test_a_stored_plan_opens(stored):
    assert isinstance(stored["plan"], ac_compile.Plan)
    assert str(dataclasses.replace(stored["plan"])) == stored["text"]


def test_a_stored_model_is_still_checkpointed_as_it_was(stored):
    model, plain = stored["checkpointed"], network()
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=0, atol=0)
    assert [block.forward.enabled for block in model] == [True, True, False]
    addmm, tanh = torch.ops.aten.addmm.default, torch.ops.aten.tanh.default
    assert model[1].forward.policy(addmm) and not model[1].forward.policy(tanh)
    assert testing.measure_peak(gradients, model) < testing.measure_peak(gradients, plain)


def keys_of(data, path=""):
    if isinstance(data, dict):
        return {key for name, value in data.items() for key in keys_of(value, f"{path}.{name}")}
    return {path}.union(*(keys_of(item, path) for item in data)) if isinstance(data, list) else {path}


def test_a_report_has_every_key_that_it_had(tmp_path):
    ac_compile.explain(network()[0][0], batch(), budget="1MiB", device="h100").to_json(tmp_path / "new.json")
    old, new = (json.loads(path.read_text()) for path in (HERE / "cc8aca1.json", tmp_path / "new.json"))
    assert keys_of(old) <= keys_of(new)


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_released_calls_still_bind(function):
    def described(parameters):
        """One that was required may gain a default."""
        optional = {name for name, each in released.items() if each.default is not each.empty}
        return [(each.name, each.kind, each.name in optional and each.default) for each in parameters]

    released = inspect.signature(eval(f"lambda {SIGNATURES[function]}: None")).parameters
    present = inspect.signature(function).parameters
    assert described(present[name] for name in present if name in released) == described(released.values())
    added = [each for name, each in present.items() if name not in released]
    assert all(each.kind is each.KEYWORD_ONLY and each.default is not each.empty for each in added)


def test_released_flags_still_parse():
    flags = f"plan model.py:make {FLAGS} --optimizer adamw-8bit --html a.html --json a.json"
    options = parser().parse_args(flags.split())
    assert (options.batch, options.seq, options.memory) == (2, 4096, 24 * 10**9)


def test_a_released_program_runs():
    model = network()
    expected = gradients(model)
    options = {"budget": "80%", "compiler": "aot_eager", "on_miss": "raise", "tiling": False}
    with ac_compile.record_plans() as plans:
        by_name = torch.compile(network(), backend="ac_compile", options=options)
        torch.testing.assert_close(gradients(by_name), expected)
    assert plans[0].peak <= plans[0].budget and plans[0].slowdown >= 1
    with pytest.raises(ac_compile.BudgetError) as refusal:
        torch.compile(model, backend=ac_compile.backend(100, compiler="aot_eager"))(batch())
    assert isinstance(refusal.value, RuntimeError) and refusal.value.floor > 100
    assert ac_compile.compile(model, blocks=torch.nn.Sequential, dynamic=False, **options) is model
    for _ in range(2):
        torch.testing.assert_close(gradients(model), expected)
    report = ac_compile.explain(network(), (batch(),), None, budget="80%", device="h100")
    assert report.fits and report.floor <= report.peak == report.plan.peak <= report.budget
    assert min(report.weights, report.gradients, report.activations, len(report.curve)) > 0
