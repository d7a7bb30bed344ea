"""kvskim.save and kvskim.load."""

import copy
import gc
import json
import os
import resource
import signal
import sys
import zlib
from pathlib import Path

import kvskim
import numpy as np
import pytest
import torch
import transformers
from conftest import (
    FAMILIES,
    LATENT,
    LATENT_FAMILIES,
    feed,
    generate,
    relative_error,
    run,
    tiny,
    tokens,
)
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import ByT5Tokenizer, DynamicCache

SAVED = Path(__file__).with_name("saved")
POLICIES = [
    "dense",
    "auto",
    "skim,gamma=0.8",
    "quest,budget=128",
    "pack",
    "pack,key_bits=5,value_bits=3,window=0",
    "snapkv,budget=64,heads=adaptive",
    "cake,keep=0.3",
    "h2o,budget=64",
    "expected,budget=64",
    "kvzip,budget=64",
    "knorm,budget=64,recall=skim",
    "graphkv,budget=64,archive={}",
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


def enabled(policy, family="llama", dtype=torch.float32, scorer=None, **changes):
    if family in LATENT_FAMILIES:
        changes |= LATENT | LATENT_FAMILIES[family]
    if "kvzip" in policy:
        changes["vocab_size"] = 384
    model = tiny(family, dtype, **changes)
    kvskim.enable(model, policy, scorer=scorer, tokenizer=ByT5Tokenizer())
    return model


def filled(model, length=300):
    feed(model, tokens(length), cache := DynamicCache())
    return cache


def assert_goes_on_alike(make, path, prompt, new=5, **options):
    """After a reply, the original and the loaded cache take a long one and another turn."""
    model, cache = make(), DynamicCache()
    ids = generate(model, prompt, new, cache, **options)[0]
    kvskim.save(cache, path)
    other = make()
    loaded = kvskim.load(path, other)
    assert kvskim.counters(other)["bytes_archived"] == kvskim.counters(model)["bytes_archived"]
    kvskim.save(loaded, again := path.with_name("again"))
    assert again.read_bytes() == path.read_bytes()
    for new, question in ((135, 9), (3, 0)):
        # Without this, a reply's token 0 would count as padding.
        mask = torch.cat([prompt != 0, torch.ones_like(ids[:, prompt.shape[1] :])], 1)
        expected = generate(model, ids, new, cache, attention_mask=mask, **options)
        got = generate(other, ids, new, loaded, attention_mask=mask, **options)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        ids = torch.cat([got[0], tokens(question, len(ids))], 1)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_loaded_cache_goes_on_exactly_under_each_policy(policy, path):
    assert_goes_on_alike(lambda: enabled(policy.format(path.parent)), path, tokens(400))


@pytest.mark.parametrize("family", [*FAMILIES, *LATENT_FAMILIES])
def test_so_does_a_padded_batch_of_each_family(family, path):
    prompt = tokens(330, batch=2)
    prompt[1, :40] = 0
    assert_goes_on_alike(lambda: enabled("pack", family), path, prompt)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_so_do_narrow_types(dtype, path):
    assert_goes_on_alike(lambda: enabled("pack", "lfm2", dtype), path, tokens(330))


@pytest.mark.parametrize(
    ("new", "more"),
    [(3, ""), (11, ",archive={}"), (30, ""), (20, ",calibrate=prompt,limit=0,refit=4")],
)
def test_so_does_vestige_before_during_and_after_its_calibration(new, more, path):
    policy = "vestige,block=128" + more.format(path.parent)
    assert_goes_on_alike(lambda: enabled(policy, "kimi_linear"), path, tokens(300), new)


def test_so_does_a_scorer_that_goes_by_earlier_queries(path):
    def by_queries(layer):
        return (layer.keys @ layer.queries[::2].mT * layer.scale).amax(-1)

    model = enabled("knorm,budget=40", scorer=by_queries)
    kvskim.save(cache := filled(model), path)
    loaded = kvskim.load(path, model)
    for seed in (2, 3):
        ids = tokens(4, seed=seed)
        assert torch.equal(feed(model, ids, loaded), feed(model, ids, cache))
    kvskim.enable(model, "knorm,budget=40")
    with pytest.raises(kvskim.ArgumentError, match="with a scorer"):
        kvskim.load(path, model)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_so_does_a_cache_that_took_drafts(family, path):
    prompt = tokens(20).repeat(1, 10)
    assert_goes_on_alike(
        lambda: enabled("snapkv,budget=64", family), path, prompt, prompt_lookup_num_tokens=3
    )


@pytest.mark.once
def test_a_new_process_goes_on_with_a_moved_model(path, tmp_path):
    tiny("lfm2").save_pretrained(tmp_path / "here")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "here")
    kvskim.enable(model, "pack")
    kvskim.save(cache := filled(model), path)
    (tmp_path / "here").rename(tmp_path / "there")
    program = (
        "import kvskim, torch, transformers; from conftest import *\n"
        f"torch.set_num_threads({torch.get_num_threads()})\n"
        f"model = transformers.AutoModelForCausalLM.from_pretrained('{tmp_path}/there')\n"
        "kvskim.enable(model, 'pack')\n"
        f"print(generate(model, tokens(303), 5, kvskim.load('{path}', model))[1].tolist())"
    )
    printed = run(sys.executable, "-c", program, cwd=SAVED.parent)
    assert json.loads(printed) == generate(model, tokens(303), 5, cache)[1].tolist()


