"""Our kept rows against those of NVIDIA's kvpress, on real weights."""

import copy
import os
from pathlib import Path

import kvskim
import kvskim._transformers.replay
import pytest
import torch
from conftest import LETTERS, REAL_MODEL, feed, run
from transformers import AutoModelForCausalLM, DynamicCache

pytestmark = pytest.mark.once

TOKENS, RATIO = 1000, 0.4
WINDOW, POOL = 64, 5  # kvpress's defaults


@pytest.fixture(scope="module")
def ids(tokenizer):
    return tokenizer(LETTERS[:6000], return_tensors="pt").input_ids[:, :TOKENS]


@pytest.fixture(scope="module")
def theirs(ids, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kvpress")
    torch.save(ids, folder / "ids")
    script = Path(__file__).with_name("kvpress_rows.py")
    run(os.environ["KVPRESS_PYTHON"], script, REAL_MODEL, folder / "ids", RATIO, folder / "kept")
    return torch.load(folder / "kept")


@pytest.fixture(scope="module")
def layers(ids):
    """Every layer's keys and last queries, by which to tell a tie."""
    seen, model = [], AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    kvskim.enable(model, "knorm,budget=1", scorer=lambda own: seen.append(own) or own.positions)
    feed(model, ids, DynamicCache(), logits_to_keep=1)
    return seen


def scores(policy, layer):
    keys = layer.keys.double()
    if policy == "streaming":
        return layer.positions
    if policy == "knorm":
        return keys.norm(dim=-1)
    if policy == "keydiff":
        mean = torch.nn.functional.normalize(keys, dim=-1).mean(1, keepdim=True)
        return torch.cosine_similarity(keys, mean, dim=-1)
    logits = layer.scale * layer.queries.double().unflatten(0, (len(keys), -1)) @ keys[:, None].mT
    logits += torch.full((WINDOW, TOKENS), -torch.inf).triu(TOKENS - WINDOW + 1)
    return torch.avg_pool1d(logits.softmax(-1).mean((1, 2))[:, :-WINDOW], POOL, 1, POOL // 2)


@pytest.mark.parametrize("policy", ["snapkv", "pyramidkv", "knorm", "streaming", "keydiff"])
def test_the_same_rows_are_kept_but_for_ties(policy, real_model, ids, theirs, layers):
    settings = f",window={WINDOW},pool={POOL}" if policy in ("snapkv", "pyramidkv") else ""
    kvskim.enable(real_model, f"{policy},keep={1 - RATIO}{settings}")
    cache = DynamicCache()
    feed(real_model, ids, cache, logits_to_keep=1)
    assert len(layers) == len(theirs[policy]) == 30
    for layer, their_rows in zip(layers, theirs[policy], strict=True):
        our_rows = cache.rows(layer.index).positions
        assert our_rows.shape == their_rows.shape
        for head, own in enumerate(scores(policy, layer)):
            tied = own[list(set(our_rows[head].tolist()) ^ set(their_rows[head].tolist()))]
            assert not len(tied) or tied.max() - tied.min() <= 1e-4 * tied.abs().max()


def test_expected_attention_keeps_the_same_rows(real_model, ids, theirs):
    kvskim.enable(real_model, f"expected,keep={1 - RATIO}")
    cache = DynamicCache()
    feed(real_model, ids, cache, logits_to_keep=1)
    for layer, their_rows in enumerate(theirs["expected"]):
        for ours, own in zip(cache.rows(layer).positions, their_rows, strict=True):
            assert len(ours) == len(own) and set(ours.tolist()) == set(own.tolist())


def test_kvzip_cuts_the_same_scores_at_one_threshold(
    real_model, tokenizer, ids, theirs, monkeypatch
):
    monkeypatch.setattr(kvskim._transformers.replay, "CHUNK_TOKENS", 128)
    scores, plain, cache = theirs["kvzip"].clone(), copy.deepcopy(tokenizer), DynamicCache()
    plain.chat_template = None
    kvskim.enable(real_model, f"kvzip,keep={1 - RATIO}", tokenizer=plain)
    feed(real_model, ids[:, : scores.shape[2]], cache, logits_to_keep=1)
    kept = torch.zeros_like(scores, dtype=torch.bool)
    for layer, heads in enumerate(kept):
        for head, positions in zip(heads, cache.rows(layer).positions, strict=True):
            head[positions[positions >= 0].tolist()] = True
    scores[..., :4] = torch.inf
    assert kept.sum() == round((1 - RATIO) * kept.numel())
    assert scores[~kept].max() <= scores[kept].min() * (1 + 1e-4)
    assert len(set(kept.sum((1, 2)).tolist())) > 20, "each layer has a share of its own"
