"""Fine-tunes a language model with Trainer and LoRA: python examples/trainer_lora.py [--budget auto]"""

import argparse
import tempfile
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import ac_compile


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="a file of paragraphs to learn")
    parser.add_argument("--budget", default="auto")
    parser.add_argument("--compiler", default="inductor")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = filter(str.strip, options.text.read_text().split("\n\n"))
    dataset = [tokenizer(paragraph, truncation=True, max_length=64) for paragraph in paragraphs]

    model = AutoModelForCausalLM.from_pretrained(options.model)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=4,
            dataloader_drop_last=True,
            learning_rate=2e-3,
            logging_steps=1,
            report_to="none",
        )
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = Trainer(model, settings, collator, dataset)
        # The one line.
        trainer.compute_loss = ac_compile.compile(
            trainer.compute_loss, options.budget, compiler=options.compiler
        )
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