def test_the_file_is_private_and_as_small_as_the_cache(path):
    sizes = {}
    for policy in ("dense", "pack", "knorm,keep=0.1"):
        model = enabled(policy, head_dim=64, max_position_embeddings=4096)
        kvskim.save(filled(model, 4000), path)
        sizes[policy] = path.stat().st_size
        assert sizes[policy] < 1.01 * kvskim.counters(model)["bytes_resident"]
    assert sizes["pack"] < 0.3 * sizes["dense"] and sizes["knorm,keep=0.1"] < 0.11 * sizes["dense"]
    assert path.stat().st_mode & 0o077 == 0 and os.listdir(path.parent) == [path.name]


# ---- Other models and policies ----


def nudged(model):
    model.model.layers[1].self_attn.k_proj.weight.data[3, 5] += 1e-6
    return model


def with_layers_swapped(model):
    first, second = (layer.mlp for layer in model.model.layers)
    first.up_proj, second.up_proj = second.up_proj, first.up_proj
    return model


def with_rounded_rope(model):
    model.model.rotary_emb.bfloat16().float()
    return model


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda: nudged(tiny()), "weights"),
        (lambda: with_layers_swapped(tiny()), "weights"),
        (lambda: with_rounded_rope(tiny()), "rotary frequencies"),
        (lambda: tiny(rope_theta=5e5), "rope_parameters"),
        (lambda: tiny(rms_norm_eps=0.1), "rms_norm_eps"),
        (lambda: tiny(sliding_window=12), "sliding_window"),
        (lambda: tiny(dtype=torch.bfloat16), "dtype was torch.float32"),
        (lambda: tiny("qwen3"), "model_type was llama"),
    ],
)
def test_another_model_is_refused_by_name(other, reason, path):
    kvskim.save(filled(own := enabled("dense", name_or_path="org/first")), path)
    kvskim.enable(model := other(), "dense")
    with pytest.raises(kvskim.ArgumentError, match=f"saved from org/first, whose {reason}"):
        kvskim.load(path, model)
    own.config.pad_token_id, own.config.use_cache = 5, False
    assert kvskim.load(path, own).get_seq_length() == 300


@pytest.mark.once
def test_an_adapter_is_part_of_the_model(path):
    import peft

    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    kvskim.enable(model := peft.get_peft_model(tiny(), config), "dense")
    kvskim.save(filled(model), path)
    with model.disable_adapter(), pytest.raises(kvskim.ArgumentError, match="whose adapters"):
        kvskim.load(path, model)
    assert kvskim.load(path, model).get_seq_length() == 300


