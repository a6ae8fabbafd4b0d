"""Small models that fall into several graphs, and a loop that measures every step."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ac_compile
from ac_compile.testing import measure_peak

WIDTH, ROWS = 16, 1024
EXACT = {"compiler": "aot_eager", "tiling": False}


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = dropout

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(x)).tanh().sin(), self.dropout, self.training))


class Stack(nn.Module):
    def __init__(self, depth=6, between=lambda x: x, dropout=0.0):
        super().__init__()
        self.blocks, self.between = nn.ModuleList(Block(dropout) for _ in range(depth)), between

    def forward(self, x):
        for block in self.blocks:
            x = self.between(block(x))
        return x.square().mean()


class Broken(Stack):
    """Three graphs of two blocks each."""

    def forward(self, x):
        x = self.blocks[1](self.blocks[0](x))
        torch._dynamo.graph_break()
        x = self.blocks[3](self.blocks[2](x))
        torch._dynamo.graph_break()
        return self.blocks[5](self.blocks[4](x)).square().mean()


class Classifier(nn.Module):
    def __init__(self, classes=256, dropout=0.2):
        super().__init__()
        self.block, self.head = Block(dropout), nn.Linear(WIDTH, classes)

    def forward(self, x, labels):
        logits = self.head(self.block(x))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def rows(device="cpu", count=ROWS):
    return torch.randn(count, WIDTH, device=device)


def train(model, batches, loss_of=lambda result: result, measure=measure_peak):
    """Each step's peak, and each step's gradients. A batch is a tuple of arguments or a dict of keywords."""
    peaks, gradients = [], []
    for seed, batch in enumerate(batches):
        args, kwargs = ((), batch) if isinstance(batch, dict) else (batch, {})
        model.zero_grad()
        torch.manual_seed(seed)
        peaks.append(measure(lambda a=args, k=kwargs: loss_of(model(*a, **k)).backward()))
        gradients.append([p.grad.clone() for p in model.parameters() if p.grad is not None])
    return peaks, gradients


def check_half(model, batches, loss_of=lambda result: result, share=0.5, tolerance=None, **options):
    """Trains within a share of eager's peak and with eager's gradients. Returns the peaks and the budget."""
    usual, expected = train(copy.deepcopy(model), batches, loss_of)
    budget = int(share * max(usual))
    peaks, found = train(ac_compile.compile(model, budget, **EXACT | options), batches, loss_of)
    assert max(peaks) <= budget, (peaks, budget)
    torch.testing.assert_close(found, expected, **tolerance or {})
    return peaks, budget


def packed(layer, kind):
    """bitsandbytes' own layer."""
    library, sizes = pytest.importorskip("bitsandbytes.nn"), layer.weight.T.shape
    if kind == "int8":
        # On a CPU only a layer that is not training takes a GPU's way, through int8 products.
        made = library.Linear8bitLt(*sizes, has_fp16_weights=False).eval()
    else:
        made = library.Linear4bit(
            *sizes, True, torch.float32, compress_statistics=kind == "nested", quant_type="nf4"
        )
    made.load_state_dict(layer.state_dict())
    made.to("cpu")(torch.zeros(1, sizes[0]))  # Its first call changes it.
    return made


def quantized(depth, kind):
    model = Stack(depth)
    for block in model.blocks:
        block.up = packed(block.up, kind)
    return model
