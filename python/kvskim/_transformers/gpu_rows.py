"""One layer of one sequence on a GPU: the rows that an eviction kept, then the newer ones."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention.bias import causal_lower_right

from .._cuda_layer import CudaLayer, Kept, attend_causal, is_front_of
from .._native import Counters, StoreInfo
from .._policy import Policy
from .._rows import Rows
from .._store import Store

_PAGE = 64
_SPARE_ROWS = 256
_ROLLBACK_ROWS = 128  # that are kept behind a sliding window
_FALLBACK_SHORT = 0


def attend_prefill(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    kept: "Kept | None",
    options: dict[str, Any],
) -> torch.Tensor:
    """By PyTorch's prefill kernels where they can serve, since our decode kernel is slower."""
    count, tokens = queries.shape[1], keys.shape[1]
    windowed = tokens > (options["sliding_window"] or tokens)
    if (
        kept
        or windowed
        or options["softcap"]
        or options["sinks"] is not None
        or is_front_of(values, keys)
    ):
        return attend_causal(queries, keys, values, kept, **options)
    return torch.nn.functional.scaled_dot_product_attention(
        queries[None],
        keys[None],
        values[None],
        attn_mask=causal_lower_right(count, tokens),
        scale=options["scale"],
        enable_gqa=True,
    )[0]


class GpuRows:
    def __init__(
        self, policy: Policy, keys: torch.Tensor, values: torch.Tensor, sliding_window: int | None
    ) -> None:
        """Starts empty, with the heads and head_dim of these rows."""
        self._policy = "dense" if policy.evicts and not policy.recalls else policy.text
        self._latent = is_front_of(values, keys)
        self.has_tiers = False  # vestige's, which go with the tensors
        self._sliding_window = sliding_window
        self.tokens = self.stored_tokens = 0  # the latter are those that a store has seen
        # Of the stored rows. -1 pads a shorter head.
        self.positions: NDArray[np.int32] = np.empty((len(keys), 0), np.int32)
        self._kept: Kept | None = None  # only where heads differ in length
        self._move(keys[:, :0], values[:, :0], 0)
        CudaLayer(policy.text, self._keys[None], self._values[None])  # it refuses what it must

    def _move(self, keys: torch.Tensor, values: torch.Tensor, room: int) -> None:
        """Makes these the rows, in new tensors with room for more."""
        heads, used, _ = keys.shape
        capacity = used + room + (used + room) // 8 + _SPARE_ROWS
        new_keys, value_dim = keys.new_empty(heads, capacity, keys.shape[2]), values.shape[2]
        new_values = (
            new_keys[..., :value_dim]
            if self._latent
            else values.new_empty(heads, capacity, value_dim)
        )
        self._layer = CudaLayer(self._policy, new_keys[None], new_values[None])
        self._keys, self._values, self._used, self.has_tiers = new_keys, new_values, 0, False
        # Slots and lengths are slices of these, so that a step copies nothing from the host.
        self._slots = torch.arange(capacity, device=keys.device)
        self._lengths = self._slots.int() + 1
        self._indexed = 0
        self._write(keys, values)

    def _write(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        written = slice(self._used, self._used + keys.shape[1])
        # Unlike no_grad, this can also write to tensors that were made under it.
        with torch.inference_mode():
            self._keys[:, written] = keys
            if not self._latent:
                self._values[:, written] = values
        self._used = written.stop

    def _held(self, first: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        return self._keys[:, first : self._used], self._values[:, first : self._used]

    def on_host(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows of the tokens that follow these, and that no eviction has seen."""
        keys, values = self._held(self._used - self.tokens + tokens)
        keys = keys.cpu()
        return keys, keys[..., : values.shape[2]] if self._latent else values.cpu()

    def load_tiers(self, store: Store, layer: int) -> None:
        self._layer.load_tiers(store, layer)
        self.has_tiers = True

    def append(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        if self._used + keys.shape[1] > len(self._slots):
            gone = max(self._used - (self._sliding_window or self._used) - _ROLLBACK_ROWS, 0)
            self._move(*self._held(gone // _PAGE * _PAGE), keys.shape[1])
        self._write(keys, values)
        self.tokens += keys.shape[1]

    def prefill(self, queries: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        return attend_prefill(queries, *self._held(), self._kept, options)

    def decode(
        self, queries: torch.Tensor, options: dict[str, Any], counters: torch.Tensor | None
    ) -> torch.Tensor:
        self._layer._counters = counters
        whole = self._used // _PAGE * _PAGE
        if whole > self._indexed:
            self._layer.update(self._slots[self._indexed : whole])
            self._indexed = whole
        length = self._lengths[self._used - 1 : self._used]
        step = self._layer.attend(queries.transpose(0, 1), length, kept=self._kept, **options)
        return step.transpose(0, 1)

    def load(self, stored: Rows, tokens: int) -> None:
        """Replaces all rows with those that a store holds of its `tokens`."""
        self._move(self._keys.new_tensor(stored.keys), self._values.new_tensor(stored.values), 0)
        self.positions, self._kept = stored.positions, None
        self.tokens = self.stored_tokens = tokens
        if (stored.positions < 0).any():
            heads, stored_rows = stored.positions.shape
            self._kept = (
                self._slots[:stored_rows].int().repeat(1, heads, 1),
                self._lengths.new_tensor((stored.positions >= 0).sum(1)[None]),
                self._lengths.new_tensor([stored_rows]),
            )

    def truncate(self, tokens: int) -> None:
        """To no fewer than stored_tokens."""
        self._used -= max(self.tokens - tokens, 0)
        self._indexed = min(self._indexed, self._used // _PAGE * _PAGE)
        self.tokens = min(self.tokens, tokens)

    def count_decode(self) -> Counters:
        """A step that reads all the rows that were kept."""
        heads = len(self.positions)
        read = int((self.positions >= 0).sum()) + heads * (self.tokens - self.stored_tokens)
        row_bytes = self._keys.itemsize * (
            self._keys.shape[2] + (0 if self._latent else self._values.shape[2])
        )
        step = Counters(read * row_bytes, heads * self.tokens * row_bytes, decode_steps=1)
        step.sparse_steps = read < heads * self.tokens
        step.fallbacks[_FALLBACK_SHORT] = not step.sparse_steps
        return step

    def describe(self) -> StoreInfo:
        gone, window = self.tokens - self._used, self._sliding_window
        return StoreInfo(
            tokens=self.tokens,
            bytes_resident=self._layer._resident,
            earliest_rollback=gone + window - 1 if window and gone else 0,
        )

    def rows(self) -> Rows:
        heads, stored = self.positions.shape
        newer = np.arange(self.tokens - self._used + stored, self.tokens, dtype=np.int32)
        positions = np.concatenate((self.positions, np.tile(newer, (heads, 1))), 1)
        order = np.arange(heads)[:, None], np.argsort(positions < 0, 1, kind="stable")
        keys, values = (rows.float().cpu().numpy()[order] for rows in self._held())
        return Rows(keys, values, positions[order])

    def __deepcopy__(self, memo: dict[int, object]) -> "GpuRows":
        copied = copy.copy(self)
        copied._move(*self._held(), 0)
        return copied
