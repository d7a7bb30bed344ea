"""Greedy replies with the log-probability of each token, and their differences."""

from typing import NamedTuple

import numpy as np
from openai import OpenAI
from vllm import SamplingParams

NEW_TOKENS = 12


class Reply(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    text: str = ""


def together(engine, prompts, tokens=NEW_TOKENS, salt="shared"):
    """Prompts are texts or lists of tokens. Only those with the same salt share cached blocks."""
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    kind = "prompt" if isinstance(prompts[0], str) else "prompt_token_ids"
    replies = []
    for request in engine.generate([{kind: own, "cache_salt": salt} for own in prompts], sampling):
        (own,) = request.outputs
        places = zip(own.token_ids, own.logprobs, strict=True)
        logprobs = [place[token].logprob for token, place in places]
        replies.append(Reply(list(own.token_ids), logprobs, own.text))
    return replies


def complete(server, folder, prompt):
    with OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none") as client:
        reply = client.completions.create(
            model=str(folder),
            prompt=prompt,
            max_tokens=NEW_TOKENS,
            temperature=0,
            logprobs=0,
            extra_body={"ignore_eos": True, "return_tokens_as_token_ids": True},
        )
    own = reply.choices[0].logprobs
    return Reply([int(token.removeprefix("token_id:")) for token in own.tokens], own.token_logprobs)


def errors(replies, expected):
    """In each token's log-probability. The tokens must be the same."""
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    got, wanted = ([reply.logprobs for reply in own] for own in (replies, expected))
    return np.abs(np.subtract(got, wanted))
