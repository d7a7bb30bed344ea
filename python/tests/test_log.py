"""What a user is told while a model works."""

import logging
import re
from types import SimpleNamespace

import kvskim
import pytest
import torch
from conftest import feed, generate, tiny, tokens
from kvskim import _progress
from transformers import DynamicCache


def totals(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.INFO]


def test_the_totals_are_logged_once_at_the_end(caplog):
    model, ids = tiny(), tokens(500, batch=2)
    ids[1, :400] = 0
    kvskim.enable(model, "skim,gamma=0.5")
    generate(model, ids)
    counted = kvskim.counters(model)
    assert not totals(caplog)
    kvskim.disable(model)
    _progress.finish_all()
    share = 100 * counted["bytes_read"] / counted["bytes_dense"]
    (line,) = totals(caplog)
    assert re.sub(r"\d+\.\d s in", "T s in", line) == (
        "kvskim: skim,gamma=0.5: 600 prompt and 22 decode tokens, T s in attention, "
        f"decode read {share:.0f}% of the cache, {counted['bytes_resident'] / 1e6:.1f} MB "
        "resident; dense steps: 22 short"
    )


def test_a_packed_cache_is_set_beside_stocks(caplog):
    model, ids = tiny(), tokens(2000)
    stock = model(ids).past_key_values.layers
    whole = sum(layer.keys.nbytes + layer.values.nbytes for layer in stock)
    kvskim.enable(model, "auto")
    feed(model, ids, DynamicCache())
    held = kvskim.counters(model)["bytes_resident"]
    kvskim.disable(model)
    assert f"{held / 1e6:.1f} MB resident where stock holds {whole / 1e6:.1f} MB" in caplog.text
    assert held < whole / 2


@pytest.mark.parametrize(("seconds", "steps"), [("", [3, 6, 9]), ("50", [5, 10]), ("0", [])])
def test_and_at_intervals_while_busy(seconds, steps, monkeypatch, caplog):
    ten_seconds_a_pass = iter(range(0, 1000, 10))
    monkeypatch.setattr(_progress, "time", SimpleNamespace(monotonic=ten_seconds_a_pass.__next__))
    monkeypatch.setenv("KVSKIM_LOG_SECONDS", seconds)
    model = tiny()
    kvskim.enable(model)
    generate(model, tokens(9))
    assert [line.split(",")[0] for line in totals(caplog)] == [
        f"kvskim: dense: 9 prompt and {count} decode tokens" for count in steps
    ]


@pytest.mark.parametrize("seconds", ["soon", "-1", "nan", "inf"])
def test_a_wrong_interval_is_refused_by_name(seconds, monkeypatch):
    monkeypatch.setenv("KVSKIM_LOG_SECONDS", seconds)
    with pytest.raises(kvskim.ArgumentError, match=f"KVSKIM_LOG_SECONDS is '{seconds}'"):
        kvskim.enable(tiny())


def test_a_gpus_counters_are_read_only_for_a_line(gpu, monkeypatch, caplog):
    model = tiny(dtype=torch.float16).to(gpu)
    kvskim.enable(model)
    with monkeypatch.context() as during:
        during.delattr("kvskim._counters.Tally.report")
        generate(model, tokens(9).to(gpu), 3)
    kvskim.disable(model)
    assert "9 prompt and 2 decode tokens, decode read 100% of the cache" in caplog.text


@pytest.mark.parametrize(
    ("policy", "times"),
    [
        ("knorm,budget=30", 1),
        ("knorm,budget=300", 0),
        ("knorm,budget=30,archive={}", 0),
        ("knorm,budget=30,recall=skim", 0),
    ],
)
def test_a_turn_after_an_eviction_is_told_once_of_the_archive(policy, times, tmp_path, caplog):
    model, cache = tiny(), DynamicCache()
    kvskim.enable(model, policy.format(tmp_path))
    ids, _ = generate(model, tokens(100), cache=cache, prefill_chunk_size=40, suppress_tokens=[0])
    assert "archive=FOLDER" not in caplog.text
    generate(model, torch.cat([ids, tokens(9)], 1), cache=cache)
    assert caplog.text.count("archive=FOLDER") == times
    feed(model, tokens(9), cache)
    assert caplog.text.count("archive=FOLDER") == times
