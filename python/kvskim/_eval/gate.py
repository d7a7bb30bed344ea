"""The quality gate."""

import math
from dataclasses import dataclass

CASES, HARD_CASES, CONTEXTS = 200, 60, 5
KEPT_PERCENT, HARD_KEPT_PERCENT = 98, 95
KL = 0.01
MOST_EXACT_PROMPT = 1024  # tokens, which no policy reads in integers
PASS, FAIL, TOO_FEW_CASES, NOT_EXERCISED = "pass", "fail", "too-few-cases", "not-exercised"


@dataclass
class Evidence:
    """A case counts if dense and stock got it right, the policy skipped or rounded something in it,
    and it is no near tie."""

    cases: int = 0
    lost: int = 0
    hard_cases: int = 0
    hard_lost: int = 0
    contexts: int = 0
    kl: float = 0  # NaN if no prose counts
    answer_kl: float = 0  # on the tokens of those cases and the near ties, less stock's
    idle: bool = False  # the policy is exact, or ran and never skipped a row
    own_only: bool = False  # the user asked for a verdict on their own cases alone
    exact_steps: bool = False  # it rounded prompts, and every step was too short or flat to skip
    exact_prompts: bool = False  # it would round prompts, and every context was too short for that
    near_ties: int = 0  # that would otherwise count


def _failures(found: Evidence) -> list[str]:
    """With too few cases, harm fails a policy only if it would still be too much among enough."""
    reasons = [
        f"It lost {lost} of {cases} {kind}answers, and must keep {percent}%."
        for lost, cases, least, percent, kind in (
            (found.lost, found.cases, CASES, KEPT_PERCENT, ""),
            (
                found.hard_lost,
                found.hard_cases,
                HARD_CASES,
                HARD_KEPT_PERCENT,
                "multi-key and copying ",
            ),
        )
        if lost * 100 > (100 - percent) * max(cases, least)
    ]
    if found.kl > KL:
        reasons.append(f"Its mean KL on prose is {found.kl:.4f}, above {KL}.")
    if found.answer_kl * min(1, (found.cases + found.near_ties) / CASES) > KL:
        reasons.append(
            f"Its mean KL on the answers is {found.answer_kl:.4f} above stock's, and may be {KL} "
            "above."
        )
    return reasons


def _shortfalls(found: Evidence) -> list[str]:
    if found.own_only:
        return [f"A pass needs {CASES} cases that count."] * (found.cases < CASES)
    reasons = []
    if found.cases < CASES or found.hard_cases < HARD_CASES or found.contexts < CONTEXTS:
        reasons.append(
            f"A pass needs {CASES} cases that count, {HARD_CASES} of them multi-key or copying, "
            f"in {CONTEXTS} contexts."
        )
    if math.isnan(found.kl):
        reasons.append("A pass needs prose in which the policy skips rows.")
    return reasons


def verdict(found: Evidence) -> tuple[str, list[str]]:
    """With a sentence for each limit that was missed."""
    if found.idle:
        return NOT_EXERCISED, []
    if reasons := _failures(found):
        return FAIL, reasons
    if found.exact_steps or found.exact_prompts:
        return NOT_EXERCISED, []
    reasons = _shortfalls(found)
    return TOO_FEW_CASES if reasons else PASS, reasons
