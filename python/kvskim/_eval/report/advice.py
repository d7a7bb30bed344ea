"""The words that go with a verdict: what it covers, and what to do next."""

import math
from typing import Any

from .. import gate
from ..hosts.host import Host
from ..options import MOST_CONTEXTS, USUAL_LENGTH
from ..runner import Runner
from ..tally import Tally

LENGTH_STEP = 1024  # a context leaves less than this for its question and answer
SAME_AS_DENSE = "Use dense, which does the same here."
COMPARE_ONLY = "It is here to compare with."


def _several(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def gains_nothing(host: Host, runner: Runner, speed: float | None) -> bool:
    """Whether a policy that frees no memory was also no faster than dense."""
    policy = runner.policy
    frees = policy.evicts or policy.packs or (policy.may_pack and host.packs)
    return speed is not None and speed <= 1 and not frees


def explain_failure(host: Host, runner: Runner, found: gate.Evidence) -> str:
    """The runners that read a context themselves meet the host's rounding noise in every row."""
    if runner.cache_type == host.cache_type:
        return (
            "It is exact, so rounding noise alone fails the gate on these weights. Judge auto and "
            "pack on the model's F16 weights."
        )
    if runner.cache_type:
        return COMPARE_ONLY
    close = not found.kl > gate.KL and found.answer_kl <= gate.KL
    if host.takes_beside and runner.policy.rounds_prefill and close:
        return (
            "Use dense, or try skim. Its KL is within the limits, so the cause may be rounding "
            f"noise: compare it with --beside {host.cache_type}."
        )
    return "Use dense, or try a setting that reads or keeps more, on another --seed."


class _Finding:
    def __init__(self, tally: Tally) -> None:
        self._tally, self.found = tally, tally.evidence()
        self._host, self._options = tally.job.host, tally.job.options
        # A sliding window's steps are short at any length, so any other cause comes first.
        causes = [cause for cause, _ in tally.fallbacks.most_common() if cause != "short"]
        self._cause = causes[0] if causes else None

    def coverage(self) -> str:
        found, lengths = self.found, self._tally.lengths
        if found.idle:
            return "This run says nothing of its quality."
        where = ""
        if lengths:
            sizes = f"{min(lengths)} to " * (len(lengths) > 1) + str(max(lengths))
            where = f", in {_several(len(lengths), 'context')} of {sizes} tokens"
        if found.own_only:
            return (
                "This covers only your own cases, with no test of prose, look-alike keys or "
                f"copying: {found.cases} counted{where}."
            )
        return (
            f"This covers {_several(found.cases, 'counted case')}, {found.hard_cases} of them "
            f"multi-key or copying{where}."
        )

    def _ask_for_length(self, whole_tokens: int) -> str:
        length = (math.ceil(whole_tokens / LENGTH_STEP) + 1) * LENGTH_STEP
        if length > self._host.limit:
            return (
                f"Judging it takes --length {length}, and the model's context holds "
                f"{self._host.limit}. Use dense, or a policy that starts sooner, such as skim."
            )
        if self.found.own_only or self._options.length >= length:
            return f"Give it contexts of more than {whole_tokens} tokens."
        return f"Run again with --length {length} or more."

    def explain_idle(self) -> tuple[str, str]:
        """A reason, and the next step."""
        policy, nothing = self._tally.runner.policy, "It skipped nothing: "
        if not policy.lossy:
            return "It is exact, so there is nothing to judge.", "Use it at any length."
        if self._cause:
            return f'{nothing}its steps fell back to dense as "{self._cause}".', SAME_AS_DENSE
        if policy.rounds_prefill and self._tally.longest_context > gate.MOST_EXACT_PROMPT:
            why = "integer prefill does not apply to this model, and the steps were too short."
            return nothing + why, SAME_AS_DENSE
        later = policy.may_pack and not self._host.packs  # auto, on rows that it cannot pack
        whole = gate.MOST_EXACT_PROMPT if later else policy.whole_tokens
        return f"{nothing}it reads every row up to {whole} tokens.", self._ask_for_length(whole)

    def explain_half_idle(self) -> tuple[str, str]:
        if self.found.exact_prompts:
            return (
                "Its prefill was not exercised: every context was too short to round, so these "
                "figures are of its decode alone.",
                self._ask_for_length(gate.MOST_EXACT_PROMPT),
            )
        why = "attention was too flat" if self._cause else "every step was too short"
        longer = self._ask_for_length(min(USUAL_LENGTH, self._host.limit) - LENGTH_STEP)
        return (
            f"Its decode was not exercised: {why} to skip a row, so these figures are of its "
            "prefill alone.",
            "Use dense, or judge it on other text." if self._cause else longer,
        )

    def ask_for_cases(self) -> str:
        found, options = self.found, self._options
        if self._tally.idle_cases > found.cases:
            return "Use longer contexts, so that it skips rows in them."
        if found.own_only:
            more = gate.CASES - found.cases
            return f"Add at least {more} more, or drop --contexts 0 for the built-in tasks."
        if options.tasks:
            return "Run again without --tasks."
        if not found.cases:
            return "The model is sure of no right answer; try a shorter --length or another model."
        hard = gate.HARD_CASES / max(found.hard_cases, 1)
        times = max(gate.CASES / found.cases, gate.CONTEXTS / found.contexts, hard)
        contexts = min(
            max(math.ceil(times * options.contexts), options.contexts + 1), MOST_CONTEXTS
        )
        kept = "; finished cases are not run twice" if self._tally.job.results.folder else ""
        return f"Run again with --contexts {contexts}{kept}."


def _after_a_pass(host: Host, runner: Runner, speed: float | None) -> str:
    if runner.cache_type:
        return COMPARE_ONLY
    if gains_nothing(host, runner, speed):
        return "It was no faster than dense at this length, so dense is the better choice."
    if runner.scorer:
        return "Give kvskim.enable that scorer and policy, for this model at those lengths."
    return "Name it with -p or KVSKIM_POLICY, for this model at those lengths."


def verdict_on(tally: Tally, speed: float | None) -> dict[str, Any]:
    finding, host, runner = _Finding(tally), tally.job.host, tally.runner
    verdict, reasons = gate.verdict(finding.found)
    if verdict == gate.NOT_EXERCISED:
        reason, step = finding.explain_idle() if finding.found.idle else finding.explain_half_idle()
        reasons.append(reason)
    elif verdict == gate.TOO_FEW_CASES:
        step = finding.ask_for_cases()
        if tally.idle_cases:
            idle = _several(tally.idle_cases, "more case")
            reasons.append(f"It skipped nothing in {idle}, so those do not count.")
    elif verdict == gate.FAIL:
        step = explain_failure(host, runner, finding.found)
    else:
        step = _after_a_pass(host, runner, speed)
    return {"verdict": verdict, "covers": finding.coverage(), "reasons": reasons, "next": step}
