"""Whether a reply is right, as soon as that can be told."""

import json
import re
from collections.abc import Callable
from unicodedata import normalize

# A rule gets the answers, the reply's given start, the rest of it, and whether it has ended.
# None is not yet decided.
Rule = Callable[[list[str], str, str, bool], bool | None]

# Latin to Sinhala; Georgian; Ethiopic; more Latin and Greek. Scripts that put no spaces round a
# word, such as Chinese and Thai, give no way to tell where one ends.
_SPACED = r"[\0-\u0dff\u10a0-\u10ff\u1200-\u139f\u1e00-\u1fff]"
_MARKS = r"[\u0300-\u036f\u0900-\u0903\u093a-\u094f]"  # accents, and Devanagari's vowel signs
_IN_WORD = rf"(?:(?={_SPACED})[^\W_]|{_MARKS})"
# Between two digits, as in 1,250, 2.5, 1/2, 12:30 and 3-5: also dashes and unbreakable spaces.
_JOINS = r"[-.,/:'\u2013\u2212\u00a0\u2009\u202f]"
_SIGN = r"[-.\u2212]"  # or a bare point, which is part of a number too, unless it ends a word


def _holds_whole(reply: str, answer: str, ended: bool) -> bool:
    reply, answer = normalize("NFC", reply), normalize("NFC", answer)
    before = rf"(?<!{_IN_WORD})" if re.match(_IN_WORD, answer) else ""
    after = rf"(?!{_IN_WORD})" if re.match(_IN_WORD, answer[-1]) else ""
    if answer[0] in "0123456789":
        before += rf"(?<![0-9]{_JOINS})(?<!(?<![^\W_]){_SIGN})"
    if answer[-1] in "0123456789":
        after += rf"(?!{_JOINS}[0-9])" + ("" if ended else rf"(?!{_JOINS}\Z)")
    pattern = rf"{before}(?ai:{re.escape(answer)}){after}" + ("" if ended else r"(?!\Z)")
    return bool(re.search(pattern, reply))


def has_all(answers: list[str], lead: str, reply: str, ended: bool) -> bool | None:
    return all(_holds_whole(reply, answer, ended) for answer in answers) or None


def has_any(answers: list[str], lead: str, reply: str, ended: bool) -> bool | None:
    return any(_holds_whole(reply, answer, ended) for answer in answers) or None


def is_copy(answers: list[str], lead: str, reply: str, ended: bool) -> bool | None:
    whole = (lead + reply).lstrip(" ")  # some tokenizers put a space before the lead
    return (
        None
        if answers[0].startswith(whole) and whole != answers[0]
        else whole.startswith(answers[0])
    )


def is_same_json(answers: list[str], lead: str, reply: str, ended: bool) -> bool | None:
    try:
        given, _ = json.JSONDecoder().raw_decode((lead + reply).lstrip())
    except ValueError:
        return None
    return bool(given == json.loads(answers[0]))


def judge(rule: Rule, answers: list[str], lead: str, reply: str, ended: bool) -> bool | None:
    verdict = rule(answers, lead, reply.rstrip("\ufffd"), ended)  # it may stop within a character
    return bool(verdict) if ended else verdict
