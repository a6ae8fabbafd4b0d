"""Under torch.compile the eager tools become tags."""

import collections
import copy

import pytest
import torch
from eager_checks import (
    assert_same_step,
    leaves,
    watch_backward,
    with_checkpoint,
    with_module,
    with_recompute,
)
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import CheckpointPolicy

import ac_compile

pytestmark = pytest.mark.assumption
aten = torch.ops.aten


class StockBackend:
    """PyTorch's own partitioner, counting the operators in the latest backward graph."""

    def __init__(self):
        self.counts = None

    def __call__(self, graph, inputs):
        return aot_autograd(
            fw_compiler=lambda graph, _: make_boxed_func(graph),
            bw_compiler=self.count,
            partition_fn=min_cut_rematerialization_partition,
        )(graph, inputs)

    def count(self, graph, _):
        self.counts = collections.Counter(node.target for node in graph.graph.nodes)
        return make_boxed_func(graph)

    def repeats(self):
        return self.counts[aten.mm.default] - 2, self.counts[aten.tanh.default]


def block(x, w, buffer=None, *, debug=1):
    return ((x @ w).tanh() * debug).sin()


def keep_tanh(op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is aten.tanh.default else CheckpointPolicy.MUST_RECOMPUTE


@pytest.mark.parametrize("tool", [with_checkpoint, with_module])
@pytest.mark.parametrize(
    ("policy", "repeats"),
    [
        ([], (1, 1)),
        (["aten.mm"], (0, 1)),
        ([aten.mm.default], (0, 1)),
        (keep_tanh, (0, 0)),
        (lambda op, *args, **kwargs: op is aten.mm.default, (0, 1)),
    ],
)
def test_the_policy_becomes_tags(tool, policy, repeats):
    backend, checkpointed = StockBackend(), tool(block, policy)
    compiled = torch.compile(lambda *args: checkpointed(*args, debug=1), backend=backend, fullgraph=True)
    assert_same_step(block, compiled)
    assert backend.repeats() == repeats


@pytest.mark.parametrize(
    ("function", "repeats"),
    [
        (lambda x, w: ac_compile.checkpoint(block, x, w), (0, 1)),
        (lambda x, w: ac_compile.checkpoint(block, x, w, policy_fn=[aten.mm, "tanh"]), (0, 0)),
        (lambda x, w: ac_compile.checkpoint(block, x, w, policy_fn=lambda op, *_: False), (1, 1)),
    ],
)
def test_policies_written_inside_the_compiled_function(function, repeats):
    backend = StockBackend()
    torch.compile(function, backend=backend, fullgraph=True)(*leaves()).sum().backward()
    assert backend.repeats() == repeats


@pytest.mark.parametrize("nested", [False, True])
def test_a_compiled_module_follows_its_switch(nested):
    backend = StockBackend()
    layer = ac_compile.checkpoint_module(nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh()))
    compiled = torch.compile(nn.Sequential(layer) if nested else layer, backend=backend, fullgraph=True)
    compiled(leaves()[0]).sum().backward()
    assert backend.repeats() == (1, 1)
    layer.forward.enabled = False
    compiled(leaves()[0]).sum().backward()
    assert backend.repeats()[0] == 0


def test_blocks_compiled_apart_share_code_but_not_weights():
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(10)]
    x = leaves()[0]
    for plain in blocks:
        checkpointed = ac_compile.checkpoint_module(copy.deepcopy(plain), ["addmm"])
        checkpointed.compile(backend="aot_eager", fullgraph=True)
        assert torch.equal(checkpointed(x), plain(x))


@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
@pytest.mark.parametrize("tool", [with_checkpoint, with_module, with_recompute])
def test_after_a_graph_break_the_tape_takes_over(tool):
    def function(x, w, buffer):
        h = x * buffer.add_(1).exp()
        torch._dynamo.graph_break()
        return block(h, w)

    compiled = torch.compile(tool(function), backend="aot_eager")
    assert_same_step(function, compiled)
    assert watch_backward(compiled(*leaves(), torch.ones(4))).counts["tanh"] == 1


@pytest.mark.parametrize("tool", [with_checkpoint, with_module])
def test_side_effects_happen_once_as_in_eager(tool):
    extras = []

    def function(x, w):
        extras.append(block(x, w))
        return extras[-1].cos()

    backend = StockBackend()
    output = torch.compile(tool(function), backend=backend, fullgraph=True)(*leaves())
    output.sum().backward()
    (extra,) = extras
    assert torch.equal(extra.cos(), output)
    assert backend.repeats() == (1, 1)
    assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint


@pytest.mark.parametrize(("policy", "repeats"), [([], (1, 1)), (None, (0, 1))])
def test_our_backend_obeys_the_tags(policy, repeats):
    backend = ac_compile.backend(compiler="aot_eager")
    compiled = torch.compile(with_checkpoint(block, policy), backend=backend, fullgraph=True)
    assert_same_step(block, compiled)
    counts = watch_backward(compiled(*leaves(), torch.ones(4, 4))).counts
    assert (counts["mm"] - 2, counts["tanh"]) == repeats


def test_recompute_says_what_to_use_instead():
    message = r"recompute\(\) cannot be compiled.*ac_compile.checkpoint\("
    with pytest.warns(UserWarning, match=message), pytest.raises(Exception, match=message):
        torch.compile(with_recompute(block), backend="aot_eager", fullgraph=True)(*leaves())
    torch.compiler.reset()
    with pytest.warns(UserWarning, match=message):
        torch.compile(with_recompute(block), backend="aot_eager")(*leaves())
