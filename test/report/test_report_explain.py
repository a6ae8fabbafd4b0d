import contextlib
import copy
import json
import logging

import pytest
import torch
from properties import brief_search
from report_models import BATCH, HIDDEN, LAYERS, PARAMETERS, UP_LINE, WIDTH, Block, Stack, stack
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ac_compile
from ac_compile import explain

pytestmark = pytest.mark.usefixtures("briefly")
HIDDEN_BYTES = 4 * BATCH * HIDDEN


def data_of(report, folder):
    report.to_json(folder / "report.json")
    return json.loads((folder / "report.json").read_text())


def rows(data, **wanted):
    return [row for row in data["tensors"] if wanted.items() <= row.items()]


@pytest.fixture(scope="module")
def roomy():
    with brief_search():
        return explain(*stack(), budget="1GiB")


def test_weights_gradients_and_activations_are_given_apart(roomy, tmp_path):
    data = data_of(roomy, tmp_path)
    assert roomy.weights == roomy.gradients == 4 * PARAMETERS
    assert data["inputs"] == 4 * BATCH * WIDTH
    assert LAYERS * HIDDEN_BYTES < roomy.activations <= roomy.peak
    assert data["total"] == roomy.weights + data["inputs"] + roomy.peak
    assert roomy.fits and not data["estimate"] and "estimate" not in str(roomy)


def test_equal_layers_are_one_row_with_their_module_line_and_reason(roomy, tmp_path):
    (row,) = rows(data_of(roomy, tmp_path), module="blocks.{0-2}.up", fate="saved")
    assert (row["op"], row["source"], row["count"]) == ("mm", f"report_models.py:{UP_LINE}", LAYERS)
    assert (row["shape"], row["nbytes"], row["why"]) == ([BATCH, HIDDEN], HIDDEN_BYTES, "costly to repeat")
    line = f"3 x mm float32[{BATCH}, {HIDDEN}] blocks.{{0-2}}.up (report_models.py:{UP_LINE})"
    assert line in str(roomy) and line in str(roomy.plan)


def test_the_curve_runs_from_the_fastest_step_down_to_the_floor(roomy):
    peaks, slowdowns = zip(*roomy.curve, strict=True)
    assert len(peaks) > 2
    assert list(peaks) == sorted(set(peaks), reverse=True) and list(slowdowns) == sorted(set(slowdowns))
    assert (peaks[0], slowdowns[0], peaks[-1]) == (roomy.peak, 1.0, roomy.floor)


def test_the_floor_fits_and_a_budget_far_below_it_is_reported_not_raised(roomy, tmp_path):
    at_floor, below = explain(*stack(), budget=roomy.floor), explain(*stack(), budget="1KiB")
    assert at_floor.fits and at_floor.peak <= roomy.floor
    assert rows(data_of(at_floor, tmp_path), op="mm", fate="recomputed", why="to meet the budget")
    assert not below.fits and below.peak == below.floor == roomy.floor
    assert "Does not fit: the budget is 1.0 KiB" in str(below)


@pytest.mark.slow
def test_the_peak_is_near_what_the_allocator_sees(device):
    model, (x,) = stack(batch=2048, layers=2)
    model, x = model.to(device), x.to(device)
    report = explain(model, (x,), budget="1GiB")
    compiled = torch.compile(model, backend=ac_compile.backend("1GiB"))
    compiled(x).backward()
    model.zero_grad()
    measured = ac_compile.testing.measure_peak(lambda: compiled(x).backward())
    assert report.peak == pytest.approx(measured, rel=0.08)


class Stateful(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.5))
        self.calls, self.seen, self.breaks = 0, [], breaks

    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.layers(x.mul_(2)).sum()


@pytest.mark.assumption
@pytest.mark.parametrize("breaks", [False, True])
def test_nothing_changes_in_the_model_its_inputs_or_the_generator(breaks):
    model, x = Stateful(breaks), torch.ones(BATCH, WIDTH)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad(), ac_compile.record_plans() as plans:
        report = explain(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.calls, model.seen, plans) == (0, [], [])
    assert x.eq(1).all() and torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert "layers.0" in {tensor.module for tensor in report.plan.saved}
    assert ("has a graph break" in str(report)) == breaks


@pytest.mark.assumption
def test_a_meta_model_larger_than_any_machine_is_estimated_for_an_absent_gpu():
    side = 2**20
    with torch.device("meta"):
        model, x = nn.Sequential(nn.Linear(side, side, bias=False)), torch.empty(4, side)
    weight = model[0].weight
    report = explain(model, x, device="A100 40GB")
    assert report.weights == 4 * side**2 and report.gradients == pytest.approx(report.weights, rel=1e-4)
    assert not report.fits and "4.0 TiB are held before the step" in str(report)
    assert "an estimate" in str(report)
    assert model[0].weight is weight and weight.is_meta


class Autocasting(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return super().forward(x)


@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast_for_cuda_counts_on_an_absent_gpu(is_inside):
    with torch.device("meta"):
        layers, x = [nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 1)], torch.empty(2**16, 64)
    full = explain(nn.Sequential(*layers), x, device="a100-40gb").peak
    with contextlib.nullcontext() if is_inside else torch.autocast("cuda", torch.bfloat16):
        halved = explain((Autocasting if is_inside else nn.Sequential)(*layers), x, device="a100-40gb").peak
    assert halved == pytest.approx(full / 2, rel=0.1)
    assert torch.autocast("cuda", enabled=False).device == "cuda" and not torch.is_autocast_enabled("cpu")


class Attends(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, None, 0.1).sum()


