"""A context in the making: text planted at seeded depths, in filler that is cut to fit."""

from ..._chat import Chat
from ..._errors import ArgumentError
from ..cases import TASKS, Context, Task
from .seeded import Seeded

BYTES_PER_TOKEN = 8  # more than any text has
_DEPTHS = 1 << 20


def next_boundary(text: bytes, at: int, separator: bytes) -> int:
    """The first place from `at` on that follows a separator, or if none is near, a character."""
    if (found := text.find(separator, at, at + 4096)) >= 0:
        return found + len(separator)
    while at < len(text) and text[at] & 0xC0 == 0x80:
        at += 1
    return at


class Haystack:
    def __init__(self, chat: Chat, kind: str, length: int, random: Seeded, prose: str) -> None:
        self.chat, self.length, self.random, self.prose = chat, length, random, prose
        self.context = Context(kind)
        self.opening = ""  # comes first, whole
        self.separator = ". "  # the filler is cut, and text planted, only after one
        self._filler = bytearray()  # its end is used, as much as fits
        self._planted: list[tuple[int, str]] = []

    @property
    def wants_filler(self) -> bool:
        return len(self._filler) < self.length * BYTES_PER_TOKEN

    def fill(self, text: str) -> None:
        self._filler += text.encode()

    def share(self, most: int) -> int:
        """How many of something to plant, given the number for a context with ample room."""
        return min(most, (most * self.length - 1) // 4096 + 1)

    def plant(self, text: str, part: int = 0, parts: int = 1) -> None:
        """Of `parts` texts, one with a lower `part` comes earlier."""
        span = _DEPTHS // parts
        self._planted.append((part * span + self.random.below(span), text))

    def ask(
        self, question: str, lead: str, answers: list[str], rest: str = "", task: str = ""
    ) -> None:
        """A reply is given its `lead`, and must then hold every answer. `rest` is a right way to
        go on, if that is more than the answers."""
        kind = TASKS[task] if task else Task(self.context.kind)
        self.context.ask(self.chat, kind, question, lead, rest or f" {' '.join(answers)}", answers)

    def _tokens(self, filler_bytes: int) -> list[int]:
        filler, separator = bytes(self._filler), self.separator.encode()
        written = start = next_boundary(filler, len(filler) - filler_bytes, separator)
        text = self.opening
        for depth, planted in sorted(self._planted, key=lambda own: own[0]):
            at = start + (len(filler) - start) * depth // _DEPTHS
            place = written if at <= written else next_boundary(filler, at, separator)
            text += filler[written:place].decode() + planted
            written = place
        return self.chat.opening + self.chat.encode(
            (text + filler[written:].decode()).rstrip(" \n")
        )

    def close(self) -> Context:
        while self.wants_filler:
            self.fill(f"{self.prose}\n")
        room, bare = self.length - self.context.reserve, len(self._tokens(0))
        if bare > room:
            raise ArgumentError(
                f"the {self.context.kind} tasks do not fit in {self.length} tokens of this model; "
                "use a larger --length"
            )
        size, margin = len(self._filler), 4
        while len(tokens := self._tokens(size)) > room:
            size = max(size * (room - bare - margin) // (len(tokens) - bare), 0)
            margin *= 2
        self.context.tokens = tokens
        return self.context
