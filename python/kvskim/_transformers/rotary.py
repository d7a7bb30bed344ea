"""Finds how each layer rotates its queries, which `expected` must undo.

Models pair their channels in different ways, and some layers do not rotate at all. So one token is
run alone at two positions. Its queries then differ only by the rotation, which tells which it is.
"""

from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from .._errors import UnsupportedError
from .._rotation import Rotation
from .chat import vocabulary_of

_PROBE = "kvskim-probe"
_POSITION = 13
_TOLERANCE = 0.02  # for bf16; a wrong guess is off by about the whole vector
_queries: ContextVar[dict[int, Tensor]] = ContextVar("queries")


class Rotary(NamedTuple):
    """Some scalings replace the frequencies as the context grows, so they are read when needed."""

    owner: torch.nn.Module | None = None
    buffer: str = ""
    interleaved: bool = False

    def rotation(self) -> Rotation:
        if self.owner is None:
            return Rotation()
        return Rotation(getattr(self.owner, self.buffer).tolist(), self.interleaved)


def _record(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *others: Any, **named: Any
) -> tuple[Tensor, None]:
    _queries.get()[module.layer_idx] = query[0, :, 0].float().cpu()
    return value.repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(1, 2), None


AttentionInterface.register(_PROBE, _record)


def _queries_at(decoder: PreTrainedModel, position: int) -> dict[int, Tensor]:
    queries: dict[int, Tensor] = {}
    token = torch.tensor([[vocabulary_of(decoder) // 2]], device=decoder.device)
    earlier = _queries.set(queries)
    try:
        decoder(token, position_ids=torch.full_like(token, position), use_cache=False)
    finally:
        _queries.reset(earlier)
    return queries


def _error(rotation: Rotation, before: Tensor, after: Tensor) -> float:
    pairs = len(rotation.frequencies)
    if 2 * pairs > before.shape[1]:
        return torch.inf
    first = torch.arange(pairs) * (2 if rotation.interleaved else 1)
    second = first + (1 if rotation.interleaved else pairs)
    turn = torch.exp(1j * _POSITION * torch.tensor(rotation.frequencies))
    turned, moved = before.clone(), torch.complex(before[:, first], before[:, second]) * turn
    turned[:, first], turned[:, second] = moved.real, moved.imag
    return float((turned - after).norm() / after.norm())


@torch.no_grad()
def find_rotaries(decoder: PreTrainedModel) -> dict[int, Rotary]:
    """By the model's numbers for its layers. The decoder must be in evaluation mode."""
    guesses = [
        Rotary(module, name, interleaved)
        for module in decoder.modules()
        for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        if name.endswith("inv_freq") and "original" not in name
        for interleaved in (False, True)
    ]
    own_attention = decoder.config._attn_implementation
    decoder.config._attn_implementation = _PROBE
    try:
        before, after = _queries_at(decoder, 0), _queries_at(decoder, _POSITION)
    finally:
        decoder.config._attn_implementation = own_attention
    if not guesses:  # its positions, if it has any, are in its embeddings
        return dict.fromkeys(before, Rotary())
    found = {}
    for index in before:
        errors = {
            guess: _error(guess.rotation(), before[index], after[index])
            for guess in (Rotary(), *guesses)
        }
        found[index] = min(errors, key=errors.__getitem__)
        if not errors[found[index]] < _TOLERANCE:
            raise UnsupportedError(
                f"expected cannot tell how {type(decoder).__name__} rotates layer {index}'s queries"
            )
    return found
