"""Calling Inductor, and asking what it will do."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._guards import TracingContext
from torch._inductor import codecache, config, decomposition, ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.graph import GraphLowering
from torch._inductor.lowering import FALLBACK_ALLOW_LIST, _maybe_layout_constraints, fallbacks, lowerings
from torch._inductor.scheduler import MixOrderReduction
from torch._inductor.utils import BoxedBool
from torch._inductor.virtualized import V

from . import padding, tuning

PartitionerBase: Any = CustomPartitionerFn
cache_dir, write_atomic = codecache.cache_dir, codecache.write_atomic
_CUDNN_ATTENTION = (
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default,
)


def has_lowering(target: Any) -> bool:
    return target in lowerings and target not in fallbacks


def prefers_channels_last(module: fx.GraphModule) -> bool:
    return bool(GraphLowering.decide_layout_opt(module, is_inference=False))


def keep_strides(node: fx.Node) -> None:
    node.meta["inductor_realize_to_strides"] = True


def config_for(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """torch.compile's `mode` and `options` as Inductor's settings. Raises RuntimeError on bad ones."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def option_names() -> list[str]:
    return list(config.get_config_copy())


def uses_cuda_graphs(settings: dict[str, Any]) -> bool:
    return bool(settings.get("triton.cudagraphs", config.triton.cudagraphs))


def eager_draws() -> AbstractContextManager[None]:
    """Makes Inductor use torch's generator, and so draw what eager does."""
    return config.patch(fallback_random=True)


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def withdraw_donations() -> None:
    """AOTAutograd lets the backward overwrite saved tensors, and then refuses retain_graph."""
    context = TracingContext.try_get()
    if donated := context and context.fw_metadata and context.fw_metadata.bw_donated_idxs:
        donated.clear()  # In place: with tensor subclasses, a second record shares this list.


class KeyedPartitioner(PartitionerBase):
    """It is the one setting whose own key Inductor asks for, so it carries ours into the caches."""

    def __init__(self, key: str, partition: Any = None) -> None:
        self.key, self.partition = key, partition

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.partition(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> KeyedPartitioner:
        return self  # Inductor copies its settings.

    def __reduce__(self) -> tuple[type[KeyedPartitioner], tuple[str]]:
        return KeyedPartitioner, (self.key,)  # AOTAutograd pickles them into its key.

    def uuid(self) -> str:
        return self.key


def compile_with(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    partitioner: KeyedPartitioner,
    compile_graph: Callable[..., Any],
    settings: dict[str, Any],
) -> Callable[..., Any]:
    """`compile_graph` stands in for `compile_inner`."""
    settings = settings | {"custom_partitioner_fn": partitioner}
    if uses_cuda_graphs(settings):
        settings["graph_partition"] = False  # The peak is read from one generated function.
    with padding.padding_by_rule(), tuning.tuning_in_place(), _embedding_gradients_as_in_eager():
        return compile_fx(module, inputs, inner_compile=compile_graph, config_patches=settings)


@contextmanager
def _embedding_gradients_as_in_eager() -> Iterator[None]:
    """Inductor would add up a half-precision table's gradient in float32, in three times its size."""
    operator = torch.ops.aten.embedding_dense_backward.default
    usual = decomposition.decompositions[operator]

    def decompose(gradient: torch.Tensor, *rest: Any) -> Any:
        return NotImplemented if gradient.dtype.itemsize < 4 else usual(gradient, *rest)

    # The second is a copy that torch has cached, for when random numbers are Inductor's own.
    tables = decomposition.decompositions, decomposition.fast_random_decomps()
    for table in tables:
        table[operator] = decompose
    try:
        with calling_as_they_are([operator]):
            yield
    finally:
        for table in tables:
            table[operator] = usual


def compile_inner(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    def propagate(original: Callable[..., Any], graph: Any, values: Any, *_: object) -> Any:
        return original(graph, values, force_allow_non_fake_inputs=True)

    def can_reuse(original: Callable[..., bool], code: Any, buffer: Any, writer: Any = None) -> bool:
        """With no writer, the question is only whether the buffer may be freed."""
        is_part = writer is not None and isinstance(buffer.node.get_output_spec(), ir.NonOwningLayout)
        return not is_part and original(code, buffer, writer)

    with (
        # A generator's state is real even among fake tensors, and a replay in the same pass reads it.
        wrapped(sys.modules[compile_fx.__module__], "fake_tensor_prop", propagate),
        # A result that is written over a concatenation's part is destroyed when the whole is reused.
        wrapped(PythonWrapperCodegen, "can_reuse", can_reuse),
        _without_needless_guards(),
    ):
        return compile_fx_inner(module, inputs, **options)


@contextmanager
def _without_needless_guards() -> Iterator[None]:
    """Either answer to these gives code for any size, and a guard would have the model traced again.

    One asks for 4,096 rows. The other asks if a mask's length is a multiple of 8, which cuDNN does not need.
    """

    def unguarded(decide: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with V.graph.sizevars.shape_env.suppress_guards():
                return decide(*args, **kwargs)

        return call

    attentions = {op: unguarded(_maybe_layout_constraints[op]) for op in _CUDNN_ATTENTION}
    with (
        patch.object(MixOrderReduction, "can_fuse", unguarded(MixOrderReduction.can_fuse)),
        patch.dict(_maybe_layout_constraints, attentions),
    ):
        yield


def options_for_part() -> dict[str, Any]:
    """For a graph that another calls. If a CUDA graph is recorded, it is the caller's."""
    return {"cudagraphs": BoxedBool(False)}


@contextmanager
def calling_as_they_are(operators: Iterable[Any]) -> Iterator[None]:
    """Where the variable CI is set, Inductor refuses to call an operator that it could decompose."""
    names = {operator.name().split(".")[0] for operator in operators} - set(FALLBACK_ALLOW_LIST)
    FALLBACK_ALLOW_LIST.update(names)
    try:
        yield
    finally:
        FALLBACK_ALLOW_LIST.difference_update(names)


def source_of(compiled: Any) -> str:
    if compiled.constants:
        raise NotImplementedError(
            f"Inductor made the constants {list(compiled.constants)} for the body of a loop, whose code "
            "has to stand alone. Pass tiling=False, and please report this."
        )
    return compiled.source_code


def load(source: str) -> Callable[[list[Any]], Any]:
    """The function of a module that Inductor generated."""
    return codecache.PyCodeCache.load(source).call


@contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Routes a method through `wrapper(original, self, ...)` for a while. Dynamo's lock is held."""
    original = vars(owner)[name]
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, original)
