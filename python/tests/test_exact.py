"""Under dense, a model does in every way what it does without kvskim."""

import copy
from concurrent.futures import ThreadPoolExecutor

import kvskim
import pytest
import torch
from conftest import FAMILIES, LETTERS, MIXED, SHAPE, assert_same, feed, generate, tiny, tokens
from transformers import DynamicCache, Gemma3Config, Gemma3ForConditionalGeneration, pipeline


def pair(*arguments, **changes):
    stock, ours = tiny(*arguments, **changes), tiny(*arguments, **changes)
    kvskim.enable(ours, "dense")
    return stock, ours


def left_padded():
    ids = tokens(30, batch=3)
    ids[0, :21] = ids[2, :4] = 0
    return ids


@pytest.mark.parametrize("family", FAMILIES)
def test_generation(family):
    stock, ours = pair(family)
    for ids in (tokens(1), tokens(70), left_padded()):
        assert_same(generate(ours, ids), generate(stock, ids))
    assert kvskim.counters(ours)["decode_steps"] >= 5 * 11


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma2", "gpt2"])
def test_half_precision_is_as_close_to_f32_as_stock_is(family, dtype):
    def logits(model):
        cache, ids = DynamicCache(config=model.config), tokens(60)
        return torch.cat([feed(model, part, cache) for part in ids.split([40] + 20 * [1], 1)], 1)

    stock, ours = pair(family, dtype)
    exact = logits(tiny(family, dtype).float())
    assert logits(ours).dtype == dtype
    assert (logits(ours) - exact).abs().mean() < 1.2 * (logits(stock) - exact).abs().mean()


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"prefill_chunk_size": 7},
        {"prefill_chunk_size": 29},
    ],
)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4_text", "lfm2"])
def test_other_ways_to_generate(family, options):
    stock, ours = pair(family)
    ids = left_padded()
    assert_same(generate(ours, ids, **options), generate(stock, ids, **options))


def test_sampling_draws_the_same_tokens():
    def sample(model):
        torch.manual_seed(3)
        return model.generate(tokens(20), max_new_tokens=12, do_sample=True, num_return_sequences=2)

    assert_same(*map(sample, pair()))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma4_text"])
def test_speculative_decoding(family):
    stock, ours = pair(family)
    assistant = tiny("llama" if family == "gemma4_text" else family, num_hidden_layers=1)
    kvskim.enable(assistant, "dense")
    ids = tokens(10).repeat(1, 30)
    expected = generate(stock, ids, 30)[0]
    assert_same(generate(ours, ids, 30, assistant_model=assistant)[0], expected)
    assert_same(generate(ours, ids, 30, prompt_lookup_num_tokens=5)[0], expected)


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
def test_a_second_turn_with_padding_in_the_middle(family):
    def two_turns(model):
        cache = DynamicCache(config=model.config)
        first, _ = generate(model, left_padded(), cache=cache, suppress_tokens=[0])
        return generate(model, torch.cat([first, left_padded().flip(0)], 1), cache=cache)

    assert_same(*map(two_turns, pair(family)))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4_text"])
def test_crop(family):
    stock, ours = pair(family)
    ids, cache = tokens(400), DynamicCache()
    feed(ours, ids[:, :300], cache)
    feed(ours, tokens(90, seed=5), cache)
    cache.crop(-110)
    assert cache.get_seq_length() == 280
    assert_same(feed(ours, ids[:, 280:], cache), feed(stock, ids, None)[:, 280:])
    cache.crop(-1000)
    assert_same(feed(ours, ids, cache), feed(stock, ids, None))


def test_crop_into_the_padding():
    stock, ours = pair()
    ids, cache = left_padded(), DynamicCache()
    generate(ours, ids, cache=cache)
    cache.crop(10 - cache.get_seq_length())
    assert_same(generate(ours, ids, cache=cache), generate(stock, ids))


def test_a_sliding_window_holds_its_memory_flat():
    stock, ours = pair("mistral")
    cache, ids = DynamicCache(), tokens(700)
    assert_same(generate(ours, ids, 300, cache=cache), generate(stock, ids, 300))
    assert cache.rows(0).keys.shape[1] <= 12 + 2 * 128
    with pytest.raises(kvskim.UnsupportedError, match="sliding window has moved on"):
        cache.crop(-400)
    assert cache.get_seq_length() == 999


