"""What the integration tells its user, through the logger `kvskim`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .._policy import Policy

_logger = logging.getLogger("kvskim")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


@contextmanager
def silenced() -> Iterator[None]:
    was_disabled, _logger.disabled = _logger.disabled, True
    try:
        yield
    finally:
        _logger.disabled = was_disabled


def totals(line: str) -> None:
    # Until a program sets logging up, Python itself prints only warnings.
    if _logger.hasHandlers():
        _logger.info("%s", line)
    elif _logger.isEnabledFor(logging.INFO):
        print(line, file=sys.stderr)


def lossy(policy: Policy) -> None:
    _logger.warning(
        "kvskim: active with policy %s. Treat this policy as lossy: check it on your model with "
        "kvskim.evaluate. A first pass %s loss; to measure it here, feed the tokens after a prompt "
        "one at a time through a cache.",
        policy.text,
        "has no decode steps, so model(ids, labels=ids).loss shows only part of the"
        if policy.rounds_prefill
        else "is exact, so model(ids, labels=ids).loss shows none of the",
    )


def rotary_vestige() -> None:
    _logger.warning(
        "kvskim: this model rotates its MLA rows, and vestige's salience signal "
        "is not known to hold for such models."
    )


def document_after_replay() -> None:
    _logger.warning(
        "kvskim: kvzip cuts a cache once, and has already cut a shorter prompt, so this one stays "
        "whole. Give the whole document in the first pass, or use generate's prefill_chunk_size."
    )


def turn_after_eviction(policy: Policy) -> None:
    _logger.warning(
        "kvskim: a new prompt follows an eviction, and sees only the rows that %s kept before it "
        "was asked. Add archive=FOLDER to the policy to bring the others back for each prompt (on "
        "the CPU), or give the whole conversation to an empty cache.",
        policy.text,
    )
