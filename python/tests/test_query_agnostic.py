"""Expected Attention and KVzip, which choose rows with no question to go by."""

import copy

import kvskim
import kvskim._transformers.replay
import numpy as np
import pytest
import torch
from conftest import LATENT, VOCABULARY, assert_same, feed, generate, tiny, tokens
from kvskim._transformers.rotary import find_rotaries
from transformers import ByT5Tokenizer, DynamicCache

BYTES = {"vocab_size": 384}  # as many as the tokenizer has
TOKENS, KEPT = 150, 60


def enabled(policy, family="llama", **changes):
    model = tiny(family, **BYTES | changes)
    kvskim.enable(model, policy, tokenizer=ByT5Tokenizer())
    return model


def kept(cache):
    return [cache.rows(layer).positions.tolist() for layer in cache.batch.layers]


def after(model, *parts):
    cache = DynamicCache()
    for part in parts:
        feed(model, part, cache)
    return cache


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(kvskim._transformers.replay, "CHUNK_TOKENS", 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "changes", "layers"),
    [
        ("llama", {}, [(8, False), (8, False)]),
        ("gpt2", {}, [(0, False), (0, False)]),
        ("smollm3", {"no_rope_layers": [1, 0]}, [(8, False), (0, False)]),
        ("glm", {}, [(4, True), (4, True)]),
        ("gpt_oss", {}, [(8, False), (8, False)]),
        ("gemma3_text", {}, [(8, False), (8, False)]),
    ],
)
def test_each_layers_rotation_is_found(family, changes, layers, dtype):
    found = [
        own.rotation() for own in find_rotaries(tiny(family, dtype, **changes).base_model).values()
    ]
    assert [(len(own.frequencies), own.interleaved) for own in found] == layers
    if family == "gemma3_text":
        assert found[0].frequencies[-1] > 10 * found[1].frequencies[-1], "local, then global"


def test_a_rotation_that_is_not_the_one_in_the_model_is_refused():
    model = tiny()
    model.model.rotary_emb.register_forward_hook(lambda _, __, turn: (turn[0], -turn[1]))
    with pytest.raises(kvskim.UnsupportedError, match="cannot tell how"):
        kvskim.enable(model, "expected")
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("interleaved", [False, True])
def test_expected_attention_follows_its_formula(interleaved):
    random = np.random.default_rng(0)
    frequencies, start, dim = [0.9, 0.02, 0.001], 2, 10
    first = start + np.arange(3) * (2 if interleaved else 1)
    second = first + (1 if interleaved else 3)

    def rotated(vectors, phase):
        moved, result = (vectors[..., first] + 1j * vectors[..., second]) * phase, vectors.copy()
        result[..., first], result[..., second] = moved.real, moved.imag
        return result

    phases = np.exp(1j * np.outer(np.arange(TOKENS + 512), frequencies))
    queries = random.normal(size=(4, TOKENS, dim)) + 3 * random.normal(size=(4, 1, dim))
    keys, values = random.normal(size=(2, 2, TOKENS, dim)).astype(np.float32)
    store = kvskim.Store(f"expected,budget={KEPT}", layers=1)
    for part in np.split(np.arange(TOKENS), [2, 3, 100]):
        store.append(0, keys[:, part], values[:, part])
        own = np.ascontiguousarray(rotated(queries[:, part], phases[part]), np.float32)
        store.attend(0, own, rotation=kvskim.Rotation(frequencies, interleaved, start))
    store.evict(0)

    future = rotated(queries[:, 4:], phases[TOKENS:].mean(0)) / dim**0.5
    logits = future @ keys.repeat(2, 0)[:, 4:].swapaxes(1, 2)
    weights = np.exp(logits.mean(1) + logits.var(1) / 2)
    scores = (weights / weights.sum(1, keepdims=True)).reshape(2, 2, -1).mean(1)
    best = 4 + np.argsort(-scores * np.linalg.norm(values[:, 4:], axis=-1))[:, : KEPT - 4]
    assert store.rows(0).positions[:, 4:].tolist() == np.sort(best).tolist()


