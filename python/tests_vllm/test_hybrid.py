"""A model of Qwen3.5's shape: linear attention in three layers of four, and heads of 256."""

import pytest
import torch
from conftest import VOCABULARY, counters_of, plugged_in, save_tiny, started
from replies import NEW_TOKENS, complete, errors, together
from vllm_server import logged_counters, serve_vllm

SHAPE = {
    "num_hidden_layers": 4,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "initializer_range": 0.1,
}
OPTIONS = {
    "dtype": "bfloat16",
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "block_size": 256,
    "prefix_match_unit": 32,  # a hit then ends inside a block, which vLLM copies
    "kv_cache_memory_bytes": 2**24,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_tiny(folder, "qwen3_5_text", **SHAPE)
    return folder


@pytest.fixture(scope="module")
def turns():
    """Each goes on from the first."""
    ids = torch.randint(3, VOCABULARY, (3, 416), generator=torch.manual_seed(1)).tolist()
    return [ids[0], ids[0] + ids[1][:100], ids[0] + ids[2][:150]]


def in_turn(engine, turns, tokens=NEW_TOKENS):
    return [together(engine, [prompt], tokens)[0] for prompt in turns]


def engine_of(folder):
    return started(folder, skip_tokenizer_init=True, enable_prefix_caching=True, **OPTIONS)


def test_a_server_under_dense_gives_the_tokens_of_stock(folder, turns):
    with plugged_in(""), engine_of(folder) as engine:
        stock = in_turn(engine, turns)
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    arguments += ["--enforce-eager", "--skip-tokenizer-init", "--enable-prefix-caching"]
    with serve_vllm("dense", str(folder), *arguments) as server:
        replies = [complete(server, folder, prompt) for prompt in turns]
        counters = logged_counters(server)
    assert errors(replies, stock).max() < 0.05
    assert counters["decode_steps"] == 3 * (NEW_TOKENS - 1)
    hits = sum(map(len, turns)) - counters["prompt_queries"]
    assert hits > 2 * OPTIONS["block_size"]  # so they went on into a second block


@pytest.mark.each_release
def test_the_index_follows_block_copies(plug_in, tmp_path, turns, monkeypatch):
    """A summary that differed from its rows would end the engine. This hybrid has convolutions,
    since the newer releases' linear attention needs newer CPU ops."""
    from kvskim._vllm.cpu_layer import Layer

    shape = {"hidden_size": 1024, "head_dim": 256, "layer_types": ["conv", "full_attention"]}
    shape |= {"conv_dim": 1024, "block_dim": 1024}
    save_tiny(tmp_path, "lfm2", **shape, initializer_range=0.02)

    copied, follow = [], Layer.follow_copies
    monkeypatch.setattr(Layer, "follow_copies", lambda *given: copied.append(1) or follow(*given))
    plug_in("skim,gamma=0.5")
    with engine_of(tmp_path) as engine:
        for shift in range(4):  # until blocks are used again
            in_turn(
                engine, [[(token + shift) % VOCABULARY for token in prompt] for prompt in turns], 2
            )
        assert copied and counters_of(engine)["sparse_steps"]
