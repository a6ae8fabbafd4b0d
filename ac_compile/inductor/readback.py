"""The true peak of what Inductor built, from the allocations in the code that it generated.

It goes into that code as a comment, which Inductor's cache then keeps. With dynamic sizes so does the
transcript that it was counted from, so that the same code can be judged at other sizes.
"""

from __future__ import annotations

import base64
import io
import pickle
import re
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import fx

from ..cost.calls import Call
from ..joint import Sizes, ops, symbols
from ._torch.wrapper import Extent
from .ledger import Ledger, Reading, Storages, Transcript
from .loops import body_of

_COMMENT = "# ac_compile: "
_PLAIN = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def found_in(source: str) -> tuple[Reading, bytes | None]:
    """And the pickled transcript, if it has one. The last comment in a file is the main function's."""
    return pickle.loads(base64.b64decode(re.findall(f"^{_COMMENT}(.*)$", source, re.MULTILINE)[-1]))


class Reader:
    """Follows one generated function as it is written."""

    def __init__(
        self,
        sizes: Sizes,
        device: torch.device,
        inputs: dict[str, Storages],
        inner_peaks: list[int],
        is_inner: bool,
    ) -> None:
        self._counting, self._is_inner = (sizes, device, inputs), is_inner
        self._inner_peaks = inner_peaks
        """Of the subgraphs generated so far, which come before the function that calls them."""
        self._transcript = Transcript()
        self._is_symbolic = bool(sizes.ranges) and not inner_peaks

    def allocate(self, name: str, extent: Extent) -> None:
        self._transcript.events.append((Ledger.allocate, name, extent))

    def alias(self, name: str, others: list[str]) -> None:
        self._transcript.events.append((Ledger.alias, name, others))

    def release(self, name: str) -> None:
        self._transcript.events.append((Ledger.release, name))

    def call(self, node: fx.Node | None, inputs: list[Extent]) -> None:
        if node is None or node.op != "call_function":
            return
        if (body := body_of(node)) is not None:
            reading, transcript = found_in(body)
            self._is_symbolic &= transcript is not None
            self._transcript.events.append(
                (Ledger.loop, pickle.loads(transcript) if transcript else reading.peak)
            )
            return
        results: Any = tuple(map(self._traced, ops.tensors_of(node)))
        call, extra = Call(node.target, node.args, tuple(node.kwargs.items()), results).map(self._traced), 0
        if node.target in (ops.run_and_save_rng_state, ops.run_with_rng_state):
            at = int(node.target is ops.run_with_rng_state)
            state = (call.args if at else results)[0]
            extra = state.shape[0] * state.dtype.itemsize * (state.device == self._counting[1])
            call = Call(call.args[at], call.args[at + 1 :], call.kwargs, results[1 - at :])
        elif ops.is_higher_order(node.target):
            extra = max(self._inner_peaks, default=0)
        self._transcript.events.append((Ledger.call, call, inputs, extra))

    def end_line(self) -> None:
        self._transcript.events.append((Ledger.end_line,))

    def finish(self, outputs: list[str | None]) -> None:
        self.end_line()
        self._transcript.outputs = outputs
        self._ledger = self._transcript.count(*self._counting)
        self._heights = np.array(self._ledger.heights)
        self._peak = int(self._heights.max())

    def may_hold(self, extent: Extent, start: int, stop: int) -> bool:
        """Reuse saves an allocation, and is allowed wherever it does not raise the peak."""
        between, size = self._heights[start:stop], self._ledger.bytes_of(extent)
        if between.max() + size > self._peak:
            return False
        between += size
        self._transcript.reused.append((extent, start, stop))
        return True

    def comment(self) -> str:
        if self._is_inner:
            self._inner_peaks.append(self._peak)
            return ""
        outputs = [self._ledger.holds.get(name or "", {}) for name in self._transcript.outputs]
        found = Reading(self._peak, outputs), _pickled(self._transcript) if self._is_symbolic else None
        return _COMMENT + base64.b64encode(pickle.dumps(found)).decode()

    def _traced(self, argument: Any) -> Any:
        value = argument.meta.get("val") if isinstance(argument, fx.Node) else argument
        if isinstance(value, torch.Tensor):
            strides = value.stride() if value.layout == torch.strided else ()
            shape, strides = (tuple(map(symbols.expression, each)) for each in (value.shape, strides))
            return Extent(shape, strides, value.dtype, value.device)
        if isinstance(value, symbols.SYMBOLIC):
            return symbols.as_sympy(value)
        self._is_symbolic &= value is None or isinstance(value, _PLAIN) or ops.is_operator(value)
        return value


class _Pickler(pickle.Pickler):
    """Writes an operator as its name. One that is not known is never probed, and is left out."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Call) and not ops.known_name(value.target):
            return Call, (None, (), (), ())
        return (_operator, (str(value),)) if ops.is_operator(value) else NotImplemented


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


def _pickled(transcript: Transcript) -> bytes:
    _Pickler(file := io.BytesIO()).dump(transcript)
    return file.getvalue()
