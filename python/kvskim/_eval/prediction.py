"""The likeliest next tokens, which is all that a server tells, and how far apart two lists are."""

import math
from typing import NamedTuple

from .._errors import ServerError

# An answer's tokens are nearly certain, and prose has a long tail.
ANSWER_TOP, PROSE_TOP = 64, 512
_LEAST = 1e-7  # below this, what is left of 1 is a server's rounding


class Prediction(NamedTuple):
    top: dict[int, float]  # log-probabilities, the likeliest first
    ends: bool  # the likeliest ends the reply
    fed: float | None = None  # the log-probability of the token that was fed next, if it is known

    @property
    def likeliest(self) -> int:
        return next(iter(self.top))

    @property
    def margin(self) -> float:
        """How many nats the runner-up is behind."""
        first, second, *_ = self.top.values()
        return first - second


def divergence(reference: dict[int, float], other: dict[int, float]) -> float:
    """KL(reference || other) in nats, with the tokens that either list lacks pooled.

    Pooling can only lower it. Those that only `other` lacks are a pool of their own, since none of
    them is likelier than its last.
    """
    shared = [(log, other[token]) for token, log in reference.items() if token in other]
    nats = sum(math.exp(own) * (own - theirs) for own, theirs in shared)
    rest, other_rest = (max(1 - sum(math.exp(own[i]) for own in shared), _LEAST) for i in (0, 1))
    missed = [math.exp(log) for token, log in reference.items() if token not in other]
    lost, most = min(sum(missed), rest), len(missed) * math.exp(min(other.values()))
    left = max(min(most, other_rest * lost / rest), 1e-300)
    for own, theirs in ((lost, left), (rest - lost, other_rest - left)):
        nats += own * math.log(own / theirs) if own > 0 and theirs > 0 else 0
    if not math.isfinite(nats):
        raise ServerError("the model's logits are not finite")
    return max(nats, 0)
