"""Small random models in vLLM's engine, against transformers."""

import pytest
from conftest import save_tiny
from tiny_runs import CHUNK, NEW_TOKENS, prompts, run, worst_error

DRAFTING = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
WINDOWED = {
    "sliding_window": 150,
    "layer_types": ["sliding_attention", "full_attention"],
    "attn_logit_softcapping": 1.5,
    "query_pre_attn_scalar": 4,
}


@pytest.mark.each_release
def test_sliding_windows_and_a_soft_cap(plug_in, tmp_path):
    model = save_tiny(tmp_path, "gemma2", **WINDOWED)
    plug_in("dense")
    replies, counters = run(tmp_path, [prompts()])
    assert worst_error(model, replies) < 1e-3
    assert counters["decode_steps"] >= 2 * 5 * (NEW_TOKENS - 1)


def test_layers_that_take_turns_with_blocks_share_an_index(plug_in, tmp_path):
    save_tiny(tmp_path, "gemma2", **WINDOWED)
    plug_in("moira,gamma=0.5")
    _, counters = run(tmp_path, [prompts()])
    assert counters["sparse_steps"]
    assert 0.9 * 2**22 < counters["bytes_resident"] <= 2**22


@pytest.mark.parametrize("drafting", [None, dict(DRAFTING)])
def test_a_prompts_short_last_chunk_is_exact(plug_in, tmp_path, drafting):
    model = save_tiny(tmp_path, "llama", initializer_range=0.4)
    plug_in("skim,gamma=0.5")
    one_by_one = [[prompts()[-1][last : 3 * CHUNK + 2 * last]] for last in (1, 2, 8)]
    replies, counters = run(tmp_path, one_by_one, new=1, speculative_config=drafting)
    assert worst_error(model, replies) < 1e-3
    assert (counters["decode_steps"], counters["prompt_queries"]) == (
        0,
        2 * (9 * CHUNK + 1 + 2 + 8),
    )


@pytest.mark.parametrize(("policy", "exact"), [("dense", True), ("skim,gamma=0.5", False)])
def test_speculative_drafts(plug_in, tmp_path, policy, exact):
    model = save_tiny(tmp_path, "llama", initializer_range=0.4)
    plug_in(policy)
    replies, counters = run(tmp_path, [prompts()[-1:]], speculative_config=dict(DRAFTING))
    assert (worst_error(model, replies) < 1e-3) == exact
    # Most drafts are wrong, so there are more queries than tokens.
    queries = counters["prompt_queries"] - 2 * 650 if exact else counters["sparse_steps"]
    assert queries > 2 * 2 * NEW_TOKENS


def test_auto_reads_a_long_prompt_in_integers_beside_other_requests(plug_in, tmp_path):
    model = save_tiny(tmp_path, "llama")
    plug_in("auto")
    *short, long = prompts()
    replies, counters = run(tmp_path, [[*short, long + long[::-1] + short[-1]]])
    assert worst_error(model, replies[:-1]) < 1e-3 < worst_error(model, replies[-1:]) < 0.15
    assert counters["logits_rounded"] > counters["logits_skipped"] > 0
