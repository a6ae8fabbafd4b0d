"""What a start spares: compiling for each length or for a refusal, and tracing in a second process."""

import json
import multiprocessing
from pathlib import Path
from uuid import uuid4

import pytest
import torch
from torch import nn
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.cache_dir_utils import cache_dir

import ac_compile
from ac_compile.graph import CompiledGraph, caching, compiled, store
from ac_compile.graph.limits import Cost
from ac_compile.graph.lowering import Lowering
from ac_compile.lift.memory import Ruler
from ac_compile.testing import measure_peak

pytestmark = pytest.mark.usefixtures("briefly")


class Regressor(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)) for _ in "ab")
        self.breaks = breaks

    def forward(self, x):
        x = self.first(self.first(x))
        if self.breaks:
            torch._dynamo.graph_break()
        return self.second(self.second(x)).square().mean()


def gradients(model, x):
    return torch.autograd.grad(model(x), list(model.parameters()))


def run(model, lengths, budget):
    """Checks each step against eager, and returns the last one's plans."""
    eager = Regressor()
    eager.load_state_dict(model.state_dict())
    ac_compile.compile(model, budget, dynamic=True)
    for length in lengths:
        x = torch.randn(length, 8)
        with ac_compile.record_plans() as plans:
            torch.testing.assert_close(gradients(model, x), gradients(eager, x))
        assert measure_peak(lambda x=x: gradients(model, x)) <= plans[0].budget
    return plans


@pytest.fixture
def traced(monkeypatch):
    """For each joint graph that is partitioned, whether its kernels are compiled."""
    seen, partition = [], Lowering._partition

    def noting(lowering, *args, **kwargs):
        seen.append(lowering.has_kernels)
        return partition(lowering, *args, **kwargs)

    monkeypatch.setattr(Lowering, "_partition", noting)
    return seen


@pytest.mark.assumption
@pytest.mark.slow
def test_code_for_one_length_serves_others_with_their_own_peaks(traced):
    model = Regressor()
    (plan,) = run(model, (1024, 2048, 4096), "1GiB")
    assert sum(traced) <= 1
    x = torch.randn(4096, 8)
    assert measure_peak(lambda: gradients(model, x)) == pytest.approx(plan.peak, abs=64)
    assert any("up to 4096" in note for note in plan.notes)


@pytest.mark.slow
def test_a_length_that_the_code_would_not_fit_gets_another_plan():
    (plan,) = run(Regressor(), (256, 4096), "3MiB")
    assert plan.recomputed or plan.tiled


@pytest.mark.slow
@pytest.mark.parametrize("breaks", [False, True])
def test_a_second_start_traces_nothing(breaks, traced):
    first = run(Regressor(breaks), (256, 1024), "70%")
    torch.compiler.reset()
    traced.clear()
    assert run(Regressor(breaks), (256, 1024), "70%") == first
    assert traced == []


@pytest.mark.slow
def test_code_from_the_cache_is_offered_with_its_own_peak_and_not_the_planners(monkeypatch):
    def noting(graph, *args, costs=CompiledGraph.costs):
        offered[-1].append(costs(graph, *args))
        return offered[-1][-1]

    offered, honest = [], Ruler.tensor
    monkeypatch.setattr(Ruler, "tensor", lambda *args: honest(*args) * 9 // 8)
    monkeypatch.setattr(caching, "_source_hash", uuid4().__str__)
    monkeypatch.setattr(CompiledGraph, "costs", noting)
    monkeypatch.setattr(compiled, "remembered", lambda trace, question, search: search())
    for _ in range(2):
        torch.compiler.reset()
        offered.append([])
        run(Regressor(breaks=True), (256,), "70%")
    assert offered[0] and offered[0] == offered[1]


@pytest.mark.parametrize("spoil", [lambda text: text[:9], lambda _: "", lambda _: "[]", lambda _: '{"a": 1}'])
def test_a_spoilt_file_is_searched_for_again(spoil, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    old, new = [Cost(3, 2, 0.5)], [Cost(4, 1, 0.25)]
    assert store.remembered("trace", "question", lambda: old) == old
    assert store.remembered("trace", "question", lambda: new) == old
    (file,) = Path(cache_dir()).rglob("*.json")
    file.write_text(spoil(file.read_text()))
    assert store.remembered("trace", "question", lambda: new) == new
    assert json.loads(file.read_text()) == [[4, 1, 0.25, 0]]


def test_a_store_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "ac_compile").touch()  # Permissions would not stop a test that runs as root.
    assert store.remembered("trace", "question", lambda: [Cost(3, 2, 0.5)]) == [Cost(3, 2, 0.5)]


@pytest.mark.slow
def test_two_processes_that_store_at_once_leave_one_whole_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    context = multiprocessing.get_context("fork")
    answers, both_missed = ([Cost(3, 2, 0.5)] * 500, [Cost(4, 1, 0.25)] * 900), context.Barrier(2)

    def write(answer):
        def search():
            both_missed.wait(60)
            return answer

        for question in range(20):
            assert store.remembered("trace", question, search) == answer

    writers = [context.Process(target=write, args=(answer,), daemon=True) for answer in answers]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(120)
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert all(store.remembered("trace", question, list) in answers for question in range(20))


def with_backend(model, *args, **options):
    return torch.compile(model, backend=ac_compile.backend(*args, **options))


@pytest.mark.slow
@pytest.mark.parametrize("entry", [with_backend, ac_compile.compile])
def test_a_hopeless_budget_is_refused_with_no_kernel_compiled(entry, monkeypatch):
    x = torch.randn(1024, 8)
    with monkeypatch.context() as patch, pytest.raises(ac_compile.BudgetError) as refusal:
        patch.setattr(caching, "_source_hash", uuid4().__str__)
        patch.setattr(AsyncCompile, "cpp_pybinding", None)
        entry(Regressor(), 1000)(x)
    torch.compiler.reset()
    model = Regressor()
    expected = gradients(model, x)
    with pytest.warns(UserWarning, match="on_miss"):
        torch.testing.assert_close(gradients(model := entry(model, 1000, on_miss="warn"), x), expected)
    assert measure_peak(lambda: gradients(model, x)) <= refusal.value.floor
