"""Seeded random use of libllama and llama-server, under each policy, against stock."""

import os
import random
import time
from contextlib import suppress

import pytest
import random_use
from random_use import (
    LATEST,
    LONG,
    PACK,
    RECALL,
    SHORT,
    Case,
    Mismatch,
    StockFailed,
    random_case,
    shrink,
    started,
)

MODELS = ["plain", "yarn", "longrope", "copied-shift", "sliding", "shared-layers", "hybrid", "mla"]
MODELS += ["other-reader"]
LATENT = ["hybrid", "mla"]
FOLDER_MODELS = ["plain", "sliding", "hybrid", "mla"]
STEPS = {"Library": 60, "Server": 20}
SHORT_CASES = {"Library": 3, "Server": 1}
SECONDS = float(os.environ.get("KVSKIM_RANDOM_SECONDS", "0"))


def check(models, seed, level, model, **setup):
    try:
        with started(random_case(seed, level, model, STEPS[level], **setup), models) as played:
            return played
    except Mismatch as mismatch:
        shortest = shrink(mismatch, models)
        report = f"Seed {seed!r}: {mismatch}\nThe shortest case: {shortest}\n{shortest.case}"
    pytest.fail(report, pytrace=False)


@pytest.mark.parametrize("layout", ["unified", "split"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("level", STEPS)
def test_random_use_matches_stock(random_model, level, model, layout):
    deadline = time.monotonic() + SECONDS / (len(STEPS) * len(MODELS) * 2)
    name, unified = f"{level} {model} {layout}", layout == "unified"

    played = check(random_model, name, level, model, unified=unified, context=LONG, drafts="none")
    skim, pack = played.programs[2:]
    assert played.has_packed and pack.stats["logits_rounded"]
    assert skim.stats["sparse_steps"] and pack.stats["sparse_steps"]

    for i in range(SHORT_CASES[level]):
        check(random_model, f"{name} {i}", level, model, unified=unified, context=SHORT)
    while time.monotonic() < deadline:
        with suppress(StockFailed):
            check(random_model, random.getrandbits(32), level, model, unified=unified)


@pytest.mark.parametrize("layout", ["unified", "split"])
@pytest.mark.parametrize("model", FOLDER_MODELS)
@pytest.mark.parametrize("level", STEPS)
def test_restarts_with_a_cache_folder_match_stock(random_model, level, model, layout):
    deadline = time.monotonic() + SECONDS / (len(STEPS) * len(FOLDER_MODELS) * 2)
    setup = {"unified": layout == "unified", "context": SHORT, "disk": True}
    if level == "Library":  # or else stock goes back past its window, and attends too few rows
        setup["swa_full"] = True
    assert check(random_model, f"{level} {model} {layout}", level, model, **setup).has_reused
    while time.monotonic() < deadline:
        with suppress(StockFailed):
            check(random_model, random.getrandbits(32), level, model, **setup)


@pytest.mark.parametrize("level", STEPS)
def test_auto_follows_large_logits(random_model, level):
    """In short contexts, since integer prefill's tolerance is for logits of the usual size."""
    for i in range(SHORT_CASES[level]):
        check(random_model, i, level, "large-logits", policies=("dense", "auto"), context=SHORT)


@pytest.mark.parametrize("model", sorted(set(MODELS) - {*LATENT, "copied-shift"}))
def test_auto_gives_packs_logits_and_memory(random_model, model):
    context = LONG if model == "plain" else SHORT
    setup = {"policies": ("pack", "auto"), "twins": True, "context": context}
    assert check(random_model, model, "Library", model, **setup).programs[-1].stats["sparse_steps"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("level", STEPS)
def test_recall_from_packed_cells_matches_stock(random_model, level, model):
    setup = {"policies": (RECALL,), "context": SHORT, "drafts": "none"}
    stats = check(random_model, model, level, model, **setup).programs[-1].stats
    assert stats["rows_recalled"] or model == "other-reader"  # which gets no store


@pytest.mark.parametrize("model", LATENT)
def test_auto_leaves_mla_rows_exact(random_model, model):
    check(random_model, model, "Library", model, policies=("dense", "auto"), twins=True)


@pytest.mark.parametrize("level", STEPS)
def test_auto_skims_a_quantised_cache(random_model, level):
    """Without drafts, which it attends exactly there."""
    setup = {"policies": ("auto",), "quantised": True, "context": LONG, "drafts": "none"}
    stats = check(random_model, level, level, "plain", **setup).programs[-1].stats
    assert stats["sparse_steps"] and stats["logits_rounded"]


@pytest.mark.parametrize("model", MODELS)
def test_each_model_shows_the_wrong_rows(random_model, model):
    """pack, whose tolerance is the widest, is made to restore another sequence."""
    steps = [("prompt", 0, 600), ("prompt", 1, 600), ("save", 0, True), ("save", 1, True)]
    with started(Case("Library", model, [*steps, ("clear", True)], (PACK,)), random_model) as both:
        (both.folder / "pack-1").replace(both.folder / "pack-0")
        both.play("restore", 0, 0, "own")
        with pytest.raises(Mismatch, match="is off by"):
            both.play("generate", LATEST)


def test_a_failure_is_shortened(random_model, monkeypatch):
    monkeypatch.setitem(random_use.TOLERANCES, PACK, random_use.TOLERANCES["dense"])
    monkeypatch.setattr(random_use, "SHRINK_SECONDS", 600)
    shortest = r"steps=\[\('prompt', ., \d+\)(, \([^)]*\))?\], policies=\('pack[^']*',\)"
    with pytest.raises(pytest.fail.Exception, match=f"(?s)Seed 7.*{shortest}"):
        check(random_model, 7, "Library", "plain", context=SHORT)
