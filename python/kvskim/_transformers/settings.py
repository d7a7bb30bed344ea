from dataclasses import dataclass, field

import torch
from transformers import PreTrainedConfig

from .._context import context
from .._counters import Counters, Tally
from .._policy import Policy
from .._progress import Progress
from .._scorer import Scorer
from . import log
from .replay import Replay
from .rotary import Rotary

SCORER_QUERIES = 64


@dataclass
class Settings:
    """What `enable` set up for one model, and what its passes have counted."""

    policy: Policy
    scorer: Scorer | None
    config: PreTrainedConfig  # the decoder's
    rotaries: dict[int, Rotary] = field(default_factory=dict)  # by layer, under expected
    replay: Replay | None = None  # under kvzip, unless a scorer takes its place
    cache_is_whole: bool = True  # the model keeps nothing of a sequence outside it
    tally: Tally = field(default_factory=Tally)
    memory: tuple[int, int] = (0, 0)
    warned_of_lost_rows: bool = False

    def __post_init__(self) -> None:
        self.progress = Progress(self.policy.text, self.counters, log.totals)

    @property
    def needed_queries(self) -> int:
        """How many of a prefill's last queries a store must see. One alone would be decode."""
        return max(self.policy.scored_queries, SCORER_QUERIES)

    def take_counts(self) -> None:
        self.tally.take(context(torch.get_num_threads()))

    def counters(self) -> Counters:
        return self.tally.report(self.memory)
