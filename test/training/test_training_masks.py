"""Attention masks: memory grows with the length wherever eager's does, and every batch stays right."""

import copy

import pytest
import torch
from tiny_transformers import VOCABULARY, hf, llama
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F
from training_kit import EXACT, train

import ac_compile

pytestmark = [pytest.mark.filterwarnings("ignore::FutureWarning"), pytest.mark.usefixtures("briefly")]
LONG = 2048


def loss(result):
    return result.loss


def batch_of(kind, length, rows=1):
    ids, ones = torch.randint(VOCABULARY, (rows, length)), torch.ones(rows, length, dtype=torch.long)
    places = torch.arange(length).expand(rows, -1)
    ones[:, 0] = 1  # Collators fill their masks in place.
    extra = {
        "plain": {"attention_mask": ones},
        "right": {"attention_mask": ones * (places < length - 1)},
        "hole": {"attention_mask": ones * (places != length // 2)},
        "one document": {"position_ids": places.clone()},
        "packed": {"position_ids": places % (length - 3)},
    }
    return {"input_ids": ids, "labels": ids, "use_cache": False} | extra[kind]


@pytest.mark.parametrize(
    ("kind", "budget", "in_blocks"), [("one document", None, False), ("plain", "1GiB", True)]
)
def test_one_long_sequence_builds_no_mask(kind, budget, in_blocks):
    model, batches = llama(layers=1)[0].train(), [batch_of(kind, LONG)]
    model.gradient_checkpointing_enable()
    (usual,), expected = train(copy.deepcopy(model), batches, loss)
    blocks = model.model.layers if in_blocks else None
    (peak,), found = train(ac_compile.compile(model, budget, blocks=blocks, **EXACT), batches, loss)
    assert peak <= 1.25 * usual < 2 * LONG**2
    torch.testing.assert_close(found, expected)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 4000)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_a_graph_that_ddp_cuts_builds_no_mask_unless_the_batch_is_padded():
    model, batches = llama(layers=2)[0].train(), [batch_of(kind, LONG) for kind in ("plain", "hole")]
    usual, expected = train(copy.deepcopy(model), batches, loss)
    wrapped = nn.parallel.DistributedDataParallel(ac_compile.compile(model, **EXACT), bucket_cap_mb=0.004)
    with ac_compile.record_plans() as plans:
        peaks, found = train(wrapped, batches, loss)
    assert len(plans) > 2
    assert peaks[0] <= 1.25 * usual[0] < 4 * LONG**2 < peaks[1]
    torch.testing.assert_close(found, expected)


def test_mask_code_that_ran_eagerly_can_still_be_compiled_by_the_user():
    model, graphs = llama(layers=1)[0].train(), []
    ac_compile.compile(model, blocks=model.model.layers, **EXACT)(**batch_of("plain", 8))
    build = torch.compile(
        hf.masking_utils.create_causal_mask, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    build(model.config, torch.zeros(1, 8, 4), batch_of("hole", 8)["attention_mask"], past_key_values=None)
    assert graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "dynamic"),
    [(["plain", "right", "plain", "hole"], True), (["packed", "one document", "packed"], False)],
)
def test_padded_and_packed_batches_stay_right_in_any_order(kinds, dynamic):
    model = llama(layers=1)[0].train()
    batches = [batch_of(kind, 80 + 2 * number * dynamic, rows=2) for number, kind in enumerate(kinds)]
    _, expected = train(copy.deepcopy(model), batches, loss)
    _, found = train(ac_compile.compile(model, dynamic=dynamic, **EXACT), batches, loss)
    torch.testing.assert_close(found, expected)


def test_an_encoder_with_no_padding_builds_no_mask():
    config = hf.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=16,
        num_attention_heads=2,
        num_hidden_layers=1,
        max_position_embeddings=LONG,
    )
    model = hf.BertForMaskedLM(config).eval()
    batches = [batch_of(kind, LONG) for kind in ("plain", "right")]
    usual, expected = train(copy.deepcopy(model), batches, loss)
    peaks, found = train(ac_compile.compile(model, **EXACT), batches, loss)
    assert peaks[0] <= 1.25 * usual[0] < 2 * LONG**2
    torch.testing.assert_close(found, expected)


MASKS = {
    "window": lambda q, k, n: (k <= q) & (q - k < n),
    "edited": lambda q, k, n: edited(k <= q),
    "input edited": lambda q, k, n: (k <= q) & (q - k < n.sub_(190)),
}


def edited(mask):
    mask[..., 70, 3] = False
    return mask


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_is_nearly_causal_is_kept(name):
    class Attention(nn.Linear):
        def forward(self, x, number):
            places, h = torch.arange(x.shape[2]), super().forward(x)
            mask = MASKS[name](places[None, None, :, None], places[None, None, None, :], number.clone())
            return F.scaled_dot_product_attention(h, h, h, mask).square().sum()

    model = Attention(4, 4)
    batches = [(torch.randn(1, 1, 600, 4), torch.tensor(number)) for number in (700, 200, 700)]
    _, expected = train(copy.deepcopy(model), batches)
    torch.testing.assert_close(train(ac_compile.compile(model, **EXACT), batches)[1], expected)
