"""Makes the contexts that an evaluation's options ask for."""

import runpy
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

from .._chat import Chat
from .._errors import ArgumentError, UsageError
from .._text import name_of, read_text
from .cases import PROSE, Context
from .tasks.code import make_code
from .tasks.haystack import Haystack
from .tasks.needles import SCORED_BYTES, make_noise, make_prose, make_records
from .tasks.questions import own_contexts, squad_contexts
from .tasks.seeded import Seeded
from .tasks.words import make_words

Maker = Callable[[Haystack], None]
ROUND: list[tuple[str, Maker]] = [
    ("prose", make_prose),
    ("records", make_records),
    ("noise", make_noise),
    ("code", make_code),
    ("prose", make_prose),
    ("words", make_words),
]
NOVEL = Path(__file__).with_name("tasks") / "frankenstein.txt"


def _makers(options: Namespace) -> Iterator[tuple[str, Maker, int]]:
    """Each context's kind, what makes it, and the number that seeds it."""
    for number in range(options.contexts):
        yield *ROUND[number % len(ROUND)], number
    for path in options.add_task:
        read_text(path)  # for its messages
        names = runpy.run_path(path)
        if not callable(names.get("make")):
            raise ArgumentError(f"{name_of(path)} must define make(hay)")
        for number in range(names.get("CONTEXTS", 1)):
            yield Path(path).stem, names["make"], -2 - number


def _contexts(chat: Chat, limit: int, options: Namespace) -> Iterator[Context]:
    prose = read_text(options.text) if options.text else NOVEL.read_text("utf-8")
    if (size := len(prose.encode())) < (least := 2 * SCORED_BYTES):
        raise ArgumentError(
            f"{name_of(options.text)} has {size} bytes; --text needs at least {least}"
        )
    for kind, make, number in _makers(options):
        hay = Haystack(chat, kind, options.length, Seeded.for_context(options.seed, number), prose)
        make(hay)
        yield hay.close()
    if options.squad:
        rounds, random = -(-options.contexts // len(ROUND)), Seeded.for_context(options.seed, -1)
        yield from squad_contexts(chat, limit, options.squad, options.length, rounds or 1, random)
    if options.cases:
        yield from own_contexts(chat, limit, options.cases)


def build(chat: Chat, limit: int, options: Namespace) -> list[Context]:
    """Contexts are made whole and then thinned, so that they do not depend on the tasks chosen."""
    contexts = list(_contexts(chat, limit, options))
    for context in contexts if options.tasks else ():
        context.cases = [case for case in context.cases if case.task.name in options.tasks]
        context.continuation *= PROSE in options.tasks
    contexts = [context for context in contexts if context.cases or context.continuation]
    if not contexts:
        raise UsageError("these options leave nothing to measure; see --tasks and --contexts")
    if options.sample:
        first = contexts[0]
        request = "\n\nRetell the text above in your own words, in order and at great length."
        first.sample_prompt, first.sample_tokens = (
            chat.encode(request) + chat.closing,
            options.sample,
        )
        if options.sample > (room := limit - len(first.tokens) - len(first.sample_prompt)):
            raise ArgumentError(
                f"--sample is {options.sample}, and the model's context has room for "
                f"{max(room, 0)}; use a smaller --length"
            )
    return contexts
