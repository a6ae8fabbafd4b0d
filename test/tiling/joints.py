"""Captures joint graphs as a partitioner gets them, and runs them and their candidates directly."""

import contextlib
from dataclasses import dataclass

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ac_compile import tiling
from ac_compile.emit.body import extract_body
from ac_compile.inductor._torch.padding import padding_by_rule
from ac_compile.joint import clean

KINDS = ["aot_eager", "decomposed"]


class _Captured(BaseException):
    """Ends the compile once the joint graph is known."""


class _Capture(CustomPartitionerFn):
    def __call__(self, module, inputs, *, num_fwd_outputs, **_):
        clean(module.graph, num_fwd_outputs)
        self.found = module, num_fwd_outputs
        raise _Captured

    def uuid(self):
        return None


def size_of(size):
    return size if isinstance(size, int) else int(size.node.hint)


@dataclass
class Joint:
    module: fx.GraphModule
    num_fwd_outputs: int
    primals: list
    fused: bool

    def candidates(self):
        return tiling.candidates(self.module, self.num_fwd_outputs, size_of, fused=self.fused)

    def inputs(self, scale=0.7):
        """The call's own arguments, then seeded incoming gradients."""
        generator = torch.Generator().manual_seed(1)
        placeholders = self.module.graph.find_nodes(op="placeholder")[len(self.primals) :]
        tangents = []
        for value in (node.meta["val"] for node in placeholders):
            drawn = torch.randn([*map(size_of, value.shape)], generator=generator) if value.dim() else scale
            tangents.append(torch.as_tensor(drawn).to(value.device, value.dtype))
        return [*self.primals, *tangents]


def capture(function, *args, kind="aot_eager", dynamic=False):
    """`kind` "decomposed" gives the graph that Inductor would partition, and compiles nothing."""
    partitioner, primals = _Capture(), []

    def backend(module, inputs):
        primals.extend(x.detach() if isinstance(x, torch.Tensor) else size_of(x) for x in inputs)
        if kind == "aot_eager":
            options = {"partition_fn": partitioner, "keep_inference_input_mutations": True}
            return aot_autograd(fw_compiler=None, **options)(module, inputs)
        settings = torch._inductor.config.patch(custom_partitioner_fn=partitioner, fx_graph_cache=False)
        with settings, padding_by_rule():
            return torch._inductor.compile(module, inputs)

    torch.compiler.reset()
    with contextlib.suppress(_Captured), torch._functorch.config.patch(enable_autograd_cache=False):
        torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
    return Joint(*partitioner.found, primals, fused=kind != "aot_eager")


class _Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = self.flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            self.largest = max([self.largest, *(tensor.numel() for tensor in tensors)])
        if op.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
            self.flops += 2 * args[-2].numel() * args[-1].shape[-1]
        return result


@dataclass
class Run:
    outputs: list
    inputs: list
    generator: torch.Tensor
    largest: int
    """Elements in the largest tensor that an op made."""
    flops: int


class _Checked(fx.Interpreter):
    """Holds each fake value against the real one, at the traced shape."""

    def run_node(self, node):
        result, fake = super().run_node(node), node.meta.get("val")
        if isinstance(fake, torch.Tensor) and node.op == "call_function":
            assert (list(result.shape), result.dtype) == ([*map(size_of, fake.shape)], fake.dtype), node
        return result


def _with_loop_as_call(module):
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    extract_body(graph, module)
    return fx.GraphModule(module, graph)


def run(module, inputs, *, traced_shape=True):
    module = _with_loop_as_call(module)
    inputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
    torch.manual_seed(2)
    with torch.no_grad(), _Meter() as meter:
        interpreter = (_Checked if traced_shape else fx.Interpreter)(module)
        outputs = interpreter.run(*inputs, enable_io_processing=False)
    return Run(list(outputs), inputs, torch.get_rng_state(), meter.largest, meter.flops)


def assert_same_step(found, expected):
    for ours, theirs in zip(found.outputs + found.inputs, expected.outputs + expected.inputs, strict=True):
        if isinstance(theirs, torch.Tensor):
            slack = 1e-5 * max(float(theirs.double().nan_to_num().abs().max()), 1e-2)
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=slack, equal_nan=True)
            assert ours.is_contiguous() == theirs.is_contiguous()
        else:
            assert ours == theirs
    assert torch.equal(found.generator, expected.generator)


def check_candidates(joint, scale=0.7, most=None):
    """Every candidate gives the original's results. Returns the original's run, and each one with its own."""
    inputs = joint.inputs(scale)
    expected = run(joint.module, inputs)
    runs = [(candidate, run(candidate.build(), inputs)) for candidate in joint.candidates()[:most]]
    for candidate, found in runs:
        assert_same_step(found, expected)
        assert_passes_are_apart(candidate.build(), joint.num_fwd_outputs)
    return expected, runs


def assert_passes_are_apart(module, num_fwd_outputs):
    for node in module.graph.nodes:
        if node.op == "call_function" and node.meta["partitioner_tag"] == "is_forward":
            for source in node.all_input_nodes:
                assert "tangents" not in source.name, node
                assert source.op == "placeholder" or source.meta["partitioner_tag"] == "is_forward", node
    for node in module.graph.output_node().args[0][:num_fwd_outputs]:
        assert node.op == "placeholder" or "forward" in node.meta["partitioner_tag"]
