import os
import sys
from typing import NamedTuple

from ._context import Handle, context
from ._errors import ArgumentError
from ._native import PolicyInfo, library


class Policy(NamedTuple):
    text: str
    lossy: bool
    evicts: bool
    recalls: bool
    packs: bool
    may_pack: bool
    rounds_prefill: bool
    fits_queries: bool
    replays: bool
    scored_queries: int
    whole_tokens: int

    @property
    def scores_every_query(self) -> bool:
        return self.scored_queries == sys.maxsize


def parse(text: str) -> Handle:
    if not isinstance(text, str) or "\0" in text:
        raise ArgumentError(f"the policy is {text!r}; it must be a string like 'snapkv,budget=512'")
    free = library().kvs_policy_free
    return context().create(library().kvs_policy_parse, os.fsencode(text), free=free)


def describe(text: str) -> Policy:
    handle, info = parse(text), PolicyInfo()
    context().call(library().kvs_policy_describe, handle, info)
    return Policy(
        text=os.fsdecode(library().kvs_policy_text(handle)),
        lossy=bool(info.lossy),
        evicts=bool(info.evicts),
        recalls=bool(info.recalls),
        packs=bool(info.packs),
        may_pack=bool(info.may_pack),
        rounds_prefill=bool(info.rounds_prefill),
        fits_queries=bool(info.fits_queries),
        replays=bool(info.replays),
        scored_queries=sys.maxsize
        if info.sums_attention or info.fits_queries
        else info.window_queries,
        whole_tokens=info.whole_tokens,
    )


def named_or_default(text: str | None) -> Policy:
    """With no text, the policy in KVSKIM_POLICY, or else dense."""
    if text is not None:
        return describe(text)
    try:
        return describe(os.environ.get("KVSKIM_POLICY", "").strip() or "dense")
    except ArgumentError as error:
        raise ArgumentError(f"KVSKIM_POLICY: {error}") from None
