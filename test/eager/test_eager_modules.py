import copy
import functools
import inspect
import pickle
import weakref

import pytest
import torch
from eager_checks import leaves, no_cycle_collector, watch_backward
from torch import nn

from ac_compile import checkpoint_module

pytestmark = pytest.mark.assumption


class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, *, scale=1.0):
        return (scale * super().forward(x)).tanh()


def repeats(module):
    counts = watch_backward(module(leaves()[0])).counts
    return counts["addmm"], counts["tanh"]


def test_the_module_is_the_same_in_all_but_memory():
    block = Block()
    names, text, signature = list(block.state_dict()), repr(block), inspect.signature(block.forward)
    assert checkpoint_module(block) is block
    assert (type(block), list(block.state_dict()), repr(block)) == (Block, names, text)
    assert inspect.signature(block.forward) == signature
    assert repeats(block) == (1, 1)


def test_switching_off_and_removing():
    block = Block()
    attributes = set(vars(block))
    checkpoint_module(block).forward.enabled = False
    assert repeats(block) == (0, 0)
    block.forward.enabled = True
    assert repeats(block) == (1, 1)
    block.forward.remove()
    assert (repeats(block), set(vars(block))) == ((0, 0), attributes)


def test_a_second_call_replaces_the_policy():
    block = checkpoint_module(checkpoint_module(Block()), ["addmm"])
    assert repeats(block) == (0, 1)
    block.forward.remove()
    assert repeats(block) == (0, 0)


def test_another_librarys_forward_is_kept():
    block = Block()
    theirs = block.forward = functools.partial(block.forward, scale=0.0)
    assert not checkpoint_module(block)(leaves()[0]).any()
    block.forward.remove()
    assert block.forward is theirs

    ours = checkpoint_module(block).forward
    theirs = block.forward = functools.partial(ours)
    ours.remove()
    assert block.forward is theirs
    assert repeats(block) == (0, 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_are_checkpointed_and_independent(duplicate):
    original = nn.Sequential(checkpoint_module(Block(), [torch.ops.aten.addmm.default]))
    twin = duplicate(original)
    original[0].forward.enabled = False
    assert repeats(twin) == (0, 1)
    assert twin[0].weight.grad is not None
    assert original[0].weight.grad is None
    assert repeats(duplicate(original)) == (0, 0)


def test_hooks_run_once_whenever_they_were_added():
    calls = []
    model = nn.Sequential(Block())
    model.register_forward_pre_hook(lambda *_: calls.append("before"))
    checkpoint_module(model)
    model[0].register_forward_hook(lambda _, args, output: calls.append("inside") or 2 * output)
    model[0].register_full_backward_hook(lambda *_: calls.append("backward"))
    model.register_forward_hook(lambda *_: calls.append("after"))
    assert repeats(model) == (1, 1)
    assert calls == ["before", "inside", "after", "backward"]


def test_a_deleted_module_is_freed_without_the_cycle_collector():
    with no_cycle_collector():
        block = checkpoint_module(Block())
        forward, alive = block.forward, weakref.ref(block)
        del block
        assert alive() is None
    with pytest.raises(RuntimeError, match="has been deleted"):
        forward(leaves()[0])


@pytest.mark.parametrize(
    ("target", "message"), [(torch.sin, "needs an nn.Module"), (nn.ModuleList(), "ModuleList has no forward")]
)
def test_bad_targets(target, message):
    with pytest.raises(TypeError, match=message):
        checkpoint_module(target)
