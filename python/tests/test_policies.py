"""Policies that skip or evict, and scorers written in Python."""

import copy
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import kvskim
import numpy as np
import pytest
import torch
from conftest import ROOT, assert_same, feed, generate, tiny, tokens, with_cache
from transformers import DynamicCache

EVICTING = ["graphkv", "snapkv", "pyramidkv", "cake", "h2o", "knorm", "keydiff", "streaming"]
EVICTING += ["random"]
UNTIED = "gpt2"  # with rotary positions, all keys of one token in layer 0 have the same norm


def enabled(policy, family="llama", scorer=None, **changes):
    model = tiny(family, **changes)
    kvskim.enable(model, policy, scorer=scorer)
    return model


def kept(cache, sequence=0):
    return [cache.rows(layer, sequence).positions.tolist() for layer in range(len(cache))]


@pytest.mark.parametrize("policy", ["moira,gamma=0.5", "quest,budget=128", "skim,gamma=0.5"])
def test_a_policy_that_skips_counts_it_and_frees_nothing(policy, caplog):
    dense = enabled("dense")
    assert not caplog.text
    model = enabled(policy)
    assert policy in caplog.text and "lossy" in caplog.text and "kvskim.evaluate" in caplog.text
    for each in (model, dense):
        generate(each, tokens(1500))
    counted = kvskim.counters(model)
    assert counted["sparse_steps"] == counted["decode_steps"] == 2 * 11
    assert counted["bytes_read"] < counted["bytes_dense"] == kvskim.counters(dense)["bytes_read"]
    assert counted["bytes_resident"] > kvskim.counters(dense)["bytes_resident"]


@pytest.mark.parametrize("name", EVICTING)
def test_each_sequence_of_a_padded_batch_keeps_what_it_keeps_alone(name):
    model = enabled(f"{name},budget=48", UNTIED)
    ids, together = tokens(150, batch=2), DynamicCache()
    ids[0, :70] = 0
    _, logits = generate(model, ids, cache=together)
    for sequence, own in enumerate([ids[:1, 70:], ids[1:]]):
        alone = DynamicCache()
        assert_same(generate(model, own, cache=alone)[1][0], logits[sequence])
        assert kept(together, sequence) == kept(alone)
        assert abs(np.mean([len(layer[0]) for layer in kept(alone)]) - (48 + 11)) <= 1


def test_positions_follow_the_rows_into_a_second_turn():
    shape = {"num_hidden_layers": 1, "num_key_value_heads": 1}
    model, ids, cache = enabled("snapkv,budget=20,window=4", **shape), tokens(110), DynamicCache()
    feed(model, ids[:, :100], cache)
    visible = torch.ones(1, 110)
    visible[0, :100] = torch.isin(torch.arange(100), torch.tensor(kept(cache)[0][0]))
    got = torch.cat([feed(model, part, cache) for part in ids[:, 100:].split([1, 9], 1)], 1)
    assert_same(got, feed(tiny(**shape), ids, None, attention_mask=visible)[:, 100:])
    assert visible.sum() == 30 and cache.get_seq_length() == 110


@pytest.mark.parametrize("name", ["snapkv", "cake", "h2o", "knorm"])
def test_shared_rows_are_evicted_only_once_every_layer_has_read_the_prompt(name):
    model, cache = enabled(f"{name},budget=40", "gemma4_text"), DynamicCache()
    assert_same(feed(model, tokens(150), cache), feed(tiny("gemma4_text"), tokens(150), None))
    assert kvskim.counters(model)["evictions"] == 2 and cache.rows(1).keys.shape[1] < 80


@pytest.mark.parametrize("chunk", [32, 149])
def test_a_prompt_in_chunks_is_judged_whole(chunk):
    model, whole, chunked = enabled("snapkv,budget=48"), DynamicCache(), DynamicCache()
    expected = generate(model, tokens(150), cache=whole)
    assert_same(generate(model, tokens(150), cache=chunked, prefill_chunk_size=chunk), expected)
    assert kept(chunked) == kept(whole)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4_text", "lfm2"])
def test_memory_stays_flat_while_generating(family):
    model, cache = enabled("graphkv,budget=40", family), DynamicCache()
    generate(model, tokens(200), 400, cache=cache)
    assert 40 <= cache.rows(1).keys.shape[1] <= 40 + 128
    assert kvskim.counters(model)["evictions"] >= 4


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_eviction_frees_memory_and_so_does_dropping_the_cache():
    def held(policy):
        model, cache = enabled(policy, num_hidden_layers=8, head_dim=256), DynamicCache()
        feed(model, tokens(1000), cache)
        before = resident_bytes()
        del cache
        return before - resident_bytes(), kvskim.counters(model)["bytes_resident"]

    (whole, counted_whole), (tenth, counted_tenth) = held("dense"), held("snapkv,keep=0.1")
    assert whole == pytest.approx(counted_whole, rel=0.05) and whole > 32e6
    assert tenth < 0.15 * whole and counted_tenth < 0.15 * counted_whole


def test_many_questions_against_one_compressed_context():
    model, context, compressed = enabled("keydiff,keep=0.25"), tokens(200), DynamicCache()
    feed(model, context, compressed)
    rows = kept(compressed)
    for seed in range(3):
        ids, fresh = torch.cat([context, tokens(9, seed=seed)], 1), DynamicCache()
        before = kvskim.counters(model)["prompt_queries"]
        answer = generate(model, ids, cache=copy.deepcopy(compressed))
        assert kvskim.counters(model)["prompt_queries"] - before == 2 * 9
        feed(model, context, fresh)
        assert_same(answer, generate(model, ids, cache=fresh))
    assert kept(compressed) == rows and len(rows[0][0]) == 50


