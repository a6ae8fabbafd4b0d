"""Runs of Transformers' Trainer: bf16, gradient accumulation, and padded batches of changing length."""

import tempfile
from dataclasses import dataclass

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from ac_compile.testing import measure_peak

BATCH, SHORTEST, LONGEST = 8, 49, 64


@dataclass
class Run:
    losses: list[float]
    peaks: list[int]
    """Of each forward and backward."""
    trainer: hf.Trainer


def with_lora(model):
    import peft

    is_gpt2 = isinstance(model, hf.GPT2LMHeadModel)
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=is_gpt2)
    return peft.get_peft_model(model, config)


def examples(batch, count=64):
    """`batch` is a family's maker of batches."""
    lengths = torch.randint(SHORTEST, LONGEST + 1, (count,)).tolist()
    return [{name: value[0] for name, value in batch(2, length).items()} for length in lengths]


def padded(rows):
    def stack(name):
        values = [row[name] for row in rows]
        if values[0].dim() != 1:
            return torch.stack(values)
        return pad_sequence(values, batch_first=True, padding_value=-100 if name == "labels" else 0)

    return {name: stack(name) for name in rows[0]}


def run_trainer(model, dataset, steps=30):
    peaks = []

    class Measuring(hf.Trainer):
        def training_step(self, *args, **kwargs):
            losses, step = [], super().training_step
            peaks.append(measure_peak(lambda: losses.append(step(*args, **kwargs))))
            return losses[0]

    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=2,
            bf16=True,
            learning_rate=1e-2,
            logging_steps=1,
            use_cpu=True,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Measuring(model, arguments, padded, dataset)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    return Run([entry["loss"] for entry in trainer.state.log_history if "loss" in entry], peaks, trainer)
