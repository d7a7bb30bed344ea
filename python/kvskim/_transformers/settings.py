from dataclasses import dataclass, field

from transformers import PreTrainedConfig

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
