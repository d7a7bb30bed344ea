"""The way into transformers, which is imported only here and only when it is called for."""

import re
from typing import TYPE_CHECKING

from ._counters import Counters
from ._errors import UnsupportedError
from ._scorer import Scorer

if TYPE_CHECKING:
    from torch.nn import Module

OLDEST, NEWEST = (5, 23), (5, 27)


def _check_version() -> None:
    import transformers

    version = transformers.__version__
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        raise UnsupportedError(
            f"transformers {version} is installed; kvskim is tested with "
            "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
        )


def enable(model: "Module", policy: str | None = None, *, scorer: Scorer | None = None) -> None:
    """Makes a loaded model attend through kvskim, in place of any earlier policy.

    With no policy, it is that in KVSKIM_POLICY, or else dense. Under a policy that evicts, `scorer`
    can rank the rows: it returns scores[KV heads, rows], and the highest are kept.
    """
    _check_version()
    from ._transformers.model import attach

    attach(model, policy, scorer)


def disable(model: "Module") -> None:
    """Gives the model its own attention and cache back, if it was enabled."""
    _check_version()
    from ._transformers.model import detach

    detach(model)


def counters(model: "Module") -> Counters:
    """The counts since `enable`, and the bytes of the cache as the latest forward pass left it."""
    _check_version()
    from ._transformers.model import settings_of

    return settings_of(model).counters()
