"""Users' own questions, in SQuAD's format or as JSON Lines."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._chat import Chat
from ..._errors import ArgumentError
from ..._text import name_of, read_text
from ..cases import TASKS, Context
from .seeded import Seeded

_SQUAD_FORM = "the file must be one object in SQuAD's format"
_CASE_FORM = "each line must be one object with context, question and answers"
_BLANKS = " \t\r\n"


class Question(NamedTuple):
    text: str
    answers: list[str]


def _parse(name: str, line: int, text: str, form: str) -> Any:
    """`text` starts at this line of the file. Keys can be in any case."""
    try:
        return json.loads(
            text, strict=False, object_pairs_hook=lambda pairs: {k.lower(): v for k, v in pairs}
        )
    except json.JSONDecodeError as error:
        near = text[error.pos :][:20].partition("\n")[0]
        cause = f"line {line + error.lineno - 1}: this is not valid JSON near {near!r}"
    except (RecursionError, ValueError):
        cause = f"line {line}: this is nested too deeply, or has too long a number"
    raise ArgumentError(f"{name}, {cause}; {form}")


def _member(holder: Any, key: str) -> Any:
    return holder.get(key) if isinstance(holder, dict) else None


def _text(place: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ArgumentError(
            f"{place}: {name} {'is missing' if value is None else 'must be a string'}"
        )
    if "\0" in value or value != value.encode(errors="ignore").decode():
        raise ArgumentError(f"{place}: {name} cannot hold \\u0000, or half of a surrogate pair")
    if not value.strip(_BLANKS):
        raise ArgumentError(f"{place}: {name} is empty")
    return value.strip(_BLANKS)


def _field(place: str, holder: Any, key: str) -> str:
    return _text(place, f'"{key}"', _member(holder, key))


def _list(place: str, holder: Any, key: str) -> list[Any]:
    if not isinstance(found := _member(holder, key), list):
        raise ArgumentError(f'{place}: "{key}" must be a list')
    return found


def _ask(context: Context, chat: Chat, question: Question) -> None:
    request = f"{question.text}\nGive only the answer, in a few words."
    rest = f" {question.answers[0]}"
    context.ask(chat, TASKS[context.kind], request, "Answer:", rest, question.answers)


def _require_fit(place: str, context: Context, limit: int) -> None:
    if (needed := len(context.tokens) + context.reserve) > limit:
        raise ArgumentError(
            f"{place}: the context, question and answer take {needed} tokens, and the model's "
            f"context holds {limit}"
        )


def _paragraphs(path: str) -> Iterator[tuple[str, list[Question]]]:
    """Questions with no answer are left out."""
    name = name_of(path)
    for i, article in enumerate(_list(name, _parse(name, 1, read_text(path), _SQUAD_FORM), "data")):
        for j, paragraph in enumerate(_list(f"{name}, article {i + 1}", article, "paragraphs")):
            place = f"{name}, article {i + 1}, paragraph {j + 1}"
            text, questions = _field(place, paragraph, "context"), []
            for entry in _list(place, paragraph, "qas"):
                if answers := [
                    _field(place, own, "text") for own in _list(place, entry, "answers")
                ]:
                    questions.append(Question(_field(place, entry, "question"), answers))
            yield text, questions


def squad_contexts(
    chat: Chat, limit: int, path: str, length: int, count: int, random: Seeded
) -> list[Context]:
    paragraphs, contexts = random.shuffled(list(_paragraphs(path))), list[Context]()
    while paragraphs and len(contexts) < count:
        context = Context("squad", chat.opening + chat.encode("Read the passages below."))
        questions: list[Question] = []
        while paragraphs:
            text, own = paragraphs.pop()
            tokens = chat.encode(f"\n\n{text}")
            if len(context.tokens) + len(tokens) <= length - 192:  # with room for a question
                context.tokens += tokens
                questions += own
            elif len(context.tokens) > length // 2:
                break
        # A longer context takes longer to read, so it should yield more.
        for question in random.shuffled(questions)[: 40 * max(length // 8192, 1)]:
            _ask(context, chat, question)
        _require_fit(name_of(path), context, limit)
        contexts.append(context)
    if not any(context.cases for context in contexts):
        raise ArgumentError(
            f"{name_of(path)} has no answered question on a paragraph that fits in {length} tokens"
        )
    return contexts


def own_contexts(chat: Chat, limit: int, path: str) -> list[Context]:
    contexts: dict[str, Context] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip(_BLANKS):
            continue
        place = f"{name_of(path)}, line {number}"
        case = _parse(name_of(path), number, line, _CASE_FORM)
        if not isinstance(case, dict):
            raise ArgumentError(f"{place}: {_CASE_FORM}")
        text, question = _field(place, case, "context"), _field(place, case, "question")
        answers = [_text(place, "an answer", own) for own in _list(place, case, "answers")]
        if not answers:
            raise ArgumentError(f'{place}: "answers" must be a list of one or more strings')
        if text not in contexts:
            chat.refuse_endless(text, place, limit)
            contexts[text] = Context("own", chat.opening + chat.encode(text))
        _ask(contexts[text], chat, Question(question, answers))
        _require_fit(place, contexts[text], limit)
    return list(contexts.values())
