"""Outputs that were compiled as not differentiable, and that can be differentiated all the same.

A compiled backward is handed dense zeros for each unused output. An output left out of it costs
nothing. If a gradient does arrive there, the graph runs again from its inputs, with the same random numbers.
The inputs may have changed by then, so it reads snapshots of them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..eager import dispatch, generators, snapshot, tensors
from ..eager.foreign import is_foreign
from ..second_order import Derivative, Differentiator, NotKept, refusing_another_backward, with_history
from ..watch import watching

Rerun = Callable[[Sequence[Any], set[int]], Sequence[Any]]
"""Runs the graph on these arguments, with at least these outputs differentiable."""
Arguments = Callable[[], list[Any]]


def run_detaching(
    run: Callable[..., Any],
    rerun: Rerun,
    differentiator: Differentiator | None,
    args: Sequence[Any],
    detached: frozenset[int],
    is_random: bool,
) -> list[Any]:
    with snapshot.watched:
        call = _SecondRun(rerun, differentiator, args, sorted(detached), is_random)
        outputs = list(run(*args))
    nodes = [out.grad_fn for out in outputs if isinstance(out, Tensor) and not _is_among(out, args)]
    attached = _Attach.apply(call, [outputs[index] for index in call.detached], *filter(_needs_grad, args))
    for index, output in zip(call.detached, attached, strict=True):
        outputs[index] = output
    ours = weakref.ref(attached[0].grad_fn)

    def release(_: object) -> None:
        """Outputs that the caller keeps must not keep the inputs once the step is over."""
        if ours() is None or not watching.will_run(ours()):
            call.release()

    if node := next(filter(None, nodes), None):
        node.register_prehook(release)
    return outputs


def arguments_for_replay(args: Sequence[Any]) -> Arguments:
    """Call it inside `snapshot.watched`."""
    held = [snapshot.value_for_replay(arg) if isinstance(arg, Tensor) else arg for arg in args]
    is_tensor = [isinstance(arg, Tensor) for arg in args]
    return lambda: [each() if is_held else each for each, is_held in zip(held, is_tensor, strict=True)]


def is_copied(arg: Any) -> bool:
    """NumPy may refill it for the next batch, which a snapshot could notice but not undo."""
    return isinstance(arg, Tensor) and tensors.is_plain(arg) and is_foreign(arg)


class _SecondRun:
    def __init__(
        self,
        rerun: Rerun,
        differentiator: Differentiator | None,
        args: Sequence[Any],
        detached: list[int],
        is_random: bool,
    ) -> None:
        self.rerun, self.differentiator, self.detached = rerun, differentiator, detached
        settled = [tensors.clone_with_strides(arg) if is_copied(arg) else arg for arg in args]
        self.args: tuple[Sequence[Any], Arguments] | None = args, arguments_for_replay(settled)
        self.states = generators.states_for(args) if is_random else []

    def gradients(self, incoming: dict[int, Tensor]) -> Sequence[Tensor | None]:
        if self.args is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors were freed. "
                "Pass retain_graph=True to the first backward."
            )
        given, as_they_were = self.args
        if torch.is_grad_enabled() and self.differentiator:
            self.differentiator.note_created_graph()
            places = tuple((place,) for place, arg in enumerate(given) if _needs_grad(arg))
            derivative = Derivative(tuple((index, False) for index in incoming), places)
            args = list(map(with_history, given, as_they_were()))
            with suppress(NotKept), generators.rewound(self.states):
                return self.differentiator.differentiate(derivative, args, list(incoming.values()))
        args = [
            old.detach().requires_grad_() if _needs_grad(arg) else old
            for arg, old in zip(given, as_they_were(), strict=True)
        ]
        with generators.rewound(self.states), torch.enable_grad():
            outputs = self.rerun(args, set(incoming))
        self.release()
        results, sources = [outputs[index] for index in incoming], list(filter(_needs_grad, args))
        found = torch.autograd.grad(results, sources, list(incoming.values()), allow_unused=True)
        return refusing_another_backward(found, list(filter(_needs_grad, (*given, *incoming.values()))))

    def release(self) -> None:
        if not dispatch.backward_retains_graph():
            self.args = None


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _SecondRun, outputs: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        incoming = {
            index: grad for index, grad in zip(ctx.call.detached, grads, strict=True) if grad is not None
        }
        if not incoming:
            ctx.call.release()
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.call.gradients(incoming)


def _needs_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _is_among(tensor: Tensor, args: Sequence[Any]) -> bool:
    return any(tensor is arg for arg in args)
