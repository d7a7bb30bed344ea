"""The CUDA backend, on vLLM's own FlashAttention classes in a CPU engine. Our kernels run on the
shim, and PyTorch stands in for FlashAttention's two."""

import contextlib
from types import SimpleNamespace

import kvskim._cuda_layer
import kvskim._gpu
import kvskim._native
import pytest
import torch
from conftest import ROOT, save_tiny, started
from kvskim._vllm.layers import Shared, Step
from tiny_runs import NEW_TOKENS, prompts, run, worst_error
from torch.nn.attention.bias import causal_lower_right

pytestmark = pytest.mark.each_release


def write(keys, values, key_cache, value_cache, slots, *_):
    (real,) = (slots >= 0).nonzero(as_tuple=True)
    place = slots[real] // key_cache.shape[1], slots[real] % key_cache.shape[1]
    key_cache[place], value_cache[place] = keys[real], values[real]


def attend(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **_):
    starts = cu_seqlens_q.tolist()
    for first, end, length, blocks in zip(
        starts, starts[1:], seqused_k.tolist(), block_table, strict=False
    ):
        rows = (q[first:end], *(own[blocks].flatten(0, 1)[:length] for own in (k, v)))
        out[first:end] = torch.nn.functional.scaled_dot_product_attention(
            *(own.transpose(0, 1)[None].float() for own in rows),
            attn_mask=causal_lower_right(end - first, length),
            scale=softmax_scale,
            enable_gqa=True,
        )[0].transpose(0, 1)


@pytest.fixture
def cuda(monkeypatch):
    from kvskim._vllm import cuda, worker

    shimmed = kvskim._native.load(ROOT / "build/library/lib/libkvskim_shimmed.so")
    shimmed.shim_trust_pointers()
    monkeypatch.setattr(kvskim._cuda_layer, "library", lambda: shimmed)
    monkeypatch.setattr(kvskim._gpu, "holds", lambda array: isinstance(array, torch.Tensor))
    monkeypatch.setattr(kvskim._gpu, "current_stream", lambda _: contextlib.nullcontext(0))
    monkeypatch.setattr(worker, "_MODULE", "cuda")
    monkeypatch.setattr(cuda.stock, "get_flash_attn_version", lambda *_, **__: 2)
    monkeypatch.setattr(cuda.stock, "reshape_and_cache_flash", write, raising=False)
    monkeypatch.setattr(cuda.stock, "flash_attn_varlen_func", attend, raising=False)
    return cuda


@pytest.mark.parametrize("policy", ["dense", "skim,gamma=0.999"])
def test_decode_and_prefill_share_a_batch(plug_in, tmp_path, cuda, policy):
    model = save_tiny(tmp_path, "llama")
    plug_in(policy)
    replies, counters = run(tmp_path, [prompts()[:4]], dtype="float16")
    assert worst_error(model, replies) < 0.05
    assert counters["decode_steps"] >= 2 * 4 * (NEW_TOKENS - 1)
    assert bool(counters["sparse_steps"]) == (policy != "dense")
    # Six pages fill in each layer, and each is summarised once.
    assert counters["bytes_summarized"] == (policy != "dense") * 2 * 6 * 64 * 2 * 2 * 32 * 2


def test_the_index_follows_a_model_that_writes_the_cache_itself(
    plug_in, tmp_path, cuda, monkeypatch
):
    save_tiny(tmp_path, "llama")
    plug_in("skim,gamma=0.5")
    results = []
    for update in (
        cuda.Attention.do_kv_cache_update,
        cuda.stock.FlashAttentionImpl.do_kv_cache_update,
    ):
        monkeypatch.setattr(cuda.Attention, "do_kv_cache_update", update)
        (reply,), counters = run(tmp_path, [prompts()[3:4]], dtype="float16")
        results.append((reply.outputs[0].token_ids, counters))
    assert results[0] == results[1] and counters["sparse_steps"]


def test_layers_share_one_scratch_let_go_of_a_cache_and_never_have_it_extended(
    plug_in, tmp_path, cuda
):
    save_tiny(tmp_path, "llama")
    plug_in("skim")
    options = {
        "dtype": "float16",
        "max_model_len": 512,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 2**22,
    }
    with started(tmp_path, skip_tokenizer_init=True, **options) as engine:
        engine.generate([{"prompt_token_ids": [5, 6]}])
        (worker,) = engine.collective_rpc(lambda wrapper: wrapper.worker)
        layers = list(worker._layers._by_memory.values())
        assert len(layers) == 2 and layers[0]._scratch is layers[1]._scratch
        table = torch.zeros(8, 512 // layers[0]._keys.shape[2]).int()
        assert len(layers[0]._scratch) >= layers[0]._scratch_bytes(
            torch.zeros(8, 4, 32).half(), table
        )
        del layers
        worker.determine_available_memory()
        assert not worker._layers._by_memory, "a cache that was only for profiling would stay"
        assert "kvskim" in engine.collective_rpc("extensible_kv_cache_unsupported_reason")[0]


def test_the_index_follows_a_block_copy(cuda):
    """The scheduler's blocks are each two of the kernel's."""
    torch.manual_seed(0)
    cache, queries = torch.randn(8, 1, 64, 64).half(), 3 * torch.randn(2, 2, 32).half()
    queries[1] = queries[0]
    layer = cuda.Layer(cache, Shared("skim,gamma=0.5"))
    layer.append(torch.arange(8 * 64))
    layer.follow_copies([(0, 3), (1, 2)], 4)
    cache[[6, 7, 4, 5]] = cache[:4].clone()
    step = Step(torch.tensor([256, 256]).int(), torch.tensor([[0, 1, 2, 3], [6, 7, 4, 5]]).int(), 2)
    out = torch.empty_like(queries)
    layer.step(queries, step, out)
    torch.testing.assert_close(out[1], out[0])


def test_it_declares_graphs_and_whole_pages(cuda):
    support = cuda.Backend.get_builder_cls().get_cudagraph_support(None, None)
    assert support.name == "UNIFORM_SINGLE_TOKEN_DECODE"
    assert cuda.Backend.get_preferred_block_size(16) == 64
    assert not cuda.Backend.is_sparse()
    for window, tokens in (((-1, -1), 0), ((149, 0), 150)):
        assert cuda.Attention.window_tokens(SimpleNamespace(sliding_window=window)) == tokens
