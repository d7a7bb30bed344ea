"""What kvskim cannot serve raises a named error, and leaves the model and cache usable."""

import kvskim
import pytest
import torch
import transformers
from conftest import assert_same, feed, generate, tiny, tokens
from kvskim import ArgumentError, UnsupportedError
from transformers import DynamicCache, StaticCache


@pytest.fixture
def model():
    own = tiny(attention_dropout=0.1)
    kvskim.enable(own, "dense")
    return own


@pytest.mark.parametrize("version", ["4.57.6", "5.22.9", "5.28.0.dev0", "6.0.0"])
def test_an_untested_transformers(version, model, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(UnsupportedError, match=f"transformers {version} .* 5.23 to 5.27"):
        kvskim.enable(model)


def t5():
    config = transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=8)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (t5, "decoder-only"),
        (lambda: tiny().model, "does not generate"),
        (lambda: tiny().to("meta"), "runs on the CPU"),
        (lambda: tiny("bloom"), "AttentionInterface"),
        (lambda: tiny("llama4_text", intermediate_size_mlp=8), "chunked_attention"),
    ],
)
def test_a_model_that_cannot_be_served(make, message):
    with pytest.raises(UnsupportedError, match=message):
        kvskim.enable(make())


def test_a_wrong_call_of_enable_keeps_the_earlier_policy(model):
    with pytest.raises(ArgumentError, match="no key 'budgt'"):
        kvskim.enable(model, "snapkv,budgt=4")
    with pytest.raises(ArgumentError, match="policy that evicts"):
        kvskim.enable(model, "moira", scorer=len)
    with pytest.raises(ArgumentError, match=r"pass its \.model"):
        kvskim.enable("gpt2")
    with pytest.raises(ArgumentError, match="not enabled"):
        kvskim.counters(tiny())
    generate(model, tokens(5))
    assert kvskim.counters(model)["decode_steps"] == 22


def filled_by(model):
    cache = DynamicCache()
    feed(model, tokens(9), cache)
    return cache


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: generate(m, tokens(5), use_cache=False), "use_cache=True"),
        (lambda m: generate(m, tokens(5), cache_implementation="static"), "its own cache"),
        (lambda m: feed(m, tokens(5), StaticCache(m.config, 9)), "StaticCache"),
        (lambda m: feed(m, tokens(5), filled_by(tiny())), "filled without kvskim"),
        (lambda m: feed(tiny(), tokens(5), filled_by(m)), "off for this model"),
        (lambda m: filled_by(m).layers[0].keys, "cache.rows"),
        (lambda m: m(tokens(5), output_attentions=True), "attention weights"),
        (lambda m: m(tokens(5), torch.zeros(1, 1, 5, 5)), "4D"),
        (lambda m: m(tokens(4), None, torch.tensor([[0, 1, 0, 1]]), use_cache=False), "packed"),
        (lambda m: m(tokens(5), labels=tokens(5)).loss.backward(), "no gradients"),
        (lambda m: m.generate_batch([[5, 6]]), "generate_batch"),
        (lambda m: m.generate(tokens(5), cache_implementation="paged"), "continuous batching"),
        (lambda m: m(tokens(5), return_shared_kv_states=True), "an assistant could share"),
        (lambda m: m.train()(tokens(5)), "dropout"),
    ],
)
def test_an_option_that_cannot_be_served(model, call, message):
    with pytest.raises(UnsupportedError, match=message):
        call(model)
    assert_same(generate(model.eval(), tokens(9)), generate(tiny(), tokens(9)))


def test_a_wrong_pass_leaves_the_cache_as_it_was(model):
    cache, step = filled_by(model), tokens(1)
    with pytest.raises(ArgumentError, match="2 sequences and the cache 1"):
        feed(model, tokens(1, batch=2), cache)
    with pytest.raises(ArgumentError, match=r"must be \[1, 10\]"):
        feed(model, step, cache, attention_mask=torch.ones(1, 1))
    with pytest.raises(UnsupportedError, match="differs from the one that filled"):
        feed(model, step, cache, attention_mask=torch.arange(10)[None] != 3)
    with pytest.raises(ArgumentError, match="dtype float64"):
        feed(model.double(), step, cache)
    with pytest.raises(ArgumentError, match="negative number"):
        cache.crop(4)
    other = tiny()
    kvskim.enable(other, "knorm")
    with pytest.raises(ArgumentError, match="another policy"):
        feed(other, step, cache)
    assert_same(feed(model.float(), step, cache), feed(tiny(), step, filled_by(tiny())))


def interrupted(model, cache):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        feed(model, tokens(7, seed=3), cache)
    return cache


def test_an_interrupted_pass_takes_its_tokens_back(model):
    cache = interrupted(model, filled_by(model))
    assert_same(feed(model, tokens(4), cache), feed(tiny(), tokens(4), filled_by(tiny())))


@pytest.mark.parametrize(("family", "policy"), [("lfm2", "dense"), ("llama", "streaming,budget=8")])
def test_one_that_has_changed_a_state_or_evicted_closes_the_cache(family, policy):
    model = tiny(family)
    kvskim.enable(model, policy)
    cache = filled_by(model)
    with pytest.raises(ArgumentError, match="2 sequences"):
        feed(model, tokens(1, batch=2), cache)
    interrupted(model, cache)
    with pytest.raises(ArgumentError, match="closed by a failed pass"):
        feed(model, tokens(1), cache)


def test_another_attention_set_behind_its_back(model):
    model.set_attn_implementation("sdpa")
    with pytest.raises(UnsupportedError, match="another attention"):
        generate(model, tokens(9))
    kvskim.enable(model, "dense")
    assert_same(generate(model, tokens(9)), generate(tiny(), tokens(9)))


def test_a_closed_cache(model):
    cache = filled_by(model)
    cache.close()
    for call in (
        lambda: generate(model, tokens(12), cache=cache),
        lambda: feed(model, tokens(1), cache),
        lambda: cache.rows(0),
        lambda: cache.crop(-1),
    ):
        with pytest.raises(ArgumentError, match="closed"):
            call()


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (lambda layer: None, "returned a NoneType"),
        (lambda layer: layer.keys[0, :, 0], r"must be \[heads, rows\]"),
        (lambda layer: layer.keys[:, :5, 0], r"which is \[2, 9\]"),
        (lambda layer: layer.keys[..., 0] / 0, "not finite"),
    ],
)
def test_a_faulty_scorer(model, scorer, message):
    kvskim.enable(model, "knorm,budget=4", scorer=scorer)
    cache = DynamicCache()
    with pytest.raises(ArgumentError, match=message):
        feed(model, tokens(9), cache)
    assert cache.get_seq_length() == 0
