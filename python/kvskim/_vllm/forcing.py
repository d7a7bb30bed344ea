"""A logits processor with which `kvskim eval` dictates a reply, so that each token is a step."""

from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

# vLLM has two model runners, each with an interface of its own, and some releases have only one.
_bases = []
for _module in ("vllm.v1.sample.logits_processor", "vllm.v1.worker.gpu.sample.logits_processor"):
    with suppress(ImportError):
        _bases.append(import_module(_module).LogitsProcessor)


def _forced(request: Any) -> list[int]:
    return [int(token) for token in (request.extra_args or {}).get("kvskim_forced", [])]


class Forcing(*_bases):  # type: ignore[misc]
    def __init__(self, *_: Any) -> None:
        self._requests: dict[int, Any] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, update: Any) -> None:
        """The first runner's. It keeps each request's list of output tokens up to date."""
        from vllm.v1.sample.logits_processor.builtin import process_dict_updates

        process_dict_updates(self._requests, update, lambda own, _, made: (_forced(own), made))

    def add_request(self, slot: int, request: Any) -> bool:
        """The second runner's."""
        self._requests[slot] = _forced(request), (request.extra_args or {}).get("kvskim_start", 0)
        return bool(_forced(request))

    def apply(self, logits: torch.Tensor, batch: Any = None) -> torch.Tensor:
        if batch is None:
            rows = [(row, forced, len(made)) for row, (forced, made) in self._requests.items()]
        else:
            rows = []
            for row, slot in enumerate(batch.expanded_idx_mapping.tolist()):
                forced, start = self._requests.get(slot, ([], 0))
                rows.append((row, forced, int(batch.pos[row]) + 1 - start))
        for row, forced, made in rows:
            if 0 <= made < len(forced):
                logits[row] = -torch.inf
                logits[row, forced[made]] = 0
        return logits
