"""The generator states from which one random operator can be run again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from .invocation import Invocation

Source: TypeAlias = torch.Generator | torch.device
"""A generator, or the device whose default generator is meant."""
States = list[tuple[Source, Tensor]]


def draws(invocation: Invocation) -> bool:
    traits = invocation.traits
    if "dropout_p" in traits.parameters and invocation.op.namespace == "aten":
        return bool(invocation.argument("dropout_p"))  # Attention is tagged random even without dropout.
    return traits.may_draw


def capture(invocation: Invocation) -> States:
    """The state of each generator that the operator could draw from."""
    devices = {tensor.device for tensor in invocation.operands(Tensor)}
    devices.update(invocation.operands(torch.device))
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    sources = [torch.default_generator, *accelerators, *invocation.operands(torch.Generator)]
    return [(source, _state_of(source)) for source in sources]


def covers(states: States, device: torch.device) -> bool:
    return device.type == "cpu" or any(
        isinstance(source, torch.device)
        and source.type == device.type
        and source.index in (None, device.index)
        for source, _ in states
    )


@contextlib.contextmanager
def rewound(states: States) -> Iterator[None]:
    present = [(source, _state_of(source)) for source, _ in states]
    try:
        _restore(states)
        yield
    finally:
        _restore(present)


def _state_of(source: Source) -> Tensor:
    if isinstance(source, torch.device):
        return torch.get_device_module(source).get_rng_state(source)
    return source.get_state()


def _restore(states: States) -> None:
    for source, state in states:
        if isinstance(source, torch.device):
            torch.get_device_module(source).set_rng_state(state, source)
        else:
            source.set_state(state)
