"""A Dynamo graph that is kept after Dynamo has finished with it, so that it can be lowered on other plans."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo.convert_frame import compile_lock, preserve_global_state
from torch._dynamo.symbolic_convert import TensorifyState
from torch._dynamo.utils import to_fake_tensor
from torch._functorch import config as aot_config
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._inductor import config as inductor_config
from torch.nn.attention import _cur_sdpa_kernel_backends, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from ...cost.devices import main_device, profile_of
from ...eager import tensors
from ...joint import Sizes, leaves, ops
from ...second_order import interior_among

Measure = Callable[[Tensor], int]
_guards_known_to_dynamo: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def example_of(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The tensors inside a wrapper such as DTensor, real or fake, or else the tensor itself."""
    return (
        [part for inner in tensors.unwrap(tensor)[0] for part in parts_of(inner)]
        if tensors.is_wrapper(tensor)
        else [tensor]
    )


def has_storage(value: object) -> bool:
    """Not a sparse tensor, nor one as torch.func's transforms see it."""
    is_strided = isinstance(value, Tensor) and value.layout is torch.strided
    return is_strided and not torch._C._functorch.is_functorch_wrapped_tensor(value)


def saved_by_autograd(results: Iterable[Tensor], seen: set[Any]) -> list[Any]:
    """By the nodes behind these example values, but for those that have been `seen`."""
    waiting, found = [result.grad_fn for result in results], []
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            with suppress(
                RuntimeError, AttributeError
            ):  # It has been overwritten, or is a custom Function's.
                found.append(getattr(node, name.removeprefix("_raw")))
    return found


