"""pack, and packed rows behind a keeper, in transformers."""

import copy
from unittest.mock import patch

import kvskim
import pytest
import torch
from conftest import (
    DEFAULT_PACKED_ERROR,
    LETTERS,
    PACKED_ERROR,
    feed,
    generate,
    relative_error,
    tiny,
    tokens,
)
from kvskim._transformers.sequence import Sequence
from transformers import DynamicCache


def logits_after(model, ids, prompt, cache):
    feed(model, ids[:, :prompt], cache)
    steps = [feed(model, ids[:, at : at + 1], cache) for at in range(prompt, prompt + 4)]
    return torch.cat([*steps, feed(model, ids[:, prompt + 4 :], cache)], 1)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4_text", "gpt_oss", "lfm2"])
def test_full_attention_layers_are_packed_and_keep_the_logits(family):
    model, ids = tiny(family), tokens(640, batch=2)
    expected = feed(model, ids, None)[:, 600:]
    errors = []
    for policy in ("pack,key_bits=6,value_bits=6", "pack,key_bits=4,value_bits=2"):
        kvskim.enable(model, policy)
        cache = DynamicCache(config=model.config)
        errors.append(relative_error(logits_after(model, ids, 600, cache), expected))
        assert cache.rows(1).positions[0].tolist() == [*range(64), *range(512, 640)]
    assert 0 < 4 * errors[0] < errors[1] and errors[0] < PACKED_ERROR


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4_text", "lfm2"])
def test_auto_gives_packs_logits_and_memory(family):
    model, ids, results = tiny(family), tokens(1200, batch=2), []
    for policy in ("auto", "pack"):
        kvskim.enable(model, policy)
        logits = logits_after(model, ids, 1100, DynamicCache(config=model.config))
        results.append((logits.tolist(), kvskim.counters(model)))
    assert results[0] == results[1] and results[0][1]["sparse_steps"]


@pytest.mark.parametrize("policy", ["auto", "pack"])
def test_a_chunked_prompt_is_packed_as_it_comes(policy):
    model, longest, attend = tiny(), [], Sequence.attend

    def watch(sequence, layer, *arguments):
        result = attend(sequence, layer, *arguments)
        longest.append(sequence.rows(layer).keys.shape[1])
        return result

    kvskim.enable(model, policy)
    with patch.object(Sequence, "attend", autospec=True, side_effect=watch):
        generate(model, tokens(1000), prefill_chunk_size=100)
    assert max(longest) < 64 + 128 + 64 + 100


@pytest.mark.parametrize(
    "policy", ["pack", "pack,key_bits=7,value_bits=5", "knorm,budget=30,recall=skim"]
)
def test_a_crop_into_packed_rows_and_a_copy_lose_nothing(policy, recwarn):
    model, cache, ids = tiny(), DynamicCache(), tokens(700)
    expected = feed(model, ids, None)[:, 300:]
    kvskim.enable(model, policy)
    feed(model, torch.cat([ids[:, :300], tokens(300, seed=2)], 1), cache)
    cache.crop(-300)
    twin = copy.deepcopy(cache)
    got = feed(model, ids[:, 300:], cache)
    assert torch.equal(got, feed(model, ids[:, 300:], twin))
    assert 0 < relative_error(got, expected) < DEFAULT_PACKED_ERROR and not recwarn


def test_rows_that_are_gone_cost_far_more_than_packed_ones():
    model, ids = tiny(), tokens(640)
    expected = feed(model, ids, None)[:, 600:]
    kvskim.enable(model, "streaming,sinks=64,budget=256")
    got = logits_after(model, ids, 600, DynamicCache())
    assert relative_error(got, expected) > 3 * PACKED_ERROR


def test_a_gpu_is_refused_by_name(gpu):
    model = tiny(dtype=torch.float16).to(gpu)
    kvskim.enable(model, "pack")
    with pytest.raises(kvskim.UnsupportedError, match="pack does not run on a GPU"):
        generate(model, tokens(9).to(gpu))


def test_auto_runs_on_a_gpu(gpu):
    model, ids, replies = tiny(dtype=torch.float16).to(gpu), tokens(300).to(gpu), []
    for policy in ("auto", "dense"):
        kvskim.enable(model, policy)
        replies.append(generate(model, ids, prefill_chunk_size=100)[0])
    assert torch.equal(*replies)


@pytest.mark.once
@pytest.mark.parametrize("policy", ["pack", "streaming,budget=128,recall=skim"])
def test_real_weights_answer_a_later_question_from_less_memory(real_model, tokenizer, policy):
    text = f"{LETTERS[:3000]}\n\nThe lighthouse keeper is called Ottoline.\n\n{LETTERS[3000:9000]}"
    document = tokenizer(text, return_tensors="pt").input_ids
    question = tokenizer("\n\nThe lighthouse keeper is called", return_tensors="pt").input_ids
    cache = DynamicCache()
    kvskim.enable(real_model, policy)
    feed(real_model, document, cache)
    f16_bytes = document.shape[1] * 30 * 3 * 2 * 64 * 2
    exact_rows = cache.rows(0).keys.shape[1] / document.shape[1]  # which are f32 here
    packed = 5 / 16 + 0.066  # the codes; then grids, mean values and each token's home
    assert kvskim.counters(real_model)["bytes_resident"] < (packed + 2 * exact_rows) * f16_bytes
    ids, _ = generate(real_model, torch.cat([document, question], 1), 4, cache, attention_mask=None)
    assert "Ottoline" in tokenizer.decode(ids[0, -4:])
