"""The check of an attention mask: right for any mask, and as cheap at any length."""

import operator
import random
from collections import Counter

import pytest
import torch
import transformers as hf
from torch import fx
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.masking_utils import create_causal_mask

from ac_compile.integrations import masks
from ac_compile.integrations.masks import Pattern
from ac_compile.testing import measure_peak

COMPARISONS = operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne
LOGIC = operator.and_, operator.or_, torch.logical_and, torch.logical_or


class RandomMask:
    """A graph as Dynamo gives it, with real tensors for its examples. Most of its inputs are nearly plain."""

    def __init__(self, rng):
        self.rng, self.graph, self.given = rng, fx.Graph(), {}
        self.rows = rng.randint(2, 7)
        self.columns = self.rows + (rng.random() < 0.15)
        self.dtype = rng.choice([torch.int64, torch.int64, torch.int8, torch.uint8])
        self.q = self.input(torch.arange(self.rows, dtype=self.dtype).view(1, 1, -1, 1))
        self.k = self.input(torch.arange(self.columns, dtype=self.dtype).view(1, 1, 1, -1))
        start = rng.choice([self.call(operator.le, self.k, self.q), self.matrix(torch.bool)])
        self.mask = self.call(rng.choice(LOGIC), start, self.condition(2))

    def input(self, value):
        self.given[node := self.graph.placeholder(f"input_{len(self.given)}")] = value
        node.meta["example_value"] = value.clone()
        return node

    def call(self, target, *args):
        node = self.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args
        )
        function = getattr(torch.Tensor, target) if isinstance(target, str) else target
        node.meta["example_value"] = function(*fx.map_arg(args, lambda arg: arg.meta["example_value"]))
        return node

    def spoiled(self, value):
        if self.rng.random() < 0.4:
            value.view(-1)[self.rng.randrange(value.numel())] = self.rng.choice([0, 1, 2, 127])
        return self.input(value)

    def matrix(self, dtype):
        ones = torch.ones(2, 1, self.rows, self.columns, dtype=dtype)
        return self.spoiled(ones.tril(self.rng.choice([0, 0, 0, -1, 1, 9])))

    def vector(self):
        shape = self.rng.choice([(2, 1, self.rows, 1), (2, 1, 1, self.columns), (self.columns,), ()])
        return self.spoiled(torch.full(shape, self.rng.choice([0, 1, 1, 126]), dtype=self.dtype))

    def number(self, depth):
        choice = self.rng.randrange(7 if depth else 4)
        if choice < 4:
            return [lambda: self.q, lambda: self.k, self.vector, lambda: self.matrix(self.dtype)][choice]()
        if choice == 4:
            return self.call("to", self.condition(depth - 1), torch.int64)
        target = self.rng.choice([operator.add, operator.sub, operator.sub, operator.and_, operator.or_])
        return self.call(target, self.number(depth - 1), self.number(depth - 1))

    def condition(self, depth):
        choice = self.rng.randrange(6 if depth else 3)
        if choice == 0:
            return self.call("bool", self.number(depth))
        if choice < 4:
            other = self.rng.choice([self.number(0), self.rng.randint(0, 8)])
            return self.call(self.rng.choice(COMPARISONS), self.number(depth), other)
        if choice == 4:
            return self.call(self.rng.choice([operator.invert, torch.logical_not]), self.condition(depth - 1))
        return self.call(self.rng.choice(LOGIC), self.condition(depth - 1), self.condition(depth - 1))


def dense_pattern(mask):
    if mask.all():
        return Pattern.FULL
    is_causal = mask.shape[-2] == mask.shape[-1] and (mask == torch.ones_like(mask).tril()).all()
    return Pattern.CAUSAL if is_causal else Pattern.OTHER


def test_no_random_mask_is_dropped_wrongly_and_few_are_kept_needlessly():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(1500):
        drawn = RandomMask(rng)
        recipe = masks._Recipe.of(drawn.mask)
        found = recipe.pattern([drawn.given[node] for node in recipe.inputs])
        expected = dense_pattern(drawn.mask.meta["example_value"])
        assert found in (expected, Pattern.OTHER), (drawn.graph, drawn.given)
        outcomes[expected, found] += 1
    for plain in (Pattern.CAUSAL, Pattern.FULL):
        assert outcomes[plain, plain] > max(100, 5 * outcomes[plain, Pattern.OTHER])


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.devices.append(
                (result[0] if isinstance(result, tuple) else torch.as_tensor(result)).device.type
            )
        return result


class Reads(TorchFunctionMode):
    """Of values by the host. `tolist` never reaches a dispatch mode."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = "tolist", "item", "numpy", "cpu", "nonzero", "equal", "__bool__", "__int__", "__index__"
        self.count += function.__name__ in names
        return function(*args, **(kwargs or {}))


def check_of(make_mask, *args, device="cpu", length):
    """The guard's test for a traced attention, and whether the graph lost its mask."""
    found = []

    def backend(module, inputs):
        given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                masks.guards,
                "add_guard",
                lambda nodes, holds, _: found.append(lambda: holds([given[n] for n in nodes])),
            )
            masks.drop_needless_masks(module, inputs)
        (attention,) = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
        found.append(attention.args[3] is None)
        return lambda *_: [None]

    def attend(x, *args):
        return F.scaled_dot_product_attention(x, x, x, make_mask(x, *args))

    torch.compile(attend, backend=backend, dynamic=False)(torch.zeros(1, 1, length, 1, device=device), *args)
    return found


def transformers_mask(x, padding=None, positions=None):
    return create_causal_mask(CONFIG, x[0], padding, None, position_ids=positions)


CONFIG = hf.LlamaConfig(attn_implementation="sdpa")
CASES = {
    "padding": lambda length: (transformers_mask, torch.ones(1, length, dtype=torch.long)),
    "packing": lambda length: (transformers_mask, None, torch.arange(length)[None]),
    "an input": lambda length: (lambda x, mask: mask, torch.ones(1, 1, length, length).bool().tril()),
}


@pytest.mark.parametrize("case", CASES)
def test_a_check_takes_the_same_few_kernels_at_any_length_and_one_wait(case):
    counts = []
    for length in (64, 2048):
        check, is_dropped = check_of(*CASES[case](length), length=length)
        with Kernels() as kernels, Reads() as reads:
            assert check() and is_dropped
        counts.append((len(kernels.devices), reads.count))
    assert counts[0] == counts[1] and counts[0][0] < 70 and counts[0][1] == 1
    assert measure_peak(check) < 256 * length


def test_a_mask_that_only_sizes_decide_is_checked_without_the_device():
    def window(x):
        places = torch.arange(x.shape[2], device=x.device)
        q, k = places[None, None, :, None], places[None, None, None, :]
        return ((k <= q) & (q - k < 64)).to(x.device)

    for length, is_plain in ((64, True), (65, False)):
        check, is_dropped = check_of(window, device="meta", length=length)
        with Kernels() as kernels:
            assert check() and is_dropped == is_plain
        assert set(kernels.devices) == {"cpu"}