@pytest.mark.parametrize("name", ["expected", "kvzip"])
def test_chunks_and_the_gpu_keep_the_same_rows_and_the_graph_others(name, request):
    model, ids, chunked = enabled(f"{name},budget={KEPT}"), tokens(TOKENS), DynamicCache()
    rows = kept(after(model, ids))
    assert sum(place >= 0 for layer in rows for head in layer for place in head) == 4 * KEPT
    generate(model, ids, 1, chunked, prefill_chunk_size=37)
    assert kept(chunked) == rows
    assert kept(after(enabled(f"graphkv,base={name},budget={KEPT}"), ids)) != rows

    device = request.getfixturevalue("gpu")
    on_gpu = enabled(f"{name},budget={KEPT}", dtype=torch.float16).to(device)
    cache = after(on_gpu, ids.to(device))
    for ours, theirs in zip(kept(cache), rows, strict=True):
        for head, other in zip(ours, theirs, strict=True):
            assert len((set(head) ^ set(other)) - {-1}) <= 4, "but for f16's rounding"
    assert feed(on_gpu, tokens(1).to(device), cache).isfinite().all()


@pytest.mark.parametrize("family", ["llama", "lfm2", "deepseek_v3"])
def test_a_replay_leaves_nothing_behind_and_later_tokens_all_stay(family):
    changes = LATENT | {"q_lora_rank": 16} if family == "deepseek_v3" else {}
    ids, question = tokens(TOKENS), tokens(140, seed=2)
    # The window holds the whole budget, so what stays does not depend on the replay.
    model = enabled(f"kvzip,budget={KEPT},window={KEPT - 4}", family, **changes)
    cache = after(model, ids)
    assert cache.get_seq_length() == TOKENS
    plain = enabled(f"streaming,budget={KEPT}", family, **changes)
    assert_same(feed(model, question, cache), feed(plain, question, after(plain, ids)))
    assert kvskim.counters(model)["evictions"] == len(cache.batch.layers)
    assert {len(head) for layer in kept(cache) for head in layer} == {KEPT + 140}


def test_kvzip_waits_for_a_prompt_that_passes_its_budget_and_replays_every_turn():
    model, ids = enabled(f"kvzip,budget={KEPT}"), tokens(TOKENS)
    cache = after(model, ids[:, :40], tokens(9, seed=2))
    cache.crop(-9)
    cache = copy.deepcopy(cache)
    feed(model, ids[:, 40:], cache)
    assert kept(cache) == kept(after(model, ids))


def test_kvzip_within_its_budget_loses_no_row_at_a_rollback_on_a_gpu(gpu):
    logits = []
    for policy in "kvzip", "dense":
        model, ids = enabled(policy, dtype=torch.float16).to(gpu), tokens(50).to(gpu)
        cache = after(model, *ids.split([40] + 10 * [1], 1))
        cache.crop(-1)
        logits.append(feed(model, ids[:, -1:], cache))
    assert_same(*logits)


def test_a_replay_ends_within_the_models_context_or_is_refused_and_taken_back():
    model = enabled(f"kvzip,budget={KEPT}", "gpt2", max_position_embeddings=TOKENS + 110)
    assert after(model, tokens(TOKENS)).batch.has_evicted
    cache = after(model, tokens(20))
    with pytest.raises(kvskim.UnsupportedError, match="needs room"):
        feed(model, tokens(TOKENS), cache)
    assert cache.get_seq_length() == 20


def test_kvzip_says_when_a_document_comes_after_its_one_cut(caplog):
    model = enabled("kvzip,keep=0.5")
    cache = after(model, tokens(30), tokens(10))
    assert "stays whole" not in caplog.text
    feed(model, tokens(TOKENS), cache)
    assert "stays whole" in caplog.text


def test_what_they_cannot_serve_is_refused_with_the_reason():
    with pytest.raises(kvskim.ArgumentError, match="pass tokenizer="):
        kvskim.enable(tiny(), "kvzip")
    with pytest.raises(kvskim.UnsupportedError, match="sliding window"):
        enabled("kvzip", "gemma3_text")
    with pytest.raises(kvskim.UnsupportedError, match="no batch"):
        generate(enabled("kvzip"), tokens(20, batch=2))
    with pytest.raises(kvskim.UnsupportedError, match="MLA"):
        enabled("ExpectedAttention", "deepseek_v3", **LATENT)
    rows = np.ones((1, VOCABULARY, 8), np.float32)
    for name, cause in ("expected", "rotation"), ("kvzip", "has had one of 0 of its 97"):
        store = kvskim.Store(f"{name},budget=10", layers=1)
        store.append(0, rows, rows)
        with pytest.raises(kvskim.ArgumentError, match=cause):
            store.attend(0, rows)
            store.evict(0)
