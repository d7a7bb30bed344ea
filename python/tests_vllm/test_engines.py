"""Small random models in vLLM's engine, against transformers."""

import contextlib
from types import SimpleNamespace

import kvskim._cuda_layer
import kvskim._gpu
import kvskim._native
import pytest
import torch
from conftest import ROOT, VOCABULARY, counters_of, save_tiny, started
from kvskim._counters import Tally
from vllm import SamplingParams

NEW_TOKENS, CHUNK = 24, 160
DRAFTING = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
WINDOWED = {
    "sliding_window": 150,
    "layer_types": ["sliding_attention", "full_attention"],
    "attn_logit_softcapping": 1.5,
    "query_pre_attn_scalar": 4,
}


def prompts():
    """They arrive together, so that steps mix decode rows, short chunks and long ones."""
    generator = torch.Generator().manual_seed(1)
    lengths = (1, 20, 63, 300, 650)
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def run(folder, given, dtype="float32", new=NEW_TOKENS, **options):
    """The replies, and the counters."""
    sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, logprobs=0)
    with started(
        folder,
        skip_tokenizer_init=True,
        dtype=dtype,
        max_model_len=1024,
        max_num_batched_tokens=CHUNK,
        max_num_seqs=8,
        kv_cache_memory_bytes=2**22,
        **options,
    ) as engine:
        replies = []
        for together in given:
            replies += engine.generate([{"prompt_token_ids": ids} for ids in together], sampling)
        return replies, counters_of(engine)


@torch.no_grad()
def worst_error(model, replies):
    """In the log-probability of any chosen token."""
    errors = []
    for reply in replies:
        (own,) = reply.outputs
        ids = torch.tensor([[*reply.prompt_token_ids, *own.token_ids]])
        expected = model(ids).logits[0, -len(own.token_ids) - 1 : -1].log_softmax(-1)
        for token, got, wanted in zip(own.token_ids, own.logprobs, expected, strict=True):
            errors.append(abs(got[token].logprob - wanted[token]))
    return float(torch.stack(errors).max())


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
    assert (counters["decode_steps"], counters["prompt_queries"]) == (0, 2 * (1 + 2 + 8))


@pytest.mark.parametrize(("policy", "exact"), [("dense", True), ("skim,gamma=0.5", False)])
def test_speculative_drafts(plug_in, tmp_path, policy, exact):
    model = save_tiny(tmp_path, "llama", initializer_range=0.4)
    plug_in(policy)
    replies, counters = run(tmp_path, [prompts()[-1:]], speculative_config=dict(DRAFTING))
    assert (worst_error(model, replies) < 1e-3) == exact
    # Most drafts are wrong, so there are more queries than tokens.
    assert counters["prompt_queries" if exact else "sparse_steps"] > 2 * 2 * NEW_TOKENS


@pytest.fixture
def gpu_kernels(monkeypatch):
    """Has the CPU backend take its decode steps as the CUDA one does, on the test shim."""
    from kvskim._vllm import cpu, cpu_layer, cuda

    shimmed = kvskim._native.load(ROOT / "build/library/lib/libkvskim_shimmed.so")
    shimmed.shim_trust_pointers()
    monkeypatch.setattr(kvskim._cuda_layer, "library", lambda: shimmed)
    monkeypatch.setattr(kvskim._gpu, "holds", lambda array: isinstance(array, torch.Tensor))
    monkeypatch.setattr(kvskim._gpu, "current_stream", lambda _: contextlib.nullcontext(0))

    def write(_, layer, key, value, cache, slots):
        cpu_layer.Layer("dense", cache, Tally()).write(key, value, slots)

    def update(self, *arguments):
        stand_in = object.__new__(cuda.Attention)
        stand_in.layers = self.layers
        stand_in.do_kv_cache_update(*arguments)
        self.over(arguments[3])

    monkeypatch.setattr(cuda.stock.FlashAttentionImpl, "do_kv_cache_update", write)
    monkeypatch.setattr(cpu.Attention, "do_kv_cache_update", update)
    monkeypatch.setattr(cpu.Attention, "layer", cuda.Layer)
    monkeypatch.setattr(cpu.Builder, "reorder_batch_threshold", 1)


@pytest.mark.parametrize("policy", ["dense", "skim,gamma=0.999"])
def test_the_cuda_steps_on_the_shim(plug_in, tmp_path, gpu_kernels, policy):
    model = save_tiny(tmp_path, "llama")
    plug_in(policy)
    replies, counters = run(tmp_path, [prompts()[:4]], dtype="float16")
    assert worst_error(model, replies) < 0.05
    assert counters["decode_steps"] >= 2 * 4 * (NEW_TOKENS - 1)
    assert bool(counters["sparse_steps"]) == (policy != "dense")


def test_the_cuda_backend_declares_graphs_and_whole_pages():
    from kvskim._vllm import cuda

    support = cuda.Backend.get_builder_cls().get_cudagraph_support(None, None)
    assert support.name == "UNIFORM_SINGLE_TOKEN_DECODE"
    assert cuda.Backend.get_preferred_block_size(16) == 64
    assert not cuda.Backend.is_sparse()
    for window, tokens in (((-1, -1), 0), ((149, 0), 150)):
        assert cuda.Attention.window_tokens(SimpleNamespace(sliding_window=window)) == tokens
