"""Exact unless asked, and prompts exact unless the policy rounds them."""

import kvskim
import numpy as np
import pytest
import torch
from conftest import (
    DEFAULT_PACKED_ERROR,
    PACKED_ERROR,
    assert_same,
    feed,
    generate,
    relative_error,
    tiny,
    tokens,
    with_cache,
)
from transformers import DynamicCache

SKIM = "skim,gamma=0.5"
AUTO_TOKENS = 4096


def stores_step():
    rows = np.random.default_rng(0).standard_normal((1, AUTO_TOKENS, 16), np.float32)
    store = kvskim.Store(layers=1)
    store.append(0, rows, -rows)
    for _ in range(2):  # a layer is packed after its first batch
        store.attend(0, 4 * rows[:, -1:])
        store.evict(0)
    return store.counters()


@pytest.mark.parametrize("variable", [None, "", " "])
def test_with_no_policy_every_row_is_read_and_nothing_is_said(variable, monkeypatch, caplog):
    if variable is not None:
        monkeypatch.setenv("KVSKIM_POLICY", variable)
    model = tiny()
    kvskim.enable(model)
    generate(model, tokens(37))
    for counted in (kvskim.counters(model), stores_step()):
        assert counted["bytes_read"] == counted["bytes_dense"] > 0 and not counted["fallbacks"]
    assert not caplog.text


def test_the_variable_counts_unless_a_policy_is_named(monkeypatch, caplog):
    monkeypatch.setenv("KVSKIM_POLICY", "auto")
    assert stores_step()["sparse_steps"] == 1
    model = tiny()
    kvskim.enable(model, "dense")
    assert not caplog.text
    kvskim.enable(model)
    generate(model, tokens(37))
    assert "policy auto" in caplog.text and kvskim.counters(model)["fallbacks"] == {"short": 22}


def test_a_wrong_variable_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("KVSKIM_POLICY", "miora")
    for call in (lambda: kvskim.enable(tiny()), stores_step):
        with pytest.raises(kvskim.ArgumentError, match=r"KVSKIM_POLICY: .*miora"):
            call()


def skimming(family="llama"):
    model = tiny(family)
    kvskim.enable(model, SKIM)
    return model


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
@pytest.mark.parametrize("last", [1, 2, 8])
def test_a_prompts_short_last_chunk_is_exact(family, last):
    model, ids = skimming(family), tokens(500 + last)
    assert_same(generate(model, ids, 1, prefill_chunk_size=250), generate(tiny(family), ids, 1))
    assert kvskim.counters(model)["decode_steps"] == 0


@pytest.mark.parametrize("last", [1, 2, 8])
def test_a_short_second_turn_is_exact(last):
    model, ids, cache = skimming(), tokens(500 + last), DynamicCache()
    feed(model, ids[:, :500], cache)
    assert_same(generate(model, ids, 1, cache=cache), generate(tiny(), ids, 1))


def test_only_drafts_are_steps_and_only_while_generate_speculates():
    model, ids, cache = skimming(), tokens(505), DynamicCache()
    ids[0, -3:] = ids[0, :3]
    model.generate(ids, max_new_tokens=20, prompt_lookup_num_tokens=3, **with_cache(cache))
    counted = kvskim.counters(model)
    # The first pass holds the prompt's end and three drafts. Most later drafts are wrong.
    assert counted["prompt_queries"] == 2 * (505 + 3) and counted["sparse_steps"] > 2 * 20
    cache.crop(500 - cache.get_seq_length())
    assert_same(feed(model, ids[:, 500:], cache), feed(tiny(), ids, None)[:, 500:])


def test_the_loss_of_a_policy_shows_only_in_steps_and_the_log_says_so(caplog):
    def stepwise(model):
        cache = DynamicCache()
        logits = [feed(model, part, cache)[0, -1] for part in ids[:, :-1].split([40] + 19 * [1], 1)]
        return torch.nn.functional.cross_entropy(torch.stack(logits), ids[0, 40:])

    stock, model, ids = tiny(), tiny(), tokens(60)
    kvskim.enable(model, "streaming,budget=8")
    assert "labels=ids).loss" in caplog.text and "one at a time" in caplog.text
    assert_same(model(ids, labels=ids).loss, stock(ids, labels=ids).loss)
    assert abs(stepwise(model) - stepwise(stock)) > 0.01


@pytest.mark.parametrize(
    ("policy", "chunk"), [("auto", 1300), ("auto", 100), ("pack", 100), ("skim", 1300)]
)
def test_a_long_prompt_is_rounded_under_auto_and_pack_alone(policy, chunk):
    model, cache, ids = tiny(), DynamicCache(), tokens(1300)
    expected = feed(model, ids, None)
    kvskim.enable(model, policy)
    got = torch.cat([feed(model, part, cache) for part in ids.split(chunk, 1)], 1)
    if policy == "skim":
        assert_same(got, expected)
    else:
        most = DEFAULT_PACKED_ERROR if chunk == 100 else PACKED_ERROR  # one pass meets no codes
        assert 0 < relative_error(got[:, -200:], expected[:, -200:]) < most
    assert (kvskim.counters(model)["logits_rounded"] > 0) == (policy != "skim")
