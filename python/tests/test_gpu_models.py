"""transformers on a GPU, against the same policy on the CPU."""

import copy

import kvskim
import numpy as np
import pytest
import torch
import transformers
from conftest import FAMILIES, LATENT, LATENT_FAMILIES, feed, generate, tiny, tokens
from kvskim import _switch
from kvskim._transformers.gpu_sequence import GpuSequence
from kvskim._transformers.sequence import Sequence


@pytest.fixture(autouse=True)
def tested_transformers():
    try:
        _switch._check_version()
    except kvskim.UnsupportedError as error:
        pytest.skip(str(error))


def on_both(request, family, policy, scenario, **options):
    """The scenario's results on the CPU, and then on the GPU, which may replace the CPU."""
    for first in (True, False):
        device = "cpu" if first else request.getfixturevalue("gpu")
        shape = LATENT | LATENT_FAMILIES[family] if family in LATENT_FAMILIES else {}
        model = tiny(family, torch.float16, max_position_embeddings=1024, **shape).to(device)
        kvskim.enable(model, policy, **options)
        cache = transformers.DynamicCache()
        yield scenario(model, cache), cache, kvskim.counters(model)
        assert first or isinstance(cache.batch.sequences[0], GpuSequence)


def fed(model, cache, ids, *counts):
    """Logits of the last token of each pass, all on given tokens."""
    parts = ids.to(model.device)[:, : sum(counts)].split(counts, 1)
    return torch.stack([feed(model, part, cache)[:, -1].float().cpu() for part in parts])


