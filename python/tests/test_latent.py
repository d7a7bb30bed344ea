"""MLA models: a cache that stays latent, and vestige."""

import copy

import kvskim
import pytest
import torch
from conftest import (
    BRANCH,
    CONTENT,
    LATENT,
    LATENT_FAMILIES,
    PACKED_ERROR,
    assert_same,
    feed,
    generate,
    relative_error,
    tiny,
    tokens,
)
from transformers import DynamicCache


def latent(family, policy=None, dtype=torch.float32):
    model = tiny(family, dtype, **LATENT, **LATENT_FAMILIES[family])
    if policy:
        kvskim.enable(model, policy)
    return model


@pytest.mark.parametrize("length", [40, 300])  # absorbed, and expanded while the prompt is read
@pytest.mark.parametrize("family", LATENT_FAMILIES)
def test_dense_equals_stock_from_a_latent_cache(family, length):
    stock, ours, cache = latent(family), latent(family, "dense"), DynamicCache()
    ids = tokens(length, batch=2)
    ids[0, :9] = 0
    assert_same(generate(ours, ids, cache=cache), generate(stock, ids))
    assert cache.rows(1, 1).keys.shape == (1, length + 11, CONTENT + BRANCH)
    assert_same(*(model(ids[1:], use_cache=False).logits for model in (ours, stock)))


@pytest.mark.parametrize("family", LATENT_FAMILIES)
def test_bfloat16_is_about_as_close_to_f32_as_stock_is(family):
    exact = feed(latent(family, dtype=torch.bfloat16).float(), tokens(50), None)
    ours, stock = (
        (feed(latent(family, policy, torch.bfloat16), tokens(50), None) - exact).abs().mean()
        for policy in ("dense", None)
    )
    assert ours < 1.3 * stock


@pytest.mark.parametrize("policy", ["moira,gamma=0.5", "quest,budget=128", "skim,gamma=0.5"])
def test_policies_that_skip_work_on_latent_rows(policy):
    model = latent("deepseek_v3", policy)
    generate(model, tokens(700))
    assert kvskim.counters(model)["sparse_steps"] in range(20, 23)


@pytest.mark.parametrize("family", LATENT_FAMILIES)
def test_pack_codes_latent_rows_and_auto_leaves_them_exact(family):
    ids, logits, counters = tokens(1165), {}, {}
    for policy in ("dense", "auto", "pack"):
        model, cache = latent(family, policy), DynamicCache()
        prompt, *later = ids.split([1100, 48, 16, 1], 1)
        feed(model, prompt, cache)
        logits[policy] = torch.cat([feed(model, own, cache) for own in later], 1)
        counters[policy] = kvskim.counters(model)
    assert torch.equal(logits["auto"], logits["dense"])
    for own in zip(
        *(logits[name].split([48, 16, 1], 1) for name in ("pack", "dense")), strict=True
    ):
        assert 0 < relative_error(*own) < PACKED_ERROR
    assert counters["pack"]["logits_rounded"] and counters["pack"]["sparse_steps"]
    assert counters["pack"]["bytes_resident"] < 0.6 * counters["dense"]["bytes_resident"]


@pytest.mark.parametrize("name", ["graphkv", "cake", "h2o", "keydiff"])
def test_eviction_sees_the_same_queries_whether_or_not_the_prompt_is_expanded(name):
    model, whole, chunked = (
        latent("kimi_linear", f"{name},budget=60"),
        DynamicCache(),
        DynamicCache(),
    )
    expected = generate(model, tokens(300), cache=chunked, prefill_chunk_size=100)
    assert_same(generate(model, tokens(300), cache=whole), expected)
    assert whole.rows(1).positions.tolist() == chunked.rows(1).positions.tolist()
    assert whole.rows(1).keys.shape[1] == 71


@pytest.mark.parametrize("family", LATENT_FAMILIES)
def test_vestige_says_so_on_a_rotary_model_and_is_exact_when_it_overflows(family, caplog):
    model = latent(family, "vestige,block=64,limit=0,recall=sound")
    assert ("not known to hold" in caplog.text) == (family == "deepseek_v3")
    # The padding token's query is zero, so for it no row would beat the kept ones.
    ours, stock = (
        generate(own, tokens(180), 30, suppress_tokens=[0]) for own in (model, latent(family))
    )
    assert_same(ours, stock)
    counted = kvskim.counters(model)
    assert counted["fallbacks"] == {"overflow": counted["decode_steps"]}


def test_vestige_gives_the_same_answers_from_a_file_in_less_memory(tmp_path):
    results = []
    for archive in ("", f",archive={tmp_path}"):
        model, cache = latent("kimi_linear", f"vestige,block=256{archive}"), DynamicCache()
        first, _ = generate(model, tokens(1010), 20, cache=cache, suppress_tokens=[0])
        second = generate(model, torch.cat([first, tokens(5)], 1), cache=copy.deepcopy(cache))
        results.append((second, kvskim.counters(model)))
    (in_memory, counted), (filed, counted_filed) = results
    assert_same(filed, in_memory)
    assert counted["rows_recalled"] == counted_filed["rows_recalled"] > 0
    assert counted_filed["bytes_resident"] < 0.35 * counted["bytes_resident"]


@pytest.mark.parametrize("length", [200, 400])  # absorbed, and expanded while the prompt is read
def test_vestige_can_calibrate_on_the_prompt(length):
    model, cache = latent("kimi_linear", "vestige,block=64,calibrate=prompt"), DynamicCache()
    feed(model, tokens(length), cache)
    assert [(own.closed, own.calibrating) for own in cache.batch.describe()] == [
        (length // 64 * 64, False)
    ]


def test_refusals():
    with pytest.raises(kvskim.UnsupportedError, match="MLA cache, and LlamaForCausalLM has none"):
        kvskim.enable(tiny(), "vestige")
    model = latent("deepseek_v3")
    with pytest.raises(kvskim.ArgumentError, match="scorer"):
        kvskim.enable(model, "vestige", scorer=len)
    kvskim.enable(model, "dense")
    attention = model.model.layers[1].self_attn
    projection = attention.kv_b_proj
    attention.kv_b_proj = type("Adapted", (torch.nn.Linear,), {})(CONTENT, projection.out_features)
    with pytest.raises(kvskim.UnsupportedError, match="plain linear kv_b_proj"):
        generate(model, tokens(5))
    attention.kv_b_proj = projection
    projection.bias = torch.nn.Parameter(torch.ones(projection.out_features))
    with pytest.raises(kvskim.UnsupportedError, match="plain linear kv_b_proj"):
        kvskim.enable(model, "dense")
