import pytest
from hypothesis import Phase, given, seed
from hypothesis import strategies as st
from programs import Statement, programs
from properties import budgets, check, quick

from ac_compile.emit import replay
from ac_compile.lift.facts import Facts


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
