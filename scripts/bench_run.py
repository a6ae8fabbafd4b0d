"""A run as people train: a deep Llama with LoRA, accumulation, and a new length in every padded batch.

Each way runs three epochs in a process of its own, with empty caches. The wait is what the run took beyond
the last epoch's pace. Our budget is checkpointing's peak on the longest batch. Seconds are processor time,
with the C++ compiler's included.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from statistics import median

import peft
import torch
import transformers

import ac_compile

LAYERS, BATCHES, ROWS, ACCUMULATED, VOCABULARY = 24, 32, 2, 4, 256
SHORTEST, LONGEST = 64, 512
EPOCHS = 3
"""A rare length gets a plan of its own when it comes again, so the second epoch may still compile."""
SETTLED, STALL = 10, 2.0
"""A stall is a later batch that takes this many seconds, and five times the median."""
CHECKPOINTING, STOCK = "checkpointing", "stock"


def model_and_batches() -> tuple[torch.nn.Module, list[dict[str, torch.Tensor]]]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=LAYERS, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    batches = []
    for length in random.Random(0).sample(range(SHORTEST, LONGEST), BATCHES):
        ids, mask = torch.randint(VOCABULARY, (ROWS, length)), torch.ones(ROWS, length, dtype=torch.long)
        mask[-1, -length // 4 :] = 0
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train(), batches


def seconds_of(way: str) -> list[float]:
    """For each batch. A way is checkpointing, that with torch.compile inside each layer, or a compiler."""
    torch.set_num_threads(1)
    torch.compile(torch.cos)(torch.zeros(8))  # Inductor tries out the C++ compiler once.
    model, batches = model_and_batches()

    def loss_of(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return model(**batch).loss

    longest = max(batches, key=lambda batch: batch["input_ids"].numel())
    budget = ac_compile.testing.measure_peak(lambda: loss_of(longest).backward())
    model.zero_grad()
    for layer in model.get_base_model().model.layers if way == STOCK else ():
        layer.self_attn.compile()
        layer.mlp.compile()
    run = loss_of if way in (CHECKPOINTING, STOCK) else ac_compile.compile(loss_of, budget, compiler=way)
    spent = []
    for number, batch in enumerate(EPOCHS * batches, start=1):
        before = sum(os.times()[:4])
        run(batch).backward()
        spent.append(sum(os.times()[:4]) - before)
        if number % ACCUMULATED == 0:
            model.zero_grad()
    return spent


def in_a_new_process(way: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        return json.loads(subprocess.check_output([sys.executable, __file__, "--one", way], env=settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", help="print this way's seconds, from this process")
    if way := parser.parse_args().one:
        print(seconds_of(way))
        return
    print("| way | first step, s | wait, s | stalls | step, over checkpointing's |" + "\n" + "|---" * 5 + "|")
    epochs = {}
    for way in (CHECKPOINTING, STOCK, "inductor", "aot_eager", "eager"):
        spent = in_a_new_process(way)
        epochs[way] = sum(spent[-BATCHES:])
        wait = max(sum(spent) - EPOCHS * epochs[way], 0)
        stalls = sum(seconds > max(STALL, 5 * median(spent)) for seconds in spent[SETTLED:])
        step = epochs[way] / epochs[CHECKPOINTING]
        print(f"| {way} | {spent[0]:.1f} | {wait:.0f} | {stalls} | {step:.2f} |", flush=True)


if __name__ == "__main__":
    main()
