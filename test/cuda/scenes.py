"""What is rehearsed. Each function runs in the process that `backstage` starts, and returns plain data."""

import gc
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from unittest import mock

import peft
import stage
import torch
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import fresh_cache
from torch.nn import functional as F

import ac_compile
from ac_compile.graph import UNBUDGETED, CompiledGraph
from ac_compile.inductor._torch import wrapper


class Loss(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs, labels, mask=None):
        return self.inner(inputs, labels=labels, **({} if mask is None else {"attention_mask": mask})).loss


class UNet(nn.Module):
    def __init__(self, widths=(64, 128, 256)):
        super().__init__()
        self.down = nn.ModuleList(map(self._level, (3, *widths), widths))
        self.up = nn.ModuleList(self._level(3 * width, width) for width in widths[-2::-1])
        self.out = nn.Conv2d(widths[0], 3, 1)

    @staticmethod
    def _level(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())

    def forward(self, x, noise):
        skips = [x := self.down[0](x)]
        for level in self.down[1:]:
            skips.append(x := level(F.avg_pool2d(x, 2)))
        for level, skip in zip(self.up, skips[-2::-1], strict=True):
            x = level(torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1))
        return F.mse_loss(self.out(x), noise)


def _tokens(*shape):
    return torch.empty(shape, dtype=torch.long)


def llama(batch=16, length=4096, vocabulary=4096, layers=2):
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    }
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, num_hidden_layers=layers, use_cache=False, **sizes
    )
    return Loss(transformers.LlamaForCausalLM(config)), (_tokens(batch, length), _tokens(batch, length))


def padded_llama():
    model, batch = llama()
    return model, (*batch, _tokens(*batch[0].shape))


def long_llama(layers=2):
    """One row, whose logits are most of the peak."""
    return llama(batch=1, length=32768, vocabulary=128256, layers=layers)


def llama_8b():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    config = transformers.LlamaConfig(num_attention_heads=32, num_key_value_heads=8, use_cache=False, **sizes)
    return Loss(transformers.LlamaForCausalLM(config).bfloat16()), (_tokens(1, 2**19), _tokens(1, 2**19))


def adapted_8b():
    model, batch = llama_8b()
    return Loss(peft.get_peft_model(model.inner, peft.LoraConfig(r=16, target_modules="all-linear"))), batch


def gpt2(layers=2):
    """Its vocabulary is odd, so Inductor pads the head."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, use_cache=False))
    model.loss_type = "ForCausalLM"
    return Loss(model), (_tokens(32, 1024), _tokens(32, 1024))


def resnet():
    config = transformers.ResNetConfig(
        hidden_sizes=[256, 512], depths=[2, 1], num_labels=16, problem_type="single_label_classification"
    )
    return Loss(transformers.ResNetForImageClassification(config)), (
        torch.empty(256, 3, 224, 224),
        _tokens(256),
    )


def unet():
    return UNet(), (torch.empty(32, 3, 256, 256), torch.empty(32, 3, 256, 256))


def norms():
    """Little but norms, so that the peak is where their weights' gradients are added up."""

    class Norms(nn.Sequential):
        def forward(self, x, target):
            return (super().forward(x) * target).sum()

    return Norms(nn.Linear(768, 768), nn.LayerNorm(768)), (torch.empty(2**14, 768), torch.empty(2**14, 768))


@dataclass
class Outcome:
    plan: ac_compile.Plan
    planned: int
    """The planner's own figure for the plan's peak, before any code was read."""
    peak: int
    """The higher of two steps', by the stage's count."""
    attempts: int
    kernels: list[str]
    operators: str
    """Those that ran outside Triton's kernels."""


def train(build, attention="flash", budget="50%", entry="backend", **options):
    torch.compiler.reset()
    gc.collect()
    gc.freeze()  # Or each count of a peak would walk all that is loaded.
    stage.attention = attention
    stage.sources.clear()
    stage.tally.operators.clear()
    with torch.device("meta"):
        model, batch = build()
    model, batch = stage.move_to_gpu(model.train()), [*map(stage.on_gpu, batch)]
    if entry == "backend":
        run = torch.compile(model, backend=ac_compile.backend(budget), fullgraph=True)
    else:
        run = ac_compile.compile(model, budget, **options)

    def step():
        run(*batch).backward()
        model.zero_grad()

    def noting(graph, limits, *args, compile_once=CompiledGraph._compile, **kwargs):
        code = compile_once(graph, limits, *args, **kwargs)
        attempts.extend([code] * (limits != UNBUDGETED))
        return code

    attempts = []
    with stage.fakes_as_plain(), mock.patch.object(CompiledGraph, "_compile", noting):
        first = stage.tally.peak_of(step)
        with ac_compile.record_plans() as plans:
            peak = max(first, stage.tally.peak_of(step))
    (plan,) = plans
    return Outcome(
        plan,
        attempts[-1].planned.peak,
        peak,
        len(attempts),
        list(stage.sources),
        " ".join(stage.tally.operators),
    )


def masked_attention():
    class Attention(nn.Linear):
        def forward(self, x, mask):
            heads = super().forward(x).view(1, -1, 12, 64).transpose(1, 2)
            allowed = (mask[:, :1] > mask[:, 0])[None, None]
            return F.scaled_dot_product_attention(heads, heads, heads, allowed).square().sum()

    return Attention(768, 768), ()


def graphs_for_lengths(build, *lengths):
    """How many a model of two tensors needs for these numbers of rows, and their kernels."""
    torch.compiler.reset()
    stage.attention = "cudnn"
    stage.sources.clear()
    with torch.device("meta"):
        model = stage.move_to_gpu(build()[0])
    graphs = CompileCounterWithBackend(ac_compile.backend())
    run = torch.compile(model, backend=graphs, fullgraph=True)
    for length in lengths:
        x = stage.on_gpu(torch.empty(length, 768, device="meta"))
        torch._dynamo.mark_dynamic(x, 0)
        run(x, x).backward()
    return graphs.frame_count, list(stage.sources)


def train_with_offload(build, budget, offload="64GiB"):
    """The outcome, and the bytes that its two steps copied to the host."""
    with stage.offloading() as copied:
        return train(build, "flash", budget, "compile", offload=offload), sum(copied)


def train_without_counting_attention():
    """A planted fault that no CPU's graph could show: the read-back misses what a CUDA kernel returns."""

    def forgetful(kernel, *args, usual=wrapper._replay_call):
        if "_cudnn_attention" not in str(kernel.op_overload):
            usual(kernel, *args)

    with mock.patch.object(wrapper, "_replay_call", forgetful), fresh_cache():
        return train(partial(llama, layers=1), "cudnn", budget=None)


def _explained(*step):
    """Its peak on a card that is not there, and whether CUDA's attention was traced."""
    stage.attention = "cudnn"
    stage.attended.clear()
    return ac_compile.explain(*step, device="h200").peak, bool(stage.attended)


def explain_llama(is_autocast):
    with torch.device("meta"):
        model, batch = llama(layers=1)
    with torch.autocast("cuda", torch.bfloat16) if is_autocast else nullcontext():
        return _explained(model if is_autocast else model.bfloat16(), batch)


def explain_on_the_host(is_closure):
    """A module's tensors can be stood in for on the GPU that is here, and a closure's cannot."""
    layer, x = nn.Linear(8, 8), torch.randn(1, 2, 64, 8)

    def attend(layer, x):
        return F.scaled_dot_product_attention(*[layer(x)] * 3).square().sum()

    return _explained(partial(attend, layer), x) if is_closure else _explained(attend, (layer, x))
