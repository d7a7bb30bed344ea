"""The CPU layer's raw pointers, against PyTorch's indexing."""

import pytest
import torch
from kvskim._errors import ArgumentError
from kvskim._vllm.cpu_layer import Layer
from kvskim._vllm.layers import Shared, Step

BLOCKS, HEADS, TOKENS, WIDTH = 3, 2, 64, 32
EACH_TYPE = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture
def cache(dtype):
    torch.manual_seed(1)
    return torch.randn(BLOCKS, HEADS, TOKENS, 2 * WIDTH).to(dtype)


def projected(tokens, dtype):
    """Queries, keys and values are slices of one projection, as in vLLM."""
    return torch.randn(tokens, 3 * HEADS, WIDTH).to(dtype).chunk(3, dim=1)


@EACH_TYPE
@pytest.mark.parametrize("count", [2, 100])
def test_a_write_changes_its_slots_and_no_others(cache, count):
    _, keys, values = projected(count + 3, cache.dtype)
    slots = torch.randperm(BLOCKS * TOKENS)[:count]
    slots[0] = -1
    expected = cache.clone()
    expected[slots[1:] // TOKENS, :, slots[1:] % TOKENS] = torch.cat((keys, values), -1)[1:count]
    Layer(cache, Shared("dense")).write(keys, values, slots)
    assert torch.equal(cache, expected)


@EACH_TYPE
def test_a_slot_past_the_cache_is_refused(cache):
    _, keys, values = projected(1, cache.dtype)
    with pytest.raises(ArgumentError, match="slot"):
        Layer(cache, Shared("dense")).write(keys, values, torch.tensor([BLOCKS * TOKENS]))


@EACH_TYPE
def test_a_step_fills_the_front_of_the_batch_and_is_counted(cache):
    queries, _, _ = projected(3, cache.dtype)
    out, shared = torch.zeros(queries.shape, dtype=cache.dtype), Shared("dense")
    lengths, blocks = [10, 64], [2, 0]
    step = Step(torch.tensor(lengths).int(), torch.tensor(blocks).int()[:, None], 2)
    layer = Layer(cache, shared)
    layer.step(queries, step, out, scale=0.2, softcap=0, sliding_window=0, sinks=None)
    for number, (length, block) in enumerate(zip(lengths, blocks, strict=True)):
        keys, values = cache[block, :, :length].float().chunk(2, dim=-1)
        weights = (0.2 * queries[number, :, None].float() @ keys.mT).softmax(-1)
        torch.testing.assert_close(out[number], (weights @ values)[:, 0].to(cache.dtype))
    assert not out[2].any()
    assert shared.tally.report((0, 0))["decode_steps"] == 2
