import pytest

from ac_compile.tiling import offers


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes tensors of a few KiB worth tiling."""
    monkeypatch.setattr(offers, "LEAST_BYTES", 2**13)
