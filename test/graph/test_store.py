"""What is kept beside Inductor's caches does not grow for ever."""

import os

import pytest

from ac_compile.graph import Cost, store


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for name in ("MOST_TRACES", "MOST_SEARCHES", "MOST_JOBS", "MOST_LIMITS"):
        monkeypatch.setattr(store, name, 3)
    return tmp_path / "ac_compile"


def age(folder):
    """A file's time moves in ticks that are longer than these tests."""
    for path in folder.rglob("*"):
        os.utime(path, (older := path.stat().st_mtime - 1, older))


def test_searches_that_are_still_used_outlast_the_others(folder):
    searched = []

    def ask(trace, question):
        store.remembered(trace, question, lambda: searched.append((trace, question)) or [Cost(1, 1, 1.0)])
        age(folder)

    for number in range(6):
        for trace, question in (("used", "often"), ("used", number), (f"once {number}", 0)):
            ask(trace, question)
    assert searched.count(("used", "often")) == 1
    assert len(list(folder.rglob("*.json"))) == 5


def test_autos_notes_are_bounded(folder):
    for job in range(5):
        for limit in range(1, 6):
            assert store.usual_limit(f"job {job}", range(limit, limit + 1), limit) == limit
            age(folder)
    assert sum(path.is_file() for path in folder.rglob("*")) == 9
