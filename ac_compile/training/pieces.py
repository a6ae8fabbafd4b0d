"""A graph that is cut at its interior outputs, so that a gradient can be taken with respect to each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..segments import Kept, cutting


class Pieces:
    """Each piece is a graph like any other that Dynamo might have made."""

    def __init__(
        self, whole: Kept, sections: Sequence[cutting.Section], compile_piece: Callable[[Kept], Any]
    ) -> None:
        """Call it while Dynamo waits."""
        self._graph, self._pieces = whole.module.graph, []
        self._inputs = self._graph.find_nodes(op="placeholder")
        given = dict(zip(self._inputs, whole.real_inputs or (), strict=True))
        is_grad_enabled = torch.is_grad_enabled()
        for section in sections:
            module = section.as_graph(whole.module, ends_frame=whole.ends_frame and section is sections[-1])
            cutting.forget_earlier_writes(module, section)
            with torch.set_grad_enabled(is_grad_enabled):
                self._pieces.append((section, compile_piece(Kept(module, section.examples(given)))))
            is_grad_enabled = section.grad_mode_after(is_grad_enabled)

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self._inputs, args, strict=True))
        for section, run in self._pieces:
            results = run(*(values[node] for node in section.inputs))
            values.update(zip(section.outputs, map(cutting.laid_out, results, section.outputs), strict=True))
        return fx.map_arg(self._graph.output_node().args[0], values.__getitem__)
