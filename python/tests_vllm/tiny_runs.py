"""Runs a small random model in vLLM's engine, and judges its replies by transformers."""

import torch
from conftest import VOCABULARY, counters_of, started
from vllm import SamplingParams

NEW_TOKENS, CHUNK = 24, 160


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
        max_model_len=2048,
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
