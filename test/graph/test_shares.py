"""A share is of the peak that the step really has with no budget, whichever way it is asked for."""

import copy
from uuid import uuid4

import pytest
import torch
from helpers import Blocks, plan_and_peak
from torch._inductor.async_compile import AsyncCompile

import ac_compile
from ac_compile.graph import CompiledGraph, Reach, Setup, Source, caching
from ac_compile.lift import Target
from ac_compile.lift.memory import Ruler

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly")]


def test_backend_compile_and_explain_take_half_of_the_measured_peak(monkeypatch):
    """The planner's own figures are made a third too high, as they have been on a GPU."""
    honest = Ruler.tensor
    monkeypatch.setattr(
        Ruler, "tensor", lambda self, tensor: (size := honest(self, tensor)) + size // 3000 * 1000
    )
    monkeypatch.setattr(caching, "_source_hash", uuid4().__str__)
    model, x = Blocks(depth=4), torch.randn(1024, 16)
    _, usual = plan_and_peak(model, ac_compile.backend(), x)
    assert ac_compile.explain(model, x).peak > 1.2 * usual

    by_backend, _ = plan_and_peak(model, ac_compile.backend("50%"), x)
    with ac_compile.record_plans() as plans:
        ac_compile.compile(copy.deepcopy(model), "50%")(x)
    assert by_backend.budget == plans[0].budget == ac_compile.explain(model, x, budget="50%").budget
    assert by_backend.budget == pytest.approx(usual / 2, rel=1e-3)


def test_no_kernel_is_compiled_to_learn_that_peak(monkeypatch):
    peaks = []

    def backend(module, inputs):
        graph = CompiledGraph(Source(module, inputs), Setup(Target(fused=True), may_tile=False))
        peaks.append(graph.unbudgeted(Reach.CALL).peak)
        return module.forward

    model, x = Blocks(depth=4), torch.randn(1024, 16)
    with monkeypatch.context() as patch:
        patch.setattr(caching, "_source_hash", uuid4().__str__)
        patch.setattr(AsyncCompile, "cpp_pybinding", None)
        torch.compile(model, backend=backend)(x)
    assert peaks == [plan_and_peak(model, ac_compile.backend(), x)[0].peak]
