"""The recipes in docs/training.md, run as written on tiny models, with each library's checkpointing on."""

import functools
import re
from pathlib import Path

import pytest
import torch
from tiny_transformers import VOCABULARY, WIDTH, hf, llama
from torch.nn import functional as F
from training_kit import EXACT

import ac_compile

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("briefly"), pytest.mark.filterwarnings("ignore")]
PAGE = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
WORDS = ["end", "a", "b", "c"]
TEXTS = ["a b c " * 12, "b a " * 10] * 2


@pytest.fixture
def check(monkeypatch):
    """Runs a recipe with `compile` and without. `prepare` gives its variables, and what it trains."""

    def run(title, prepare):
        (recipe,) = re.findall(rf"(?ms)^### {title}\n.*?^```py\n(.*?)^```", PAGE)
        weights = []
        for compile_ in (without_compiling, functools.partial(ac_compile.compile, **EXACT)):
            torch.manual_seed(0)
            variables, model = prepare()
            before = [parameter.detach().clone() for parameter in model.parameters()]
            with ac_compile.record_plans() as plans, monkeypatch.context() as patch:
                patch.setattr(ac_compile, "compile", compile_)
                exec(recipe, {"ac_compile": ac_compile, "torch": torch, "F": F} | variables)
            weights.append([new.detach() - old for new, old in zip(model.parameters(), before, strict=True)])
        torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-6)
        assert any(change.any() for change in weights[1])
        # The layers are in a plan, and with memory to spare none of their matmuls is repeated.
        assert max(len(plan.saved) for plan in plans) > 8
        assert not any("mm" in tensor.op or "conv" in tensor.op for tensor in plans[-1].recomputed)

    return run


def without_compiling(function, budget=None):
    return function if callable(function) else lambda decorated: decorated


def settings(folder):
    return {
        "output_dir": str(folder),
        "max_steps": 2,
        "per_device_train_batch_size": 4,
        "optim": "sgd",
        "learning_rate": 0.1,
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
        model, rows = llama(layers=1)[0], torch.randint(VOCABULARY, (4, 32))
        dataset = [{"input_ids": row, "labels": row} for row in rows]
        arguments = hf.TrainingArguments(**settings(tmp_path))
        return {"Trainer": hf.Trainer, "model": model, "arguments": arguments, "dataset": dataset}, model

    check("Trainer", prepare)


def test_trl(check, tmp_path):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))

    def prepare():
        model, dataset = llama(layers=1)[0], datasets.Dataset.from_dict({"text": TEXTS})
        trainer = functools.partial(trl.SFTTrainer, processing_class=tokenizer())
        arguments = trl.SFTConfig(**settings(tmp_path))
        return {"SFTTrainer": trainer, "model": model, "arguments": arguments, "dataset": dataset}, model

    check("TRL", prepare)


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
            return torch.optim.SGD(self.parameters(), 0.1)

    def prepare():
        loader = torch.utils.data.DataLoader(torch.randint(VOCABULARY, (12, 32)), batch_size=4)
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
        return {"module": (task := Task()), "trainer": trainer, "loader": loader}, task

    check("Lightning", prepare)


def test_sentence_transformers(check, tmp_path):
    st, datasets = map(pytest.importorskip, ("sentence_transformers", "datasets"))
    losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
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
        }, model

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
            "loader": torch.randn(2, 2, 3, 8, 8),
            "optimizer": torch.optim.SGD(unet.parameters(), 0.1),
        }, unet

    check("diffusers", prepare)