@pytest.mark.parametrize(
    ("saved", "other", "reason"),
    [
        ("pack", None, "not enabled"),
        ("pack", "dense", "needs a policy that packs, with value_bits=4 and no key_bits"),
        ("pack,key_bits=5", "pack", "key_bits=5"),
        ("knorm,budget=64", "dense", "the model has 'dense'"),
        ("dense", "h2o,budget=64", "the model has 'h2o,budget=64'"),
        ("knorm,budget=64", "knorm,budget=64,recall=skim", "has lost rows"),
        ("knorm,budget=64,archive={}", "knorm,budget=64", "needs an archive"),
    ],
)
def test_a_policy_that_cannot_hold_the_rows_is_refused(saved, other, reason, path):
    kvskim.save(filled(model := enabled(saved.format(path.parent))), path)
    kvskim.enable(model, other) if other else kvskim.disable(model)
    with pytest.raises(kvskim.ArgumentError, match=f"under '{saved.format('FOLDER')}'.*{reason}"):
        kvskim.load(path, model)


def test_auto_refuses_packed_rows_of_a_kind_that_it_would_not_pack(path):
    kvskim.save(filled(model := enabled("pack", "deepseek_v3")), path)
    kvskim.enable(model, "auto")
    with pytest.raises(kvskim.ArgumentError, match="needs pack"):
        kvskim.load(path, model)


def test_one_that_can_takes_over_with_a_warning(path):
    kvskim.save(filled(model := enabled("dense"), 600), path)
    kvskim.enable(model, "quest,budget=128")
    with pytest.warns(UserWarning, match="under 'dense', and goes on under 'quest,budget=128'"):
        loaded = kvskim.load(path, model)
    assert torch.equal(feed(model, tokens(1), loaded), feed(model, tokens(1), filled(model, 600)))
    assert kvskim.counters(model)["sparse_steps"]


# ---- Faults ----


def test_what_cannot_be_saved_is_refused_and_nothing_is_written(path):
    def refused(cache, error, reason, where=path):
        with pytest.raises(error, match=reason):
            kvskim.save(cache, where)

    model = enabled("dense")
    refused(filled(tiny()), kvskim.ArgumentError, "has not filled")
    refused(cache := filled(model), kvskim.ArgumentError, "not a file", path.parent)
    refused(cache, FileNotFoundError, "missing", path.parent / "missing" / "cache")
    (closed := copy.deepcopy(cache)).close()
    refused(closed, kvskim.ArgumentError, "closed")
    (emptied := copy.deepcopy(cache)).reset()
    refused(emptied, kvskim.ArgumentError, "empty")
    hook = model.model.norm.register_forward_hook(
        lambda *_: refused(cache, kvskim.UnsupportedError, "in use")
    )
    feed(model, tokens(1), cache)
    hook.remove()
    del model
    gc.collect()
    refused(cache, kvskim.ArgumentError, "model has been deleted")
    blocks = {"block_types": ["recurrent", "attention"], "lru_width": 64}
    outside = enabled("dense", "recurrent_gemma", **blocks)
    cache = outside.generate(tokens(9), max_new_tokens=1, return_dict_in_generate=True)
    cache = next(own for own in cache.values() if isinstance(own, DynamicCache))
    refused(cache, kvskim.UnsupportedError, "keeps state outside")
    assert not os.listdir(path.parent)


def test_a_cache_on_a_gpu_is_refused(gpu, path):
    model = tiny(dtype=torch.float16, head_dim=64).to(gpu)
    kvskim.enable(model, "dense")
    feed(model, tokens(20).to(gpu), cache := DynamicCache())
    with pytest.raises(kvskim.UnsupportedError, match="on a GPU"):
        kvskim.save(cache, path)