def assert_near(got, expected):
    torch.testing.assert_close(got, expected, atol=0.04, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_dense_over_two_turns(request, family):
    def scenario(model, cache):
        return fed(model, cache, tokens(100, 2), 40, 1, 1, 20, 1)

    (expected, _, theirs), (got, _, ours) = on_both(request, family, "dense", scenario)
    assert_near(got, expected)
    for name in ("bytes_read", "bytes_dense", "decode_steps", "prompt_queries"):
        assert ours[name] == theirs[name]


def test_padding_and_beams(request):
    ids = tokens(30, 2)
    ids[0, :9] = 0

    def scenario(model, cache):
        greedy = generate(model, ids.to(model.device), 2, cache)[1].float().cpu()
        return greedy, generate(model, ids.to(model.device), 4, num_beams=2)[0].cpu()

    (expected, _, _), (got, _, _) = on_both(request, "llama", "dense", scenario)
    assert_near(got[0], expected[0])
    assert got[1].equal(expected[1])


@pytest.mark.parametrize("policy", ["moira,gamma=0.6", "quest,budget=200"])
def test_the_index_follows_growth_a_crop_and_a_copy(request, policy):
    def scenario(model, cache):
        first = fed(model, cache, tokens(500), 70, 1, 380, 1)
        cache.crop(-300)
        second = fed(model, cache, tokens(500, seed=2), 300, 1)
        return torch.cat([first, second, fed(model, copy.deepcopy(cache), tokens(1), 1)])

    (expected, _, theirs), (got, _, ours) = on_both(request, "llama", policy, scenario)
    assert_near(got, expected)
    assert ours["sparse_steps"] == theirs["sparse_steps"] > 0


def test_skim_stays_near_dense(gpu):
    model = tiny(dtype=torch.float16).to(gpu)
    expected = fed(model, transformers.DynamicCache(), tokens(500), 497, 1, 1, 1)
    kvskim.enable(model, "skim,gamma=0.999")
    assert_near(fed(model, transformers.DynamicCache(), tokens(500), 497, 1, 1, 1), expected)
    assert kvskim.counters(model)["sparse_steps"] == 6


def test_a_sliding_window_gives_up_old_rows(request):
    def scenario(model, cache):
        logits = fed(model, cache, tokens(900), 200, 1, 200, 400, 1)
        cache.crop(-100)
        return torch.cat([logits, fed(model, cache, tokens(1), 1)])

    (expected, _, _), (got, cache, _) = on_both(request, "mistral", "dense", scenario)
    assert_near(got, expected)
    assert cache.rows(0).positions[0, 0] > 0 and cache.rows(0).positions[0, -1] == 702
    with pytest.raises(kvskim.UnsupportedError, match="window has moved on"):
        cache.crop(-600)


@pytest.mark.parametrize("policy", ["dense", "snapkv,budget=64"])
@pytest.mark.parametrize("first", [40, 300])  # absorbed, and expanded while the prompt is read
def test_mla_over_two_turns(request, policy, first):
    def scenario(model, cache):
        return fed(model, cache, tokens(400), first, 1, 1, 10, 1)

    (expected, _, theirs), (got, cache, ours) = on_both(request, "deepseek_v3", policy, scenario)
    assert_near(got, expected)
    assert cache.rows(0).keys.shape[2] == LATENT["kv_lora_rank"] + LATENT["qk_rope_head_dim"]
    for name in ("bytes_dense", "decode_steps", "sparse_steps", "evictions"):
        assert ours[name] == theirs[name]


@pytest.mark.parametrize("recall", ["sketch", "none"])
def test_vestige_follows_the_cpu_through_new_blocks_a_crop_and_a_copy(request, recall, monkeypatch):
    on_cpu = []
    attend = Sequence._attend
    monkeypatch.setattr(Sequence, "_attend", lambda *given: on_cpu.append(1) or attend(*given))

    def scenario(model, cache):
        on_cpu.clear()
        first = fed(model, cache, tokens(400), 290, *[1] * 34)  # a block closes at 320
        steps_on_cpu = len(on_cpu)
        copied = fed(model, copy.deepcopy(cache), tokens(2, seed=3), 1, 1)
        cache.crop(-100)
        return torch.cat(
            [first, copied, fed(model, cache, tokens(3, seed=2), 1, 1, 1)]
        ), steps_on_cpu

    runs = on_both(request, "deepseek_v3", f"vestige,block=64,keep=0.1,recall={recall}", scenario)
    ((expected, _), _, theirs), ((got, calibrating), _, ours) = runs
    assert_near(got, expected)
    assert 0 < calibrating < 2 * 25 if recall == "sketch" else calibrating == 0
    assert ours["rows_recalled"] == pytest.approx(theirs["rows_recalled"], rel=0.02)
    for name in ("evictions", "sparse_steps", "bytes_dense"):
        assert ours[name] == theirs[name] > 0


def by_value_length(layer):
    return layer.values.norm(dim=-1)


@pytest.mark.parametrize(
    ("policy", "scorer"),
    [
        ("graphkv,budget=64", None),
        ("snapkv,budget=64,heads=adaptive", None),
        ("cake,budget=64", None),
        ("h2o,budget=64", None),
        ("knorm,budget=64", by_value_length),
    ],
)
def test_eviction_keeps_what_the_cpu_does(request, policy, scorer):
    def scenario(model, cache):
        first = fed(model, cache, tokens(600), 500, 1, 1, 10, 1)
        cache.crop(-1)
        return torch.cat([first, fed(model, copy.deepcopy(cache), tokens(2), 1, 1)])

    runs = on_both(request, "llama", policy, scenario, scorer=scorer)
    (expected, their_cache, theirs), (got, cache, ours) = runs
    assert_near(got, expected)
    for layer in range(2):
        their_rows, rows = their_cache.rows(layer), cache.rows(layer)
        assert np.array_equal(rows.positions, their_rows.positions)
        assert np.allclose(rows.values, their_rows.values, atol=0.04)
    for name in ("evictions", "sparse_steps", "bytes_dense", "prompt_queries"):
        assert ours[name] == theirs[name] > 0
    assert ours["bytes_resident"] < 2 * 500 * 2 * 64


def test_a_crop_can_go_back_into_the_kept_rows(request):
    def scenario(model, cache):
        fed(model, cache, tokens(600), 500, 1)
        with pytest.warns(UserWarning, match="stay lost"):
            cache.crop(-6)
        return fed(model, cache, tokens(2), 1, 1)

    (expected, _, _), (got, cache, _) = on_both(request, "llama", "snapkv,budget=64", scenario)
    assert_near(got, expected)
    assert cache.rows(0).positions.shape == (2, 61)


@pytest.mark.parametrize(
    ("family", "dtype", "policy", "words"),
    [
        ("llama", torch.float32, "dense", "float16 or both bfloat16"),
        ("llama", torch.float16, "skim,certify=0.1", "certify"),
        ("llama", torch.float16, "snapkv,archive=.", "archive"),
        ("mistral", torch.float16, "snapkv", "sliding window"),
    ],
)
def test_what_needs_the_cpu_is_refused(gpu, family, dtype, policy, words):
    model = tiny(family, dtype).to(gpu)
    kvskim.enable(model, policy)
    with pytest.raises(kvskim.UnsupportedError, match=words):
        generate(model, tokens(10).to(gpu))
