"""The default generators of the devices that a call's arguments are on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..joint._torch import aot

States = dict[torch.device, Tensor]


def states_for(args: Sequence[Any]) -> States:
    devices = {torch.device("cpu"), *(arg.device for arg in args if isinstance(arg, Tensor))}
    return {device: aot.generator_state(device) for device in devices if device.type != "meta"}


def have_moved(states: States) -> bool:
    return not all(torch.equal(state, aot.generator_state(device)) for device, state in states.items())


def restore(states: States) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
