"""Takes the contexts through dense, the stock host and each policy, doing only what is not kept."""

import platform
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from .._counters import since
from .cases import Case, Context
from .hosts.host import Host, Times
from .measure import Measure, Result, is_near_tie
from .results import Results, digest
from .runner import Runner

Part = Case | str  # or "reading", "prose" or "sample"


class Job:
    def __init__(self, host: Host, options: Namespace, contexts: list[Context]) -> None:
        self.host, self.options, self.contexts = host, options, contexts
        self.results = Results(options.dir, host.prepare(contexts))
        self.dense, self.stock = Runner.reference(), Runner.stock()
        self.policies: list[Runner] = []
        self.contexts_run: dict[Runner, int] = {}  # fewer than all for one that stopped early
        self.times: dict[str, Times] = {}
        self._digests = {id(context): digest(context.tokens) for context in contexts}

    def _key(self, runner: Runner, context: Context, part: Part) -> str:
        known, asked = self.options.order, list[object]([part])
        if isinstance(part, Case):
            asked = [known, part.task.name, part.prompt, part.most_tokens, part.answers]
        elif part == "prose":
            asked += [context.continuation]
        elif part == "sample":
            asked += [known, context.sample_prompt, context.sample_tokens, self.options.seed]
        return digest(self._digests[id(context)], runner.name, runner.is_reference, asked)

    def result(self, runner: Runner, context: Context, part: Part) -> Any:
        """None if it has not been run; see measure.py."""
        return self.results.find(self._key(runner, context, part))

    def _due(self, runner: Runner, context: Context) -> Iterator[Part]:
        """Stock runs the cases that dense gets right, and the policies its near ties too. Prose
        comes first, while the context's last rows are as they were read."""
        parts: list[Part] = ["prose"] if context.continuation else []
        for part in parts + list[Part](context.cases) + ["sample"] * bool(context.sample_tokens):
            if isinstance(part, Case) and not runner.is_reference:
                dense = self.result(self.dense, context, part)
                if not dense["right"] and (runner.is_stock or not is_near_tie(dense)):
                    continue
            if self.result(runner, context, part) is None:
                yield part

    def _measure(self, runner: Runner, context: Context, part: Part) -> Result:
        measure = Measure(self.host, self.options.order == "known", not runner.policy.lossy)
        dense = None if runner.is_reference else self.result(self.dense, context, part)
        if isinstance(part, Case):
            return measure.case(part, dense) if dense else measure.reference_case(part)
        if part == "prose":
            return measure.prose(context, dense)
        return measure.sample(context, self.options.seed)

    def _load(self, runner: Runner, context: Context) -> None:
        before = self.host.counters()
        self.host.load(context)
        if self.result(runner, context, "reading") is None:
            counted = since(before, self.host.counters())
            names = ("logits_rounded", "logits_skipped")
            self.results.add(
                self._key(runner, context, "reading"), {own: counted.get(own, 0) for own in names}
            )

    def run(self, runner: Runner, gives_up: Callable[[int], bool] = lambda _: False) -> None:
        """`gives_up` is asked before each context, with the number of those that came before."""
        due = [list(self._due(runner, context)) for context in self.contexts]
        first = next((i for i, parts in enumerate(due) if parts), len(due))
        stop = next((i for i in range(min(first + 1, len(due))) if gives_up(i)), None)
        self.contexts_run[runner] = len(due) if stop is None else stop
        if stop is not None or first == len(due):
            return
        needed = [context for context, parts in zip(self.contexts, due, strict=True) if parts]
        bar = tqdm(total=sum(map(len, due)), unit=" cases", leave=False, disable=None, smoothing=0)
        with bar as progress, self.host.running(runner, needed):
            for number, context in enumerate(self.contexts):
                if number > first and gives_up(number):
                    self.contexts_run[runner] = number
                    break
                if due[number]:
                    what = f"Context {number + 1} of {len(due)} under {runner.name}"
                    progress.set_description(what)
                    if progress.disable:
                        print(what, file=sys.stderr, flush=True)
                    self._load(runner, context)
                for part in due[number]:
                    key = self._key(runner, context, part)
                    self.results.add(key, self._measure(runner, context, part))
                    progress.update()

    def time(self) -> None:
        """Times compare only within one run on one machine, so they are kept together. A cache
        type is here for its quality alone."""
        timed = [self.stock, self.dense, *(own for own in self.policies if not own.cache_type)]
        context = self.contexts[0]
        key = digest(self._digests[id(context)], platform.node(), [own.name for own in timed])
        if self.results.find(key) is None:
            print("Timing", file=sys.stderr, flush=True)
            self.results.add(key, {own.name: self.host.time(own, context) for own in timed})
        self.times = self.results.find(key)
