"""Takes what a model asks of its mask, without building a tokens-by-tokens matrix."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .._errors import ArgumentError, UnsupportedError

_QUERIES_AT_ONCE = 256


class _NotATensorError(UnsupportedError, AttributeError):
    pass


class Mask:
    """Causal, with padding and perhaps a sliding window. It reaches attention as a mask would."""

    def __init__(
        self, real: torch.Tensor | None, seen: int, tokens: int, sliding_window: int | None
    ) -> None:
        self.seen, self.tokens, self.sliding_window = seen, tokens, sliding_window
        # For each sequence with any: the earlier positions that are hidden, and the new tokens
        # that are not.
        self.hidden: dict[int, list[int]] = {}
        self.unpadded: dict[int, torch.Tensor] = {}
        for sequence, row in enumerate(() if real is None or real.all() else real):
            self.hidden[sequence] = (~row[:seen]).nonzero()[:, 0].tolist()
            if not row[seen:].all():
                self.unpadded[sequence] = row[seen:]

    def __getitem__(self, index: object) -> "Mask":
        """Layers that share rows may drop all but the last queries, which needs no other mask."""
        match index:
            case (_, _, slice(stop=None, step=None) as queries, _):
                if index == (slice(None), slice(None), queries, slice(None)):
                    return self
        raise UnsupportedError(f"kvskim cannot serve a model that indexes its mask with {index}")

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotATensorError(f"kvskim cannot serve a model that computes with its mask ({name})")


def _is_causal(
    sees: Callable[..., torch.Tensor],
    batch_size: int,
    seen: int,
    end: int,
    window: int | None,
    device: torch.device | str,
) -> bool:
    sequences = torch.arange(batch_size, device=device).view(-1, 1, 1, 1)
    rows = torch.arange(end, device=device).view(1, 1, 1, -1)
    for queries in rows.view(1, 1, -1, 1)[:, :, seen:].split(_QUERIES_AT_ONCE, 2):
        causal = (rows <= queries) & (rows > queries - (window or end))
        if (sees(sequences, sequences[:1], queries, rows) != causal).any():
            return False
    return True


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    mask_function: Callable[..., torch.Tensor],
    q_offset: int | torch.Tensor = 0,
    attention_mask: torch.Tensor | None = None,
    allow_is_causal_skip: bool = True,
    local_size: int | None = None,
    config: object = None,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> Mask:
    seen, window = int(q_offset), local_size
    # transformers withdraws this whenever the mask could be more than causal.
    if not allow_is_causal_skip:
        # Some models lay their window over a plain causal mask, and give no local_size.
        for window in (local_size, getattr(config, "sliding_window", None)):
            if _is_causal(mask_function, batch_size, seen, seen + q_length, window, device):
                break
        else:
            raise UnsupportedError(
                "kvskim's attention is causal: it takes no packed sequences, no bidirectional "
                "spans such as images, and no custom mask function"
            )
    if attention_mask is not None and attention_mask.shape != (batch_size, seen + q_length):
        raise ArgumentError(
            f"attention_mask has shape {list(attention_mask.shape)}; with {seen} cached and "
            f"{q_length} new tokens it must be {[batch_size, seen + q_length]}"
        )
    return Mask(attention_mask, seen, q_length, window)
