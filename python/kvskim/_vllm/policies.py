"""Which policies vLLM can take. This needs no vLLM."""

from .._errors import UnsupportedError
from .._policy import Policy


def check_policy(policy: Policy, source: str) -> None:
    if policy.evicts:
        raise UnsupportedError(
            f"{source}: {policy.text} chooses rows once for each sequence, and vLLM tells "
            "attention nothing of sequences. Use dense, auto, skim, moira or quest"
        )
    if policy.packs:
        raise UnsupportedError(
            f"{source}: pack cannot shrink vLLM's blocks, which all have one size. "
            "Use auto, which has pack's integer prefill, or dense, skim, moira or quest"
        )
