from dataclasses import dataclass, field

import torch
from transformers import PreTrainedConfig

from .._context import context
from .._counters import Tally
from .._policy import Policy
from .._scorer import Scorer


@dataclass
class Settings:
    """What `enable` set up for one model, and what its passes have counted."""

    policy: Policy
    scorer: Scorer | None
    config: PreTrainedConfig  # the decoder's
    tally: Tally = field(default_factory=Tally)
    memory: tuple[int, int] = (0, 0)

    def take_counts(self) -> None:
        self.tally.take(context(torch.get_num_threads()))
