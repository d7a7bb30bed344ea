"""Adds up one runner's results, into evidence for the gate."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

from .._arguments import CACHE_BITS
from . import gate
from .cases import PROSE, Case, Context
from .job import Job
from .measure import Result, is_near_tie
from .runner import Runner


def mean(values: list[float]) -> float:
    return fmean(values) if values else math.nan


@dataclass
class TaskTally:
    hard: bool = False
    cases: int = 0
    counted: int = 0
    lost: int = 0
    bytes_read: float = 0
    bytes_dense: float = 0


class Tally:
    def __init__(self, job: Job, runner: Runner, contexts: int) -> None:
        self.job, self.runner = job, runner
        self.tasks: defaultdict[str, TaskTally] = defaultdict(TaskTally)
        self.prose: dict[str, list[float]] = {"kl": [], "loss": [], "same_top": []}
        self.answer_kl: list[float] = []  # on the right answers' tokens
        self.above_stock: list[float] = []
        self.near_ties = dict.fromkeys(("right", "lost", "wrong", "gained"), 0)  # under dense
        self.lengths: list[int] = []  # of the contexts with a case that counts
        self.idle_cases = 0  # that would count, had the policy skipped anything in them
        self.decode_steps = self.sparse_steps = self.logits_rounded = self.logits_skipped = 0
        self.fallbacks: Counter[str] = Counter()
        for context in job.contexts[:contexts]:
            self._add_context(context)

    def bytes_of(self, result: Result) -> tuple[float, float]:
        """Those that were read, and that dense would have, in the cache type that it has."""
        work, own = result["work"], self.runner.cache_type
        if not work:
            return 0, 0
        scale = CACHE_BITS[self.job.host.cache_type] / CACHE_BITS[own] if own else 1
        return work["bytes_read"], work["bytes_dense"] * scale

    def _add_work(self, task: str, result: Result) -> None:
        read, dense = self.bytes_of(result)
        self.tasks[task].bytes_read += read
        self.tasks[task].bytes_dense += dense
        if work := result["work"]:
            self.decode_steps += work["decode_steps"]
            self.sparse_steps += work["sparse_steps"]
            self.fallbacks.update(work["fallbacks"])

    def _is_idle(self, result: Result) -> bool:
        """Where a lossy policy read every row exactly, it was only dense under another name."""
        return self.runner.policy.lossy and not self._rounded and not result["work"]["sparse_steps"]

    def _add_case(self, context: Context, case: Case) -> bool:
        """Returns whether it counts. Dense's own tally has all of its right answers."""
        job, runner, task = self.job, self.runner, self.tasks[case.task.name]
        task.hard, task.cases = case.task.hard, task.cases + 1
        dense, stock, own = (
            job.result(who, context, case) for who in (job.dense, job.stock, runner)
        )
        near_tie = not runner.is_reference and is_near_tie(dense)
        if not dense["right"]:
            if near_tie and own and not self._is_idle(own):
                self.near_ties["wrong"] += 1
                self.near_ties["gained"] += own["right"]
            return False
        self._add_work(case.task.name, own)
        # An answer that rounding alone can flip says nothing of a policy.
        if not (stock["right"] or runner.is_reference or runner.is_stock):
            return False
        if self._is_idle(own):
            self.idle_cases += not near_tie
            return False
        if stock["right"] and not runner.is_reference:
            self.answer_kl += own["kl"]
            self.above_stock += [a - b for a, b in zip(own["kl"], stock["kl"], strict=False)]
        if near_tie:
            self.near_ties["right"] += 1
            self.near_ties["lost"] += not own["right"]
            return False
        task.counted += 1
        task.lost += not own["right"]
        return True

    def _add_context(self, context: Context) -> None:
        reading = self.job.result(self.runner, context, "reading") or {}
        self._rounded = reading.get("logits_rounded", 0)
        self.logits_rounded += self._rounded
        self.logits_skipped += reading.get("logits_skipped", 0)
        if sum(self._add_case(context, case) for case in context.cases):
            self.lengths.append(len(context.tokens))
        if context.continuation:
            prose = self.job.result(self.runner, context, "prose")
            self._add_work(PROSE, prose)
            for name, values in self.prose.items():
                values += [] if self._is_idle(prose) else prose[name]

    @property
    def longest_context(self) -> int:
        return max(len(context.tokens) for context in self.job.contexts)

    def evidence(self) -> gate.Evidence:
        runner, limit, tasks = self.runner, self.job.host.limit, self.tasks.values()
        all_short = self.fallbacks["short"] == self.decode_steps
        could_skip = self.job.options.length < limit if all_short else self.fallbacks["flat"] > 0
        acted = runner.cache_type or self.logits_rounded or self.sparse_steps
        return gate.Evidence(
            cases=sum(task.counted for task in tasks),
            lost=sum(task.lost for task in tasks),
            hard_cases=sum(task.counted for task in tasks if task.hard),
            hard_lost=sum(task.lost for task in tasks if task.hard),
            contexts=len(self.lengths),
            kl=mean(self.prose["kl"]),
            answer_kl=mean(self.above_stock),
            idle=not (runner.is_lossy and acted),
            own_only=not self.job.options.contexts,
            exact_steps=bool(self.logits_rounded) and not self.sparse_steps and could_skip,
            exact_prompts=runner.policy.rounds_prefill
            and not self.logits_rounded
            and self.longest_context <= gate.MOST_EXACT_PROMPT < limit,
            near_ties=self.near_ties["right"],
        )


def cannot_pass(job: Job, runner: Runner, contexts: int) -> bool:
    """Whether it fails after that many contexts, even if all that comes later goes well."""
    best = Tally(job, runner, contexts).evidence()
    if later := job.contexts[contexts:]:
        cases = [case for context in later for case in context.cases]
        hard = best.hard_cases + sum(case.task.hard for case in cases)
        best = replace(best, cases=best.cases + len(cases), hard_cases=hard, kl=0, answer_kl=0)
    return gate.verdict(best)[0] == gate.FAIL
