"""kvskim.evaluate: the evaluation of a transformers model, with users' own scorers."""

import re
import sys
from dataclasses import replace
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedTokenizerBase

from .._errors import ArgumentError
from .._scorer import Scorer
from .._transformers import log
from .._transformers.model import borrowed
from .evaluation import evaluate
from .hosts.transformers import TransformersHost
from .options import check_page, parse
from .runner import Runner


def _runners(policies: list[str | tuple[str, Scorer]], scorer: Scorer | None) -> list[Runner]:
    """One that a user's scorer ranks the rows for is named "SCORER: POLICY"."""
    if not policies:
        raise ArgumentError("there are no policies to judge; name some, such as ['auto', 'skim']")
    runners: dict[str, Runner] = {}
    for given in policies:
        text, own = (given, None) if isinstance(given, str) else given
        runner = Runner.of(text)
        own = scorer if own is None and runner.policy.evicts else own
        if own is not None:
            label = re.sub(r"\W", "", getattr(own, "__name__", type(own).__name__))
            runner = replace(runner, name=f"{label}: {runner.name}", scorer=own)
        while runners.setdefault(runner.name, runner) != runner:  # as two lambdas would be
            runner = replace(runner, name=runner.name.replace(":", "':", 1))
    if scorer is not None and all(own.scorer is not scorer for own in runners.values()):
        raise ArgumentError("a scorer is for a policy that evicts, such as 'knorm'")
    return list(runners.values())


def run(
    given: Module,
    tokenizer: PreTrainedTokenizerBase,
    policies: list[str | tuple[str, Scorer]],
    words: list[str],
    scorer: Scorer | None,
) -> dict[str, Any]:
    """`words` are options of `kvskim eval`."""
    runners = _runners(policies, scorer)
    if any(own.policy.replays for own in runners):
        words = ["--order=after", *words]  # or the whole context would be replayed for each case
    try:
        options = parse([*words, *(f"--policy={own.policy.text}" for own in runners)])
        options.runners = runners
        if options.html:
            check_page(options, [])
        with log.silenced(), borrowed(given) as model, torch.no_grad():
            return evaluate(TransformersHost(model, tokenizer), options, sys.stderr)
    except ArgumentError as error:  # here the options are arguments
        raise ArgumentError(re.sub(r"(?<!\S)--(?=\w)", "", str(error))) from None
