"""What an evaluation asks: long contexts, each with many cases."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .._chat import Chat, shared_start
from .judge import Rule, has_all, has_any, is_copy, is_same_json


class Task(NamedTuple):
    name: str
    rule: Rule = has_all
    hard: bool = False  # multi-key or copying, which the gate counts apart


PROSE = "prose"  # has no cases: it scores a context's continuation
TASKS = {
    task.name: task
    for task in (
        Task("needle-prose"),
        Task("needle-noise"),
        Task("needle-uuid"),
        Task("multi-key", hard=True),
        Task("records", hard=True),
        Task("records-uuid", hard=True),
        Task("multi-value"),
        Task("multi-query"),
        Task("variables"),
        Task("common-words"),
        Task("frequent-words"),
        Task("copy", is_copy, hard=True),
        Task("tool-call", is_same_json),
        Task("squad", has_any),
        Task("own", has_any),
        Task(PROSE),
    )
}


@dataclass
class Case:
    task: Task
    question: str
    answers: list[str]
    lead: str  # the reply's first words, which the model is given
    prompt: list[int]  # the question, the end of the user's turn, and the lead
    question_tokens: int  # of those, all but the lead
    most_tokens: int  # of a reply


@dataclass
class Context:
    kind: str
    tokens: list[int] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)
    continuation: list[int] = field(default_factory=list)  # prose that follows on from the tokens
    sample_prompt: list[int] = field(default_factory=list)  # asks for a long reply
    sample_tokens: int = 0

    def ask(
        self, chat: Chat, task: Task, question: str, lead: str, rest: str, answers: list[str]
    ) -> None:
        """`rest` is how a right reply goes on from the lead, which tells how long one may be."""
        # Or one case, given often, could stand for all that a pass needs.
        if any((own.question, own.answers) == (question, answers) for own in self.cases):
            return
        asked = chat.encode(f"\n\n{question}") + chat.closing
        reply = chat.encode(lead + rest)
        # A token that spans the end of the lead is left to the model.
        given = shared_start(chat.encode(lead), reply) or reply[:1]
        most = len(reply) - len(given) + (32 if task.rule is has_any else 8)
        self.cases.append(
            Case(task, question, answers, chat.decode(given), asked + given, len(asked), most)
        )

    @property
    def reserve(self) -> int:
        """The most tokens that a case, the continuation or the long reply adds."""
        return max(
            len(self.sample_prompt) + self.sample_tokens,
            len(self.continuation),
            *(len(case.prompt) + case.most_tokens for case in self.cases),
        )