def test_a_failed_save_leaves_the_earlier_file(path):
    kvskim.save(filled(model := enabled("dense"), 20), path)
    earlier, cache = path.read_bytes(), filled(model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            kvskim.save(cache, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == earlier and os.listdir(path.parent) == [path.name]
    kvskim.save(cache, path)
    assert kvskim.load(path, model).get_seq_length() == 300


def test_a_cut_or_flipped_file_is_refused(path):
    model, cache = enabled("pack,window=0", "lfm2"), DynamicCache()
    feed(model, tokens(130, batch=2), cache)
    kvskim.save(cache, path)
    sound, random = path.read_bytes(), np.random.default_rng(0)
    header = 8 + int.from_bytes(sound[:8], "little")
    places = [*range(0, header, 3), *range(header, len(sound), 199), len(sound) - 1]
    damaged = [sound + b"\0", *(sound[:end] for end in (0, 7, 8, header, *places[::40]))]
    damaged += [sound.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + sound]  # taken for text
    for at in places:
        damaged.append(sound[:at] + bytes([sound[at] ^ 1 << random.integers(8)]) + sound[at + 1 :])
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises((kvskim.ArgumentError, kvskim.UnsupportedError), match=path.name):
            kvskim.load(path, model)


def test_foreign_and_newer_files_are_refused(path):
    model = enabled("dense")
    with pytest.raises(FileNotFoundError):
        kvskim.load(path, model)
    with pytest.raises(kvskim.ArgumentError, match="not a file"):
        kvskim.load(path.parent, model)
    for write in (torch.save, save_file):
        write(model.state_dict(), path)
        with pytest.raises(kvskim.ArgumentError, match=r"not.* from kvskim.save"):
            kvskim.load(path, model)
    kvskim.save(filled(model), path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {"kvskim_cache_version": "2"}
    save_file(load_file(path), newer := path.with_name("newer"), metadata)
    with pytest.raises(kvskim.UnsupportedError, match="format version 2"):
        kvskim.load(newer, model)


# ---- Files that earlier releases wrote. Add to them, and never write them again. ----

# Between them they have each part of the format. A batch's second sequence is padded. The last
# number bounds the logits' error: on packed pages, kernel tiers differ by a third of it or less.
# Other tokens in half of the prompt give 0.08 or more.
RELEASED = {
    "1-packed": ("pack,window=0", "lfm2", 2, 0.005),
    "1-evicted": ("snapkv,budget=16,window=4,recall=skim,archive={}", "llama", 1, 0.035),
    "1-moments": ("expected,budget=16", "qwen2", 1, 1e-4),
    "1-latent": ("vestige,block=64", "kimi_linear", 1, 1e-4),
}
RELEASED_TOKENS = 136


def released(name, folder):
    """The model and its tokens, from integers alone, so that they are the same everywhere."""

    def numbers(key, count, limit):
        return torch.from_numpy(np.random.RandomState(zlib.crc32(key)).randint(2, limit, count))

    policy, family, batch, _ = RELEASED[name]
    narrow = {} if family in LATENT_FAMILIES else {"num_key_value_heads": 1}
    model = enabled(policy.format(folder), family, **narrow)
    for key, own in model.state_dict().items():
        drawn = (numbers(key.encode(), own.numel(), 129).view(own.shape) - 65) / 256
        own.copy_(drawn + ("norm" in key))
    ids = numbers(b"tokens", batch * (RELEASED_TOKENS + 140), 97).view(batch, -1)
    ids[1:, :5] = 0
    return model, ids


def steps(model, ids, cache, first, end):
    """The logits of each token from `first`, which are fed one at a time."""
    masks = (ids[:, : at + 1] != 0 for at in range(first, end))
    passes = zip(ids[:, first:end].split(1, 1), masks, strict=True)
    return torch.cat([feed(model, own, cache, attention_mask=mask) for own, mask in passes], 1)


def continuation(model, ids, cache):
    """Long enough to pack or evict again."""
    return steps(model, ids, cache, RELEASED_TOKENS, ids.shape[1])[:, ::23].contiguous()


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_file_goes_on_as_it_did(name, tmp_path, recwarn):
    model, ids = released(name, tmp_path)
    got = continuation(model, ids, kvskim.load(SAVED / f"{name}.safetensors", model))
    expected = torch.from_numpy(np.load(SAVED / f"{name}.npy"))
    assert relative_error(got, expected) < RELEASED[name][3]
    assert not [own for own in recwarn if "goes on under" in str(own.message)]


if __name__ == "__main__":  # writes those that are missing
    for name in (name for name in RELEASED if not (SAVED / f"{name}.npy").exists()):
        (model, ids), cache = released(name, SAVED), DynamicCache()
        prompt = ids[:, : RELEASED_TOKENS - 3]
        feed(model, prompt, cache, attention_mask=prompt != 0)
        steps(model, ids, cache, prompt.shape[1], RELEASED_TOKENS)
        kvskim.save(cache, SAVED / f"{name}.safetensors")
        np.save(SAVED / f"{name}.npy", continuation(model, ids, cache))
