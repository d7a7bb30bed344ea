"""KVzip's replay: the model is asked to repeat its prompt, a chunk at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, cache_utils

from .._errors import ArgumentError, UnsupportedError
from .chat import TokenizerChat

# These are the paper's.
CHUNK_TOKENS, CUE_TOKENS = 2048, 8
FIRST_REQUEST = "\n\nRepeat the previous context exactly."
LATER_REQUEST = "\n\nRepeat the part of the previous context exactly, starting with"

LEAST_CHUNK_TOKENS = 32


def _tokenizer_of(model: PreTrainedModel) -> Any:
    if not model.name_or_path:
        raise ArgumentError("kvzip asks the model to repeat its prompt, so pass tokenizer= too")
    return AutoTokenizer.from_pretrained(model.name_or_path)


def prompt_of(given: tuple[Any, ...], named: dict[str, Any]) -> list[int]:
    """The tokens of a pass, from the decoder's arguments."""
    ids, mask = given[0] if given else named.get("input_ids"), named.get("attention_mask")
    if ids is None:
        raise UnsupportedError(
            "kvzip replays the prompt's tokens, so it takes no inputs_embeds, nor a multimodal "
            "model, which makes them"
        )
    if len(ids) != 1 or (isinstance(mask, torch.Tensor) and not mask.all()):
        raise UnsupportedError("kvzip replays one sequence: it takes no batch, beams or padding")
    return list(ids[0].tolist())


class Replay:
    def __init__(
        self,
        model: PreTrainedModel,
        decoder: PreTrainedModel,
        cache_argument: str,
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> None:
        if "sliding_attention" in cache_utils.get_layer_types_and_kwargs(decoder.config)[0]:
            raise UnsupportedError("kvzip takes no sliding window, which would hide the prompt")
        self._decoder, self._cache_argument = decoder, cache_argument
        self._chat = TokenizerChat(_tokenizer_of(model) if tokenizer is None else tokenizer, "\n")

    def _chunk_tokens(self, prompt_tokens: int) -> int:
        """A replay follows the prompt, and must end within the model's context."""
        limit: int | None = getattr(self._decoder.config, "max_position_embeddings", None)
        if not limit:
            return CHUNK_TOKENS
        request = len(self._chat.encode(LATER_REQUEST)) + CUE_TOKENS + len(self._chat.closing)
        if prompt_tokens + request + LEAST_CHUNK_TOKENS > limit:
            raise UnsupportedError(
                f"kvzip needs room for {request + LEAST_CHUNK_TOKENS} tokens after the prompt's "
                f"{prompt_tokens}, and the model's context holds {limit}"
            )
        return min(CHUNK_TOKENS, limit - prompt_tokens - request)

    def chunks(self, prompt: list[int]) -> Iterator[tuple[int, int, list[int]]]:
        """Each chunk's first token and length, and the tokens of the pass that repeats it."""
        size = self._chunk_tokens(len(prompt))
        for first in range(0, len(prompt), size):
            chunk = prompt[first : first + size]
            request = self._chat.encode(LATER_REQUEST if first else FIRST_REQUEST)
            cue = prompt[max(first - CUE_TOKENS, 0) : first]
            yield first, len(chunk), request + cue + self._chat.closing + chunk

    @torch.no_grad()
    def run(self, cache: cache_utils.Cache, ids: list[int]) -> None:
        inputs = torch.tensor([ids], device=self._decoder.device)
        self._decoder(input_ids=inputs, use_cache=True, **{self._cache_argument: cache})
