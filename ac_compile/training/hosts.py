"""The host memory of one run, and what the user is told when there is less of it than they offered."""

from __future__ import annotations

import tempfile
import warnings

import torch

from ..offload import HostPool
from ..plan import format_bytes
from ..step import Host


class Hosts:
    """A model may move to its device after `compile`, so the pool is made when a step asks."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._device: torch.device | None = None
        self._pool: HostPool | None = None
        self._told: Exception | None = None

    def host_of(self, device: torch.device) -> Host:
        return pool.host if (pool := self.pool_of(device)) else Host()

    def pool_of(self, device: torch.device) -> HostPool | None:
        if self._nbytes and device != self._device:
            self._device, self._pool = device, None
            if cause := _why_not(device):
                warnings.warn(f"offload= is ignored, as {cause}. The step recomputes instead.", stacklevel=2)
            else:
                self._pool = HostPool(self._nbytes, device)
        return self._pool

    def warn_of_refusal(self) -> None:
        if self._pool is None or self._pool.refusal is self._told:
            return
        self._told = self._pool.refusal
        is_file = self._pool.device.type == "cpu"
        remedy = f"Free space in {tempfile.gettempdir()}, or set TMPDIR" if is_file else "Free host memory"
        warnings.warn(
            f"Offload got only {format_bytes(self._pool.host.nbytes)} of the {format_bytes(self._nbytes)} "
            f"that it was offered: {self._told}. Later steps recompute the rest. {remedy}.",
            stacklevel=2,
        )


def _why_not(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"it knows CPUs and CUDA, but not {device.type!r}"
    if device.type == "cuda" and torch.cuda.get_device_properties(device).is_integrated:
        return "this GPU shares the host's memory"
    return None
