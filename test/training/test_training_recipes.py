"""The recipes in docs/how-to/trainers.md, run as written on tiny models.

The trainers keep their defaults, such as fused AdamW, and their own checkpointing is on. Ours has Inductor,
and less memory than that checkpointing takes.
"""

import functools
import re
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from tiny_transformers import VOCABULARY, WIDTH, hf, llama
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ac_compile
from ac_compile.training import free_memory

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly"), pytest.mark.filterwarnings("ignore")]
PAGE = (Path(__file__).parents[2] / "docs" / "how-to" / "trainers.md").read_text()
WORDS = ["end", "a", "b", "c"]
TEXTS = ["a b c " * 64, "b a " * 80] * 2
STEPS, LENGTH = 3, 192
SHARE = 0.8
"""Of the peak under the trainer's own checkpointing."""


class Steps:
    """From each call of the function that gives the loss to the optimizer's step."""

    def __init__(self, compile_):
        self.peaks, self.gradients, self.graphs = [], [], []
        self._compile, self._profiling = compile_, ExitStack()

    def compile(self, function, budget=None):
        if not callable(function):
            return functools.partial(self.compile, budget=function)
        compiled = self.compiled = self._compile(function, budget)

        @functools.wraps(function)
        def watched(*args, **kwargs):
            self._trace = self._profiling.enter_context(torch.profiler.profile(profile_memory=True))
            return compiled(*args, **kwargs)

        return watched

    def before_optimizer(self, optimizer, args, kwargs):
        """Lightning runs both passes inside the optimizer's step."""
        if closure := kwargs.get("closure"):
            return args, {"closure": lambda: (closure(), self.finish(optimizer))[0]}
        return self.finish(optimizer)

    def finish(self, optimizer):
        self._profiling.close()
        events = sorted(self._trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        self.peaks.append(max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")))
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        self.gradients.append([each.grad.clone() for each in parameters if each.grad is not None])
        self.graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs a recipe with `compile` and without. `prepare` gives its variables."""

    def train(recipe, prepare, compile_):
        torch.manual_seed(0)
        variables, steps = prepare(), Steps(compile_)
        with steps._profiling, register_optimizer_step_pre_hook(steps.before_optimizer):
            exec(recipe, {"ac_compile": steps, "torch": torch, "F": F, "tokenizer": tokenizer()} | variables)
        return steps

    def run(title, prepare):
        (section,) = (each for each in PAGE.split("\n## ") if each.startswith(title))
        recipe = re.findall(r"(?ms)^```python\n(.*?)^```", section)[-1]
        theirs = train(recipe, prepare, lambda function, budget: function)
        budget = SHARE * max(theirs.peaks)
        monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
        monkeypatch.setattr(free_memory, "free_bytes", lambda _: int(budget / (1 - free_memory.MARGIN)))
        ours = train(recipe, prepare, ac_compile.compile)
        assert len(ours.peaks) == STEPS and max(ours.peaks) <= budget
        torch.testing.assert_close(ours.gradients, theirs.gradients, rtol=2e-3, atol=1e-5)
        assert ours.graphs[-1] == ours.graphs[-2]
        assert (
            not ours.compiled.ac_compile_run.derivatives.are_expected
        )  # A false alarm would slow the start.

    return run


def settings(folder):
    return {
        "output_dir": str(folder),
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
        "gradient_checkpointing": True,
    }


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "end"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")


def test_trainer(check, tmp_path):
    def prepare():
        model, rows = llama(layers=1)[0], torch.randint(VOCABULARY, (4, LENGTH))
        dataset = [{"input_ids": row, "labels": row} for row in rows]
        arguments = hf.TrainingArguments(**settings(tmp_path))
        return {"Trainer": hf.Trainer, "model": model, "arguments": arguments, "dataset": dataset}

    check("Trainer", prepare)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl(kind, check, tmp_path, monkeypatch):
    """DPO switches checkpointing off and on inside the step."""
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    # The width of a buffer in TRL's own loss head, scaled down with the model.
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 16)
    columns = (
        {"text": TEXTS} if kind == "SFT" else {"prompt": ["a "] * 4, "chosen": TEXTS, "rejected": TEXTS[::-1]}
    )

    def prepare():
        model, dataset = llama(layers=1)[0], datasets.Dataset.from_dict(columns)
        trainer = getattr(trl, f"{kind}Trainer")
        arguments = getattr(trl, f"{kind}Config")(**settings(tmp_path))
        models = {"model": model, "reference": llama(layers=1)[0]}
        return {f"{kind}Trainer": trainer, "arguments": arguments, "dataset": dataset} | models

    check("TRL" if kind == "SFT" else kind, prepare)


def test_grpo(check, tmp_path, monkeypatch):
    """It generates between the steps, and each switch of checkpointing adds a hook to the embedding."""
    trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 16)

    four_tokens = {"max_completion_length": 4, "generation_kwargs": {"min_new_tokens": 4}}

    def prepare():
        config = llama()[0].config
        config.vocab_size, config.num_hidden_layers, config.intermediate_size = len(WORDS), 4, 8 * WIDTH
        return {
            "GRPOTrainer": trl.GRPOTrainer,
            "model": hf.LlamaForCausalLM(config),
            "reward": lambda completions, **_: [float(len(each)) for each in completions],
            "arguments": trl.GRPOConfig(**settings(tmp_path), num_generations=4, **four_tokens),
            "prompts": datasets.Dataset.from_dict({"prompt": ["a b c " * 16] * 4}),
            "adapters": peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["up_proj"]),
        }

    check("GRPO", prepare)


def test_a_vision_language_model(check, tmp_path):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 8 * WIDTH, "num_attention_heads": 2}
    image_token, patches = VOCABULARY - 1, 64

    def prepare():
        config = hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(num_hidden_layers=2, image_size=16, patch_size=2, **sizes),
            text_config=hf.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes),
            image_token_index=image_token,
            vision_feature_layer=-1,
        )
        rows = F.pad(torch.randint(image_token, (4, 32)), (patches, 0), value=image_token)
        return {
            "Trainer": hf.Trainer,
            "model": hf.LlavaForConditionalGeneration(config),
            "arguments": hf.TrainingArguments(**settings(tmp_path)),
            "dataset": [
                {"input_ids": row, "labels": row, "pixel_values": torch.randn(3, 16, 16)} for row in rows
            ],
        }

    check("Trainer", prepare)


def test_lightning(check):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = llama(layers=1)[0]
            self.net.activation_checkpointing_enable()

        def training_step(self, ids, batch_idx):
            loss = F.cross_entropy(self.net(ids, use_cache=False).logits.flatten(0, 1), ids.flatten())
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-5)

    def prepare():
        loader = torch.utils.data.DataLoader(torch.randint(VOCABULARY, (4 * STEPS, LENGTH)), batch_size=4)
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
        return {"module": Task(), "trainer": trainer, "loader": loader}

    check("Lightning", prepare)


def test_sentence_transformers(check, tmp_path):
    st, datasets = map(pytest.importorskip, ("sentence_transformers", "datasets"))
    losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": 4 * WIDTH,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "hidden_dropout_prob": 0.0,  # Inductor draws in its own way.
        "attention_probs_dropout_prob": 0.0,
    }
    hf.BertModel(hf.BertConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)

    def prepare():
        model = st.SentenceTransformer(str(tmp_path), device="cpu")
        return {
            "SentenceTransformerTrainer": st.SentenceTransformerTrainer,
            "model": model,
            "arguments": st.SentenceTransformerTrainingArguments(**settings(tmp_path)),
            "dataset": datasets.Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[::-1]}),
            "loss": losses.MultipleNegativesRankingLoss(model),
        }

    check("sentence-transformers", prepare)


def test_diffusers(check):
    diffusers = pytest.importorskip("diffusers")

    def prepare():
        unet = diffusers.UNet2DModel(
            block_out_channels=(8,),
            layers_per_block=1,
            norm_num_groups=2,
            add_attention=False,
            down_block_types=("DownBlock2D",),
            up_block_types=("UpBlock2D",),
        )
        unet.enable_gradient_checkpointing()
        return {
            "unet": unet,
            "scheduler": diffusers.DDPMScheduler(),
            "loader": torch.randn(STEPS, 8, 3, 32, 32),
            "optimizer": torch.optim.AdamW(unet.parameters(), 1e-5),
        }

    check("diffusers", prepare)
