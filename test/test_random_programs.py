from dataclasses import replace

import batch_programs
import pytest
import torch
from helpers import COMPILERS
from hypothesis import Phase, example, given, seed
from hypothesis import strategies as st
from programs import Statement, programs
from properties import budgets, check, quick

from ac_compile.emit import replay
from ac_compile.lift import facts
from ac_compile.lift.facts import Facts
from ac_compile.tiling import early
from ac_compile.tiling.region import Region

# Drawn at large, it takes dozens of programs to reach the faults that these show.
WIDE_REGIONS = batch_programs.Case((("wide",),) * 5, "values", None)
EMPTY_MASKS = batch_programs.lowest_cases.map(lambda case: replace(case, end="empty mask"))


def test_any_program_under_any_budget_trains_bitwise_like_eager(device):
    @seed(1)
    @quick(25)
    @given(programs, budgets, st.booleans())
    def holds(statements, budget, tagged):
        check(statements, budget, tagged, device)

    holds()


@pytest.mark.parametrize(
    "ops",
    [
        pytest.param(
            ["write_buffer_row", "cast", "write_buffer", "write_buffer_row", "max"], id="a copy of a view"
        ),
        pytest.param(
            ["transpose", "dropout", "layer_norm", "cast", "transpose"], id="strides unlike the fake's"
        ),
    ],
)
def test_programs_that_once_went_over(ops):
    check(tuple(Statement(op, 0, 1) for op in ops), "min", tagged=False)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        pytest.param(replay, "replay", lambda draw, state: None, id="repeats draw afresh"),
        pytest.param(Facts, "is_stale", lambda self, source, reader: False, id="repeats read mutated inputs"),
    ],
)
def test_the_property_catches_a_planted_fault(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)

    @seed(1)
    @quick(60, phases=[Phase.generate], report_multiple_bugs=False)
    @given(programs)
    def holds(statements):
        check(statements, None)

    with pytest.raises((AssertionError, RuntimeError), match=r"\.grad|modified by an inplace operation"):
        holds()


@pytest.mark.parametrize("compiler", COMPILERS)
def test_any_program_on_a_batch_keeps_to_eagers_gradients_and_to_its_plan(compiler):
    plans = []

    @seed(1)
    @quick(10 if compiler == "aot_eager" else 2)
    @example(batch_programs.Case(("linear",), "entropy", "min"))
    @given(batch_programs.cases)
    def holds(case):
        plans.append(batch_programs.check(case, compiler))

    holds()
    assert any(plan.tiled for plan in plans)


def test_the_program_that_shows_lost_edges_passes_with_them():
    batch_programs.check(WIDE_REGIONS)


def growing_past_the_shortest_rows(grow):
    return lambda region, *args, least_rows=None, **kwargs: grow(region, *args, **kwargs)


def scaling_zeros_too(builder, gradient, factor):
    return builder.call(torch.ops.aten.mul.Tensor, gradient, factor)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "cases", "complaint"),
    [
        (
            facts,
            "region_edges",
            lambda *_: set(),
            st.just(WIDE_REGIONS),
            "far above eager's",
        ),
        (
            Region,
            "grow",
            growing_past_the_shortest_rows(Region.grow),
            batch_programs.lowest_cases,
            "grad|shape|size",
        ),
        (
            early,
            "_times",
            scaling_zeros_too,
            EMPTY_MASKS,
            "grad is not eager's",
        ),
    ],
    ids=["regions lose their edges", "tiles outnumber a slice's rows", "zero times infinity"],
)
def test_the_programs_on_a_batch_catch_a_planted_fault(monkeypatch, owner, name, fault, cases, complaint):
    monkeypatch.setattr(owner, name, fault)

    @seed(1)
    @quick(200, phases=[Phase.generate], report_multiple_bugs=False)  # It stops at the first catch.
    @given(cases)
    def holds(case):
        batch_programs.check(case)

    with pytest.raises((AssertionError, RuntimeError), match=complaint):
        holds()
