"""Transformers architectures with random weights, narrow enough that activations outweigh them."""

import torch
import transformers as hf

VOCABULARY, WIDTH = 64, 16


def text(batch, length, device="cpu"):
    """The last row is padded."""
    ids = torch.randint(3, VOCABULARY, (batch, length), device=device)
    mask = torch.ones_like(ids)
    mask[-1, -length // 4 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def gpt2(layers=2):
    sizes = {"n_embd": WIDTH, "n_head": 2, "n_layer": layers, "n_positions": 128}
    config = hf.GPT2Config(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, **sizes)
    return hf.GPT2LMHeadModel(config), text


def llama(layers=2):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)), text


def t5(layers=1):
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 4 * WIDTH, "num_heads": 2, "num_layers": layers}
    config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config), text


def whisper(layers=1):
    stack = {"layers": layers, "attention_heads": 2, "ffn_dim": 4 * WIDTH}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(
        vocab_size=VOCABULARY, d_model=WIDTH, num_mel_bins=8, max_source_positions=64, **sizes, **tokens
    )

    def speech(batch, length, device="cpu"):
        features = torch.randn(batch, 8, 128, device=device)
        return {"input_features": features, "labels": text(batch, length, device)["labels"]}

    return hf.WhisperForConditionalGeneration(config), speech


def vit(layers=3):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 2}
    config = hf.ViTConfig(num_hidden_layers=layers, image_size=32, patch_size=4, num_labels=4, **sizes)

    def images(batch, _, device="cpu"):
        pixels = torch.randn(batch, 3, 32, 32, device=device)
        return {"pixel_values": pixels, "labels": torch.randint(4, (batch,), device=device)}

    return hf.ViTForImageClassification(config), images


FAMILIES = {make.__name__: make for make in (gpt2, llama, t5, whisper, vit)}
