"""The device that a step is planned for, which need not be in this machine."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch

from .devices import GIB, GPUS, Profile, gpu_named, profile_of

RESERVE = 2 * GIB
"""Left free on a GPU, for the CUDA context, libraries' workspaces and gaps between blocks."""
_CHOICES = ", ".join(["cpu", "cuda", *GPUS])


@dataclass(frozen=True)
class Hardware:
    name: str
    profile: Profile
    memory: int | None
    """None where it is no limit worth stating, as on the CPU."""
    traced_on: torch.device
    is_present: bool

    @property
    def is_priced_as_another(self) -> bool:
        return self.profile.is_gpu and gpu_named(self.name) is None

    @property
    def reserve(self) -> int:
        return RESERVE if self.profile.is_gpu and self.memory is not None else 0


def find_hardware(device: object, model_on: torch.device | None = None) -> Hardware:
    """With no `device`, the one that the model is on; for a meta model, the best in this machine."""
    if model_on is None or model_on.type == "meta":
        model_on = _best_here()
    if device is None:
        return _present(model_on)
    if not isinstance(device, (str, torch.device)):
        raise TypeError(f"device={device!r} is not a name or a torch.device. Use one of {_CHOICES}.")
    name = str(device).strip().lower()
    if gpu := gpu_named(name):
        # Autograd refuses fake CUDA tensors unless there is some GPU, so without one the CPU stands in.
        stand_in = _present(model_on if model_on.type == "cuda" else _best_here()).traced_on
        return _installed(gpu) or Hardware(gpu.name, gpu, gpu.memory, stand_in, is_present=False)
    if name == "cpu":
        return _present(torch.device("cpu"))
    if not (cuda := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise ValueError(
            f"device={device!r} is not known. Use one of {_CHOICES}. For another GPU, name the nearest "
            "of these and give its memory as the limit."
        )
    if int(cuda[1] or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device={device!r} is not in this machine. For an estimate, name a GPU: {', '.join(GPUS)}."
        )
    return _present(torch.device(name))


def _best_here() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _present(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type, profile_of(device), None, device, is_present=True)
    device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    found = torch.cuda.get_device_properties(device)
    return Hardware(found.name, profile_of(device), found.total_memory, device, is_present=True)


def _installed(wanted: Profile) -> Hardware | None:
    present = (_present(torch.device("cuda", index)) for index in range(torch.cuda.device_count()))
    return next((gpu for gpu in present if gpu_named(gpu.name) == wanted), None)
