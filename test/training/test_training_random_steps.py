import pytest
from hypothesis import Phase, given, seed
from programs import Statement
from properties import quick
from step_programs import WAYS, Case, cases, check

from ac_compile.eager import snapshot
from ac_compile.watch import Functions, Recording

PARTS = tuple(tuple(Statement(op, 0, 1) for op in ("linear", "read_buffer_view", "mul")) for _ in range(3))


@pytest.mark.parametrize("way", WAYS)
def test_any_step_has_eagers_gradients_and_keeps_its_budget_or_warns(way):
    @seed(list(WAYS).index(way))
    @quick(4, phases=[Phase.generate])
    @given(cases(way))
    def holds(case):
        check(case)

    holds()


@pytest.mark.slow
@pytest.mark.assumption
def test_such_a_step_under_inductor():
    check(Case(PARTS, "region", calls=2, disturbance="a fused optimizer"), "inductor")


@pytest.mark.parametrize(
    ("owner", "name", "case", "complaint"),
    [
        (snapshot, "_seal_snapshots", Case(PARTS, "disabled method", 1, "parameters' data"), "not close"),
        (Functions, "dry_run", Case(PARTS, "custom Function"), "cannot be met"),
        (Recording, "_operator", Case(PARTS, "disabled function"), "in silence"),
    ],
    ids=["nothing is sealed", "a backward is only guessed", "eager code is not counted"],
)
def test_the_property_catches_a_planted_fault(monkeypatch, owner, name, case, complaint):
    monkeypatch.setattr(owner, name, lambda *_: None)
    with pytest.raises((AssertionError, RuntimeError), match=complaint):
        check(case)
