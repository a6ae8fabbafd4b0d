"""Run with Transformers 4 first on the path. A deep Llama must be cut into sections, and build no mask."""

import copy
import sys
from unittest import mock

import torch
import transformers as hf

import ac_compile
from ac_compile.segments import sections
from ac_compile.testing import measure_peak

LENGTH = 2048


def step(model, batch):
    model.zero_grad()
    peak = measure_peak(lambda: model(**batch).loss.backward())
    return peak, [parameter.grad for parameter in model.parameters()]


def main(compiler):
    assert hf.__version__.startswith("4."), hf.__version__
    sizes = {"hidden_size": 16, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 7}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, use_cache=False, **sizes)).train()
    model.gradient_checkpointing_enable()
    theirs, ids = copy.deepcopy(model), torch.randint(64, (1, LENGTH))
    plain = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    usual, expected = step(theirs, plain)
    budget = int(1.25 * usual)
    assert budget < 2 * LENGTH**2
    with ac_compile.record_plans() as plans:
        peak, found = step(ac_compile.compile(model, budget, compiler=compiler, tiling=False), plain)
    torch.testing.assert_close(found, expected)
    assert peak <= budget
    assert any("runs 7 of the" in note for plan in plans for note in plan.notes), plans

    ids = torch.randint(64, (2, 48))
    padded = {
        "input_ids": ids,
        "labels": ids,
        "attention_mask": (torch.arange(96).view(2, 48) % 7 != 3).long(),
    }
    torch.testing.assert_close(step(model, padded)[1], step(theirs, padded)[1])
    print("passed")


if __name__ == "__main__":
    with mock.patch.object(sections, "LEAST_SHARED", 40):
        main(sys.argv[1])
