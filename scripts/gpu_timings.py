"""What `gpu_report.py` times, on a Llama of 1.1B parameters in bfloat16.

Each function has a process to itself. It compiles beside the others, and is timed once it is alone.
"""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from functools import partial

import torch
from gpu_checks import MIB, Figures, Setting, within
from torch import Tensor, nn

import ac_compile
from ac_compile.testing import measure_peak

ROWS, LENGTH = 4, 2048
TIMED_STEPS = 5
BATCHES, SHORTEST = 12, 512


def _shrinkage(setting: Setting) -> int:
    return 1 if setting.is_gpu else 16


def _llama(setting: Setting) -> nn.Module:
    import transformers  # It takes seconds, which the other checks need not spend.

    sizes = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32}
    sizes = {name: size // _shrinkage(setting) for name, size in sizes.items()}
    layers, key_heads = (22, 4) if setting.is_gpu else (2, 1)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, num_key_value_heads=key_heads, use_cache=False, **sizes
    )
    with torch.device(setting.device):
        return transformers.LlamaForCausalLM(config).to(torch.bfloat16).train()


def _warm_up(setting: Setting, step: Callable[[], object]) -> float:
    """Its seconds. The processes share the GPU, so this one gives back what it has cached."""
    seconds = setting.seconds(step)
    torch.cuda.empty_cache()
    return seconds


class _Loss(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        labels = tokens if mask is None else tokens.masked_fill(mask == 0, -100)
        return self.inner(tokens, attention_mask=mask, labels=labels).loss


def one_shape(
    setting: Setting,
    until_alone: Callable[[], None],
    *,
    budget: str | None = None,
    is_compiled: bool = True,
    checkpoints: bool = False,
    parts: int = 1,
) -> Figures:
    """Full fine-tuning, on 4 x 2048 tokens."""
    inner, shape = _llama(setting), (ROWS // parts, LENGTH // _shrinkage(setting))
    batches = [torch.randint(inner.config.vocab_size, shape, device=setting.device) for _ in range(parts)]
    if checkpoints:
        inner.gradient_checkpointing_enable()
    run: Callable[[Tensor], Tensor] = _Loss(inner)
    if budget:
        run = ac_compile.compile(run, budget, compiler=setting.compiler)
    elif is_compiled:
        run = torch.compile(run, backend=setting.compiler)

    def step() -> None:
        for tokens in batches:
            run(tokens).backward()
        inner.zero_grad()

    first = [_warm_up(setting, step) for _ in range(3)]
    until_alone()
    steady = min(setting.seconds(step) for _ in range(TIMED_STEPS))
    with ac_compile.record_plans() as plans:
        peak = measure_peak(step)
    figures = within(plans[0], peak) if budget else {"measured MiB": round(peak / MIB, 1)}
    return figures | {"step ms": round(1000 * steady, 1), "wait s": round(sum(first) - len(first) * steady)}


def _padded_batches(vocabulary: int, setting: Setting) -> list[tuple[Tensor, Tensor]]:
    batches = []
    for drawn in random.Random(0).sample(range(SHORTEST, LENGTH), BATCHES):
        length = drawn // _shrinkage(setting)
        tokens = torch.randint(vocabulary, (ROWS, length), device=setting.device)
        mask = torch.ones_like(tokens)
        mask[-1, length // 2 :] = 0
        batches.append((tokens, mask))
    return batches


def _gradient(run: Callable[..., Tensor], model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    model.zero_grad()
    run(*batch).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def changing_lengths(
    setting: Setting, until_alone: Callable[[], None], *, share: float | None = None
) -> Figures:
    """LoRA on padded batches. The budget is a share of checkpointing's peak. With none, it checkpoints."""
    import peft

    inner = _llama(setting)
    inner.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    run = model = _Loss(peft.get_peft_model(inner, adapters))
    batches = _padded_batches(inner.config.vocab_size, setting)
    longest = max(batches, key=lambda batch: batch[0].numel())

    def step(batch: tuple[Tensor, Tensor]) -> None:
        model.zero_grad()
        run(*batch).backward()

    def peak_of(batch: tuple[Tensor, Tensor]) -> int:
        model.zero_grad()
        return measure_peak(step, batch)

    def error() -> float:
        return ((_gradient(run, model, longest) - exact).norm() / exact.norm()).item()

    def epoch(timer: Callable[[Callable[[], object]], float] = setting.seconds) -> list[float]:
        return [timer(partial(step, batch)) for batch in batches]

    in_float32 = copy.deepcopy(model).float()
    exact = _gradient(in_float32, in_float32, longest)
    del in_float32
    torch.cuda.empty_cache()
    eagers_error = error()
    budget = int((share or 1) * peak_of(longest))
    if share:
        run = ac_compile.compile(model, budget, compiler=setting.compiler)
    first = [*epoch(partial(_warm_up, setting)), *epoch(partial(_warm_up, setting))]
    peak, our_error = max(map(peak_of, [longest, *batches[:3]])), error()
    assert peak <= budget or not share, f"a step took {peak} bytes of a budget of {budget}"
    assert our_error < 1.5 * eagers_error, f"its gradient is off by {our_error}, eager's by {eagers_error}"
    torch.cuda.empty_cache()
    until_alone()
    steady = sum(map(min, epoch(), epoch())) / BATCHES
    return {
        "measured MiB": round(peak / MIB, 1),
        "off float32's gradient by": float(f"{our_error:.1e}"),
        "step ms": round(1000 * steady, 1),
        "first step s": round(first[0], 1),
        "wait s": round(sum(first) - len(first) * steady),
    }