class Kept:
    """A Dynamo graph with all that AOTAutograd needs to trace it again, and none of the real tensors."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.module, self._context = module, TracingContext.get()
        self._compile_id = CompileContext.current_compile_id()
        self.code: types.CodeType = self._context.traced_code[0]
        """Of the frame that was compiled."""
        self.ends_frame = not module.compile_subgraph_reason.graph_break  # type: ignore[union-attr]
        mode = self._context.fake_mode
        self._shape_env = mode.shape_env  # type: ignore[union-attr]
        self.inputs = [_as_fake(value, mode) for value in inputs]
        self._places = _places_of_symbols(self.inputs)
        self._attention = _cur_sdpa_kernel_backends(with_priority=True)
        kinds = {"cpu", *(value.device.type for value in inputs if isinstance(value, Tensor))}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in sorted(filter(torch.amp.is_autocast_available, kinds))
        ]
        self._grad_enabled = torch.is_grad_enabled()
        # Each thread has its own, and on a GPU a backward that needs a new plan is on another.
        self._settings = [(config, _plain_settings(config)) for config in (aot_config, inductor_config)]
        self.real_inputs: Sequence[Any] | None = inputs
        """Only for as long as Dynamo waits for the backend, and takes guards."""

    @property
    def outputs(self) -> list[Any]:
        return leaves(self.module.graph.output_node().args)

    @property
    def has_dynamic_shapes(self) -> bool:
        shapes = (value.shape for value in self.inputs if isinstance(value, Tensor))
        return any(isinstance(size, torch.SymInt) for shape in shapes for size in shape)

    @cached_property
    def has_custom_functions(self) -> bool:
        return any(ops.name_of(node.target) == "autograd_function_apply" for node in self.module.graph.nodes)

    @cached_property
    def writes_into_a_history(self) -> bool:
        """Whether it overwrites an input that has a gradient, or gets one by that."""
        given = map(example_of, self.module.graph.find_nodes(op="placeholder"))
        return any(isinstance(x, Tensor) and x._version and x.grad_fn is not None for x in given)

    @cached_property
    def interior(self) -> list[int]:
        """The places of the outputs that others are computed from."""
        return interior_among(list(map(example_of, self.outputs)))

    def run_as_traced(self, *args: Any) -> Any:
        """Uncompiled. A graph that ends at a break may leave gradients switched."""
        with torch.set_grad_enabled(self._grad_enabled):
            return self.module.forward(*args)

    def without_sizes(self, args: Sequence[Any]) -> list[Any]:
        """With None for each number that is only some tensor's size."""
        return [None if place in self._sizes else arg for place, arg in enumerate(args)]

    def with_sizes(self, args: Sequence[Any]) -> list[Any]:
        """The reverse."""
        filled = list(args)
        for place, (arg, at) in self._sizes.items():
            filled[place] = _numbers(args[arg])[at]
        return filled

    @cached_property
    def _sizes(self) -> dict[int, tuple[int, int]]:
        in_tensors = _places_of_symbols([x if isinstance(x, Tensor) else None for x in self.inputs])
        numbers = {place: x.node.expr for place, x in enumerate(self.inputs) if isinstance(x, torch.SymInt)}
        return {place: in_tensors[symbol] for place, symbol in numbers.items() if symbol in in_tensors}

    def values(self, args: Sequence[Any]) -> dict[sympy.Symbol, int]:
        """What each symbol stands for in a call."""
        return {symbol: _numbers(args[arg])[at] for symbol, (arg, at) in self._places.items()}

    def hints(self) -> dict[sympy.Symbol, int]:
        return {symbol: int(size.node.hint) for symbol, size in self.values(self.inputs).items()}  # type: ignore[attr-defined]

    def fixed_batch_size(self) -> int:
        """Of its first input that looks like a batch. 1 if there is none, or if that varies."""
        data = (x for x in self.inputs if isinstance(x, Tensor) and not isinstance(x, torch.nn.Parameter))
        rows = next((x.shape[0] for x in data if x.dim() > 1), 1)
        return rows if isinstance(rows, int) else 1

    def measure_at(self, values: dict[sympy.Symbol, int]) -> Measure:
        """The bytes that the allocator takes for a traced tensor, with these values for its symbols."""
        sizes = Sizes({symbol: (size, size) for symbol, size in (self.hints() | values).items()})
        allocated = profile_of(main_device(self.inputs)).allocated
        return lambda tensor: allocated(sizes.most(tensor.numel()) * tensor.element_size())

    def detaching(self, indices: frozenset[int]) -> fx.GraphModule:
        """A copy of the graph in which these outputs are not differentiable."""
        graph, copies = fx.Graph(), {}  # type: ignore[var-annotated]
        outputs = list(graph.graph_copy(self.module.graph, copies))  # type: ignore[arg-type]
        for node, twin in copies.items():
            twin.meta.pop("grapharg", None)  # It holds the real tensor.
            if hasattr(node, "_dynamo_source"):
                twin._dynamo_source = node._dynamo_source
        for index in sorted(indices):
            outputs[index] = graph.call_method("detach", (outputs[index],))
        graph.output(tuple(outputs))
        module = fx.GraphModule(self.module, graph)
        module.meta = dict(self.module.meta)
        for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
            if hasattr(self.module, name):
                setattr(module, name, getattr(self.module, name))
        for name, child in self.module.named_children():  # Saved-tensor hooks, which no node names.
            if not hasattr(module, name):
                module.add_module(name, child)
        return module

    def reopened(self, work: Callable[[Sequence[Any]], Any]) -> Any:
        """Runs `work` on the inputs as if Dynamo were still compiling this graph."""
        with _disable_current_modes():
            if self.real_inputs is not None:
                return work(self.real_inputs)
            context = copy.copy(self._context)
            context.fakify_first_call, context.ddp_optimizer_ctx = False, None
            _guards_known_to_dynamo.setdefault(self._shape_env, len(self._shape_env.guards))
            compiling = compile_context(CompileContext(self._compile_id))
            with compile_lock, self.modes(), self._thawed(), compiling, tracing(context):
                return preserve_global_state(work)(self.inputs)

    def late_guards(self) -> tuple[sympy.Expr, ...]:
        """What lowerings have assumed of the sizes since Dynamo stopped taking guards."""
        if self.real_inputs is not None:
            return ()
        return tuple(
            guard.expr for guard in self._shape_env.guards[_guards_known_to_dynamo[self._shape_env] :]
        )

    def satisfies(self, args: Sequence[Any], guards: Sequence[sympy.Expr]) -> bool:
        """A guard on a float is taken to fail, since the code has that value built in."""
        if not all(symbol.is_integer for expr in guards for symbol in expr.free_symbols):
            return False
        values = (
            {symbol: sympy.Integer(value) for symbol, value in self.values(args).items()} if guards else {}
        )
        return all(expr.xreplace(values) not in (sympy.false, False) for expr in guards)

    @contextmanager
    def _thawed(self) -> Iterator[None]:
        """AOTAutograd asks Dynamo to trace again without each float that it has not been told is fixed."""
        was_frozen, self._shape_env.frozen = self._shape_env.frozen, False
        floats = {str(symbol) for symbol in self._shape_env.var_to_range if not symbol.is_integer}
        try:
            with patch.object(TensorifyState, "force_specializations", floats):
                yield
        finally:
            self._shape_env.frozen = was_frozen

    def modes(self) -> ExitStack:
        """Those that it was traced under. They hold from this call on."""
        stack = ExitStack()
        stack.enter_context(torch.set_grad_enabled(self._grad_enabled))
        stack.enter_context(sdpa_kernel(self._attention, set_priority=True))
        for config, then in self._settings:
            stack.enter_context(config.patch(dict(then.items() - _plain_settings(config).items())))
        for kind, dtype, enabled in self._autocast:
            stack.enter_context(torch.autocast(kind, dtype if enabled else None, enabled))
        return stack


def _plain_settings(config: Any) -> dict[str, Any]:
    settings = config.get_config_copy().items()
    return {name: value for name, value in settings if isinstance(value, bool | int | float | str | None)}


def _as_fake(value: Any, mode: Any) -> Any:
    if not isinstance(value, Tensor) or all(map(mode.is_our_fake, parts_of(value))):
        return value
    with _disable_current_modes():
        return to_fake_tensor(value, mode)


def _numbers(value: Any) -> list[Any]:
    if not isinstance(value, Tensor):
        return [value]
    if tensors.is_wrapper(value):
        return [*value.shape, *(number for part in parts_of(value) for number in _numbers(part))]
    return [*value.shape, *value.stride()] if value.layout == torch.strided else [*value.shape]


def _places_of_symbols(inputs: Sequence[Any]) -> dict[sympy.Symbol, tuple[int, int]]:
    places: dict[sympy.Symbol, tuple[int, int]] = {}
    for arg, value in enumerate(inputs):
        for at, number in enumerate(_numbers(value)):
            if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol and number.node.has_hint():
                places.setdefault(number.node.expr, (arg, at))
    return places
