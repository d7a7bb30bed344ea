"""A model's tokenizer and chat format, whichever host has them."""

from abc import ABC, abstractmethod
from datetime import datetime
from itertools import takewhile

from ._errors import ArgumentError

# Stands for the user's message while a template is applied, so that the two are tokenised apart.
MESSAGE = "KVSKIM-MESSAGE"
DATE = datetime(2026, 1, 15, 12)  # for templates that tell it, so that a run can be repeated


def shared_start(*lists: list[int]) -> list[int]:
    return [
        same[0] for same in takewhile(lambda own: len(set(own)) == 1, zip(*lists, strict=False))
    ]


def around_message(framed: str) -> list[str]:
    parts = framed.split(MESSAGE)
    if len(parts) != 2:
        raise ArgumentError("the chat template does not write the user's message just once")
    return parts


class Chat(ABC):
    opening: list[int]  # comes before a user's first message
    closing: list[int]  # comes between a message and its reply

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Users' text stays text: a control token's name in it is spelled out."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """As they read within a text."""

    def refuse_endless(self, text: str, name: str, limit: int) -> None:
        """Stops counting soon after the limit, where tokenising it all could take minutes."""
        piece, most = 1 << 16, limit * 3 // 2  # the margin covers the tokens that the cuts add
        if len(text) < 4 * most:
            return
        tokens = 0
        for start in range(0, len(text) - piece, piece):
            tokens += len(self.encode(text[start : start + piece]))
            if tokens > most:
                raise ArgumentError(
                    f"{name} would take over {most} tokens, and the model's context holds {limit}"
                )
