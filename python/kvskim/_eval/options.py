"""The command line of an evaluation, which `kvskim.evaluate` uses too."""

import os
import re
from argparse import Action, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path
from typing import Any

from .. import _arguments
from .._arguments import count, one_of
from .._errors import ArgumentError, UsageError
from .cases import TASKS
from .runner import Runner

LEAST_LENGTH, USUAL_LENGTH, MOST_CONTEXTS, MOST_POLICIES = 1024, 8192, 600, 12
USAGE = """kvskim eval -m GGUF [-p POLICY ...] [options]
       kvskim eval [-p POLICY ...] [options] -- llama-server ARGUMENTS...
       kvskim eval [-p POLICY ...] [options] -- vllm serve MODEL ARGUMENTS..."""
ABOUT = """Measures each policy against dense, on your own server: answers kept, bytes read, memory
and time per token. A run that is stopped goes on from its finished cases.
With no -p it looks for the boldest settings that pass, and ends with the commands to use."""
HELP = {
    "policy": f"such as auto, or skim,gamma=0.99; up to {MOST_POLICIES}",
    "ladder": "try the policies in order, only until one does not fail",
    "length": f"tokens in a context with its question and answer (default: {USUAL_LENGTH}, or the "
    "model's context if that is shorter)",
    "contexts": "built-in contexts (default: 6, which hold about 300 cases)",
    "tasks": "run only these tasks (default: all)",
    "seed": "(default: 1)",
    "order": "known: the question is part of the prompt (default); after: it comes later, and its "
    "tokens go through the policy",
    "beside": "also judge llama.cpp's own cache of this type, as if it were a policy. The type in "
    "use is a control: it shows what rounding noise loses",
    "sample": "also sample a reply of N tokens, and measure how much of it repeats",
    "text": "prose to use in place of the built-in novel",
    "squad": "add questions from a file in SQuAD's format",
    "cases": 'add JSON Lines of {"context", "question", "answers": [...]}',
    "add_task": "add the task that this Python file makes",
    "dir": "where contexts and results are kept (default: ~/.cache/kvskim/eval)",
    "no_timing": "leave out time per token and resident memory",
    "html": "also write a page with charts",
    "json": "print one JSON object, with every case; the tables go to stderr",
}


class _Once(Action):
    def __call__(
        self, _: object, options: Namespace, value: Any, option: str | None = None
    ) -> None:
        if getattr(options, self.dest) is not None:
            raise UsageError(f"{option} is given twice")
        if value == "":
            raise UsageError(f"{option} is empty")
        setattr(options, self.dest, value)


def _beside(text: str) -> str:
    if re.search("[, ]", text):
        raise ArgumentTypeError(f"is '{text}'; give it once for each of {_arguments.CACHE_TYPES}")
    return one_of(_arguments.CACHE_BITS, text)


def _tasks(options: Namespace) -> set[str]:
    known = {name.lower(): name for name in (*TASKS, *(Path(own).stem for own in options.add_task))}
    names = [name for given in options.tasks for name in re.findall("[^, ]+", given) or [""]]
    for name in names:
        if name.lower() not in known:
            raise UsageError(f"unknown task '{name}'; choose from {', '.join(known)}")
    return {known[name.lower()] for name in names}


def parse(words: list[str]) -> Namespace:
    """`runners` has the policies, and then the caches beside them."""
    parser = _arguments.Parser("eval", USAGE, ABOUT, HELP)
    parser.add("-p", "--policy", action="append", default=[])
    parser.add("--ladder", action="store_true")
    parser.add("-l", "--length", metavar="N", type=count(LEAST_LENGTH, 1 << 30), action=_Once)
    parser.add("--contexts", metavar="N", type=count(0, MOST_CONTEXTS), default=6)
    parser.add("--tasks", metavar="A,B,...", action="append", default=[])
    parser.add("--seed", metavar="N", type=count(0, 2**31 - 1), default=1)
    parser.add("--order", type=partial(one_of, ("known", "after")), default="known")
    parser.add("--beside", metavar="TYPE", type=_beside, action="append", default=[])
    parser.add("--sample", metavar="N", type=count(1, 1 << 15))
    for name in ("--text", "--squad", "--cases", "--html"):
        parser.add(name, metavar="FILE", action=_Once)
    parser.add("--add-task", metavar="FILE", action="append", default=[])
    parser.add("--dir", metavar="FOLDER", action=_Once)
    parser.add("--no-timing", action="store_true")
    parser.add("--json", action="store_true")
    options = parser.read(words)
    if options.operands:
        raise UsageError(
            f"unexpected '{options.operands[0]}'; put -p before each policy, and give either -m or "
            "a server's command after --"
        )
    options.ladder |= not options.policy and not options.beside
    if options.ladder and options.beside:
        raise UsageError("--beside does not go with --ladder")
    options.runners = [Runner.of(_arguments.policy(text).text) for text in options.policy]
    options.runners += map(Runner.cache, options.beside)
    if len(options.runners) > MOST_POLICIES:
        raise UsageError(f"eval takes at most {MOST_POLICIES} policies at a time")
    options.tasks = _tasks(options)
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    usual = Path(os.environ.get("KVSKIM_CACHE") or caches / "kvskim") / "eval"
    options.dir = Path(options.dir or usual)
    return options


def check_page(options: Namespace, inputs: list[Path]) -> None:
    """Before the work, and not after it."""
    page, given = Path(options.html), (options.text, options.squad, options.cases)
    for path in [*inputs, *map(Path, filter(None, (*given, *options.add_task)))]:
        if page.exists() and path.exists() and page.samefile(path):
            raise UsageError(f"--html would overwrite {path}")
    existed = os.path.lexists(page)
    try:
        page.open("a").close()
    except OSError as error:
        raise ArgumentError(f"cannot write {page}: {error.strerror}") from None
    if not existed:
        page.unlink()