@pytest.mark.assumption
def test_attention_with_dropout_holds_no_scores_on_an_absent_gpu():
    length = 4096
    x = torch.empty(1, 1, length, 8, device="meta", requires_grad=True)
    assert explain(Attends(), x, device="a100-40gb").peak < length**2


def test_tied_and_frozen_weights_count_once_and_get_no_gradient():
    model, args = stack(layers=2)
    model.blocks[1].up.weight = model.blocks[0].up.weight
    model.blocks[0].down.requires_grad_(False)
    report = explain(model, args)
    assert (report.weights, report.gradients) == (3 * 4 * WIDTH * HIDDEN, 2 * 4 * WIDTH * HIDDEN)


def test_a_function_with_keywords_and_a_checkpoint(tmp_path):
    block = Block()

    def loss(*, x):
        return checkpoint(block, x, use_reentrant=False).sum()

    report = explain(loss, (), {"x": torch.randn(BATCH, WIDTH)})
    assert report.weights == 2 * 4 * WIDTH * HIDDEN
    assert rows(data_of(report, tmp_path), op="mm", fate="recomputed", why="tagged to be recomputed")


class Branches(Block):
    def forward(self, x):
        return self.up(x) if x.sum() > 0 else x


@pytest.mark.assumption
@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        (("gpt2", ()), {}, TypeError, "model is a str"),
        ((Block(), 3), {}, TypeError, "args is a int"),
        ((Block(), (), [1]), {}, TypeError, "kwargs is a list"),
        (stack(), {"budget": "lots"}, ValueError, "budget='lots'"),
        (stack(), {"device": "tpu"}, ValueError, "device='tpu' is not known. Use one of cpu, cuda, a100"),
        (stack(), {"device": "cuda:99"}, ValueError, "not in this machine. For an estimate"),
        ((nn.LazyLinear(2), torch.ones(2)), {}, ValueError, "lazy parameters"),
        ((Block().requires_grad_(False), torch.ones(WIDTH)), {}, ValueError, "no backward"),
        ((Block(), torch.ones(2, 3)), {}, ValueError, r"fails on these inputs.*report_models.py:\d+"),
        ((Block(), ()), {}, ValueError, "fails on these inputs.*'x'"),
        ((Branches(), torch.ones(WIDTH)), {}, ValueError, r"without its data.*test_report_explain.py:\d+"),
    ],
)
def test_bad_input_is_named(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        explain(*arguments, **keywords)


def test_the_step_never_runs_for_real_when_compiling_is_switched_off():
    model = Stateful(breaks=False)
    with torch._dynamo.config.patch(disable=True), pytest.raises(ValueError, match="switched off"):
        explain(model, torch.ones(BATCH, WIDTH))
    assert model.calls == 0


@pytest.mark.assumption
@pytest.mark.parametrize("compile_it", [torch.compile, ac_compile.compile])
def test_a_model_that_is_compiled_already_is_explained_as_written(compile_it):
    model = compile_it(Stack(layers=1))
    attributes = dict(vars(model))
    report = explain(model, stack()[1])
    assert "blocks.0.up" in {tensor.module for tensor in report.plan.saved}
    assert report.plan.notes == () and vars(model) == attributes


@pytest.fixture
def logger():
    logger = logging.getLogger("ac_compile")
    before = list(logger.handlers), logger.level, logger.propagate
    yield logger
    logger.handlers[:], level, logger.propagate = before
    logger.setLevel(level)


@pytest.mark.parametrize(("value", "printed"), [("1", 1), (" True", 1), ("0", 0), ("", 0)])
def test_the_switch_prints_each_plan(value, printed, logger, monkeypatch, capsys):
    monkeypatch.setenv("AC_COMPILE_LOG", value)
    ac_compile.report.logs.log_if_asked()
    model, args = stack(layers=1)
    torch.compile(model, backend=ac_compile.backend(compiler="aot_eager"))(*args)
    assert capsys.readouterr().err.count("[ac_compile] Plan: peak") == printed


def test_an_unknown_value_of_the_switch_is_named(logger, monkeypatch):
    monkeypatch.setenv("AC_COMPILE_LOG", "loud")
    with pytest.warns(UserWarning, match="AC_COMPILE_LOG='loud' is not known"):
        ac_compile.report.logs.log_if_asked()


def test_a_tiled_plan_near_an_absent_gpus_floor_says_that_compiling_may_need_more():
    head, x, labels = nn.Linear(16, 2**15), torch.zeros(1024, 16), torch.zeros(1024, dtype=torch.long)
    step = lambda x, labels: F.cross_entropy(head(x), labels)  # noqa: E731
    low, roomy = (explain(step, (x, labels), budget=each, device="t4") for each in ("min", "1GiB"))
    assert low.plan.tiled and "near the floor" in str(low) and "near the floor" not in str(roomy)


@pytest.mark.slow
def test_the_floor_on_this_machine_is_what_compile_builds():
    model, (x,) = stack(batch=8 * BATCH, layers=2)
    floor = explain(model, x).floor
    with ac_compile.record_plans() as plans:
        seen = ac_compile.testing.measure_peak(lambda: ac_compile.compile(model, floor)(x).backward())
    assert plans[-1].tiled and seen <= floor <= 1.08 * seen


@pytest.mark.assumption
def test_dynamos_rules_are_left_as_they_were():
    class Broken(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x).sum()

    rules = (
        torch._dynamo.trace_rules._allowed_callable_ids,
        torch._dynamo.trace_rules._disallowed_callable_ids,
    )
    explain(nn.Linear(4, 4), torch.randn(4, 4))  # Dynamo fills them on first use.
    before = [set(ids()) for ids in rules]
    assert "graph break" in str(explain(Broken(4, 4), torch.randn(4, 4)))
    assert [set(ids()) for ids in rules] == before