def test_batch_operations_and_reset():
    def logits(model):
        cache = DynamicCache()
        feed(model, tokens(20, batch=2), cache)
        cache.batch_repeat_interleave(2)
        feed(model, tokens(3, batch=4), cache)
        cache.batch_select_indices(torch.tensor([3, 0, 1]))
        first = feed(model, tokens(1, batch=3), cache)
        cache.reset()
        return first, feed(model, tokens(5), cache)

    assert_same(*map(logits, pair()))


def test_a_model_that_also_takes_images_is_served_on_text():
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = Gemma3Config(text_config=SHAPE | MIXED, vision_config=vision, mm_tokens_per_image=4)
    model, ids = Gemma3ForConditionalGeneration(config).eval(), left_padded()
    expected = generate(model, ids, token_type_ids=0 * ids)
    kvskim.enable(model, "dense")
    assert_same(generate(model, ids, token_type_ids=0 * ids), expected)
    assert kvskim.counters(model)["decode_steps"] == 3 * 2 * 11


def test_a_pass_without_a_cache():
    stock, ours = pair("gemma2")
    ids = left_padded().flip(1)
    got, expected = (model(ids, ids != 0, use_cache=False).logits for model in (ours, stock))
    assert_same(got[ids != 0], expected[ids != 0])


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("last", [0, 1, 25])
def test_layers_that_share_rows_may_ask_for_only_the_last_tokens(last, use_cache):
    ids = left_padded()
    ids[1, -3:] = 0
    real = (ids != 0)[:, -last:]
    got, expected = (
        model(ids, attention_mask=ids != 0, logits_to_keep=last, use_cache=use_cache).logits[real]
        for model in reversed(pair("gemma4_text"))
    )
    assert_same(got, expected)


def test_states_outside_the_cache_start_afresh_with_each_new_cache():
    blocks = {"block_types": ["recurrent", "attention"], "attention_window_size": 12}
    stock, ours = pair("recurrent_gemma", lru_width=64, w_init_variance_scale=1.0, **blocks)
    for ids in (tokens(30), tokens(1), tokens(1, batch=2)):
        assert_same(ours(ids).logits, stock(ids).logits)
    assert_same(generate(ours, tokens(30)), generate(stock, tokens(30)))


def test_a_with_block_gives_back_what_the_model_had():
    model, ids = tiny(), tokens(100)
    _, stock = generate(model, ids)
    with kvskim.enable(model, "knorm,budget=20", scorer=lambda layer: layer.keys[..., 0]):
        _, scored = generate(model, ids)
        counted = kvskim.counters(model)
        with pytest.raises(KeyError), kvskim.enable(model, "dense"):
            assert_same(generate(model, ids)[1], stock)
            kvskim.disable(model)
            raise KeyError
        assert kvskim.counters(model) == counted and counted["evictions"] == 2
        assert torch.equal(generate(model, ids)[1], scored)
    assert torch.equal(generate(model, ids)[1], stock) and not torch.equal(scored, stock)
    with pytest.raises(kvskim.ArgumentError, match="not enabled"):
        kvskim.counters(model)


def test_disable_restores_the_model_and_a_copy_is_its_own():
    model = tiny()
    names, expected = set(vars(model)) | set(vars(model.model)), generate(model, tokens(60))
    kvskim.enable(model, "moira")
    kvskim.enable(model, "knorm,budget=4")
    lossy, twin = generate(model, tokens(60)), copy.deepcopy(model)
    assert not torch.equal(lossy[0], expected[0])
    kvskim.disable(model)
    kvskim.disable(model)
    assert torch.equal(generate(model, tokens(60))[1], expected[1])
    assert names == set(vars(model)) | set(vars(model.model))
    torch.nn.init.zeros_(model.model.norm.weight)
    assert_same(generate(twin, tokens(60)), lossy)


def test_threads_share_a_model():
    stock, ours = pair()
    prompts = [tokens(30 + seed, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda ids: generate(ours, ids), prompts))
    assert_same(results, [generate(stock, ids) for ids in prompts])


@pytest.mark.once
def test_a_pipeline_on_real_weights(real_model, tokenizer):
    write = pipeline("text-generation", real_model, tokenizer=tokenizer)
    expected = write(LETTERS[:3000], max_new_tokens=20, do_sample=False)
    kvskim.enable(real_model, "dense")
    assert write(LETTERS[:3000], max_new_tokens=20, do_sample=False) == expected
    assert kvskim.counters(real_model)["decode_steps"] == 19 * 30