def test_crop_behind_an_eviction_warns_unless_an_archive_brings_the_rows_back(tmp_path):
    cache, ids = DynamicCache(), tokens(200)
    feed(enabled("knorm,budget=30"), ids, cache)
    with pytest.warns(UserWarning, match="stay lost"):
        cache.crop(-50)
    model, cache = enabled(f"knorm,budget=30,archive={tmp_path}"), DynamicCache()
    feed(model, ids, cache)
    assert kvskim.counters(model)["bytes_archived"] == 2 * 2 * 200 * 128
    cache.crop(-50)
    assert_same(feed(model, ids[:, 150:], cache), feed(tiny(), ids, None)[:, 150:])


@pytest.mark.parametrize("scorer", [None, lambda layer: layer.keys @ layer.queries[0, -1]])
def test_ask_crop_and_ask_again_with_an_archive(scorer, tmp_path):
    model = enabled(f"graphkv,budget=64,archive={tmp_path}", scorer=scorer)
    context, cache = tokens(200), DynamicCache()
    model(context, **with_cache(cache))  # with gradients on
    for seed in range(2):
        ids = torch.cat([context, tokens(70, seed=seed)], 1)
        assert_same(generate(model, ids, cache=copy.deepcopy(cache)), generate(model, ids))
        assert_same(generate(model, ids, cache=cache), generate(model, ids))
        cache.crop(200 - cache.get_seq_length())


def test_drafts_that_outnumber_the_window_only_put_an_eviction_off():
    model, cache = enabled("snapkv,budget=30,window=4"), DynamicCache()
    feed(model, tokens(20), cache)
    cache.activate_past_recording()
    feed(model, tokens(80), cache)
    cache.crop(-10)
    feed(model, tokens(3), cache)
    assert len(kept(cache)[0][0]) == 93
    cache.crop(-1)
    assert len(kept(cache)[0][0]) == 30


def test_rejected_drafts_evict_nothing():
    model, plain, drafted = enabled("knorm,budget=30", UNTIED), DynamicCache(), DynamicCache()
    feed(model, tokens(100), plain)
    feed(model, tokens(60), drafted)
    drafted.crop(-60)
    drafted.activate_past_recording()
    feed(model, torch.cat([tokens(100), tokens(20, seed=4)], 1), drafted)
    drafted.crop(-20)
    assert kept(drafted) == kept(plain)


def window_attention(layer):
    """snapkv with window=64 and pool=1."""
    heads, _, width = layer.keys.shape
    logits = layer.scale * layer.queries.reshape(heads, -1, 64, width) @ layer.keys[:, None].mT
    future = layer.positions[:, None, None] > layer.positions[:, None, -64:, None]
    return logits.masked_fill(future, -torch.inf).softmax(-1).mean((1, 2))


@pytest.mark.parametrize(
    ("policy", "scorer", "built_in"),
    [
        ("keydiff,budget=40", lambda layer: -layer.keys.norm(dim=-1), "knorm,budget=40"),
        (
            "graphkv,base=keydiff,budget=40",
            lambda layer: 1 / layer.keys.norm(dim=-1),
            "graphkv,base=knorm,budget=40",
        ),
        ("knorm,budget=90,window=64", window_attention, "snapkv,budget=90,window=64,pool=1"),
    ],
)
def test_a_scorer_in_python_matches_the_same_one_in_c(policy, scorer, built_in):
    ids, ours, theirs = tokens(200, batch=2), DynamicCache(), DynamicCache()
    ids[1, :30] = 0
    generate(enabled(policy, UNTIED, scorer), ids, 20, cache=ours)
    generate(enabled(built_in, UNTIED), ids, 20, cache=theirs)
    assert [kept(ours, i) for i in range(2)] == [kept(theirs, i) for i in range(2)]


def test_a_scorer_is_called_again_while_generating():
    seen = []

    def oldest(layer):
        seen.append((layer.index, layer.keys.shape[1], layer.queries.shape[1]))
        return -layer.positions

    cache = DynamicCache()
    generate(enabled("knorm,budget=10", "lfm2", oldest), tokens(50), 129, cache=cache)
    assert seen == [(1, 50, 50), (1, 138, 64)]
    assert cache.rows(1).positions.tolist() == [[*range(10)]] * 2


def assert_answers_in_less_memory(printed):
    answer, memory = printed.strip().rsplit("\n", 1)
    assert "Margaret" in answer
    assert 5 < float(memory.split()[0]) < 25, "the whole cache takes 60 MB"


@pytest.mark.once
def test_the_first_example_answers_and_logs_its_totals_at_exit(tmp_path):
    command = [sys.executable, ROOT / "examples" / "two_lines.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]
    assert_answers_in_less_memory(result.stdout)
    totals = r"kvskim: snapkv,\S+: \d{4} prompt and \d+ decode tokens, (\S+) s in attention, .*"
    assert float(re.fullmatch(totals, result.stderr.splitlines()[-1])[1]) > 0


@pytest.mark.once
def test_the_example_of_a_scorer(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_scorer.py"))
    assert_answers_in_less_memory(capsys.readouterr().out)
