"""The generator states from which one random operator can be run again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from .invocation import Invocation, find

Randomness: TypeAlias = torch.Generator | torch.device
"""A generator, or the device whose default generator is meant."""
States = list[tuple[Randomness, Tensor]]


def draws(invocation: Invocation) -> bool:
    traits = invocation.traits
    if "dropout_p" in traits.parameters and invocation.op.namespace == "aten":
        return bool(invocation.argument("dropout_p"))  # Attention is tagged random even without dropout.
    return traits.may_draw


def states_for(values: Sequence[object]) -> States:
    """The state of each generator that a call with these arguments could draw from."""
    devices = {tensor.device for tensor in find(Tensor, values)}.union(find(torch.device, values))
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    sources = [torch.default_generator, *accelerators, *find(torch.Generator, values)]
    return [(source, _state_of(source)) for source in sources]


def have_moved(states: States) -> bool:
    return not all(torch.equal(state, _state_of(source)) for source, state in states)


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
        restore(states)
        yield
    finally:
        restore(present)


def _state_of(source: Randomness) -> Tensor:
    if isinstance(source, torch.device):
        return torch.get_device_module(source).get_rng_state(source)
    return source.get_state()


def restore(states: States) -> None:
    for source, state in states:
        if isinstance(source, torch.device):
            torch.get_device_module(source).set_rng_state(state, source)
        else:
            source.set_state(state)
