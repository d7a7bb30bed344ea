from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ScorerInput:
    """What a scorer is given: float32 copies, of one sequence, with rotary positions applied."""

    index: int  # the model's own number for the layer
    keys: "torch.Tensor"  # [KV heads, rows, width], oldest first
    values: "torch.Tensor"
    positions: "torch.Tensor"  # [KV heads, rows]; -1 past the end of a shorter head
    queries: "torch.Tensor"  # [query heads, up to 64 latest tokens, width]
    scale: float  # of query-key products


Scorer: TypeAlias = Callable[[ScorerInput], "torch.Tensor"]
