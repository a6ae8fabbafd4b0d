"""A long wait says what it is for, and a short one says nothing."""

import re
import time

import pytest
import torch

import ac_compile
from ac_compile.graph import compiled, frontiers, lowering, progress

LINE = r"\[ac_compile +\d+ s\] graph \d+, within 1.0 MiB: "


@pytest.fixture
def printed(monkeypatch, capsys):
    """Compiles a graph whose planning lasts until the printer has looked at it."""
    plan, fresh = frontiers.Frontiers.plan, progress.Progress()
    monkeypatch.setattr(frontiers.Frontiers, "plan", lambda *args: time.sleep(0.3) or plan(*args))
    monkeypatch.setattr(progress, "LOOK_EVERY", 0.01)
    monkeypatch.delenv(progress.SWITCH, raising=False)
    for module in (compiled, lowering):
        monkeypatch.setattr(module, "progress", fresh)

    def run(quiet_seconds, budget="1MiB"):
        monkeypatch.setattr(progress, "QUIET", quiet_seconds)
        backend = ac_compile.backend(budget, compiler="aot_eager")
        torch.compile(lambda x: x.sin().sum(), backend=backend)(torch.ones(4, requires_grad=True))
        captured = capsys.readouterr()
        assert not captured.out
        return [line for line in captured.err.splitlines() if "ac_compile" in line]

    return run


def test_a_long_wait_names_each_stage_once_and_then_its_end(printed):
    lines = printed(quiet_seconds=0)
    assert sum(bool(re.fullmatch(LINE + r"planning \(2 of 4\)", line)) for line in lines) == 1
    assert re.fullmatch(LINE + "done", lines[-1])


@pytest.mark.parametrize("budget", ["100%", None])
def test_only_a_run_with_no_budget_is_said_to_have_none(printed, budget):
    lines = printed(quiet_seconds=0, budget=budget)
    assert lines and any("with no budget" in line for line in lines) == (budget is None)


def test_a_short_wait_is_silent(printed):
    assert printed(quiet_seconds=3600) == []


@pytest.mark.parametrize("value", ["0", " Off ", "false"])
def test_it_can_be_turned_off(printed, monkeypatch, value):
    monkeypatch.setenv("AC_COMPILE_PROGRESS", value)
    assert printed(quiet_seconds=0) == []


def test_only_the_first_rank_prints(printed, monkeypatch):
    ranks = type(
        "Ranks", (), {"is_available": lambda: True, "is_initialized": lambda: True, "get_rank": lambda: 1}
    )
    monkeypatch.setattr(progress, "dist", ranks)
    assert printed(quiet_seconds=0) == []
