"""The tokenizer and the chat template of a llama-server."""

from datetime import datetime

from .._chat import DATE, MESSAGE, Chat, around_message
from .._errors import ArgumentError, ServerError
from .llama import LlamaServer

_REPLY = "KVSKIM-REPLY"
# How the template begins that llama.cpp gives a model which has none.
_STAND_IN = "{%- for message in messages -%}\n  {{- '<|im_start|>' + message.role + '\n' + message"
_DATE_FORMS = ("%d %b %Y", "%d %B %Y", "%B %d, %Y", "%b %d %Y", "%Y-%m-%d")


class LlamaChat(Chat):
    """`server` can be replaced by another with the same model. A base model, which has no
    template, simply continues the text."""

    def __init__(self, server: LlamaServer, fixed_date: bool = False) -> None:
        self.server = server
        template = server.properties["chat_template"]
        self._templated = bool(template) and not template.startswith(_STAND_IN)
        framed = self._render(MESSAGE) if self._templated else f"{MESSAGE}\nAnswer:"
        for form in _DATE_FORMS if fixed_date else ():
            framed = framed.replace(datetime.now().strftime(form), DATE.strftime(form))
        self.opening, self.closing = map(self._markup, around_message(framed))
        plain, whole = self.encode("a"), self._tokenize("a", add_special=True)
        start = whole[: whole.index(plain[0])]
        if self.opening[: len(start)] != start:
            self.opening = start + self.opening

    def _render(self, *turns: str) -> str:
        roles = ("user", "assistant")
        body = {
            "messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)],
            "chat_template_kwargs": {"enable_thinking": False},
        }
        try:
            return str(self.server.call("/apply-template", body)["prompt"])
        except ServerError as error:
            raise ArgumentError(f"the chat template failed: {error}") from None

    def _tokenize(self, text: str, **options: bool) -> list[int]:
        return list(self.server.call("/tokenize", {"content": text, **options})["tokens"])

    def _markup(self, text: str) -> list[int]:
        return self._tokenize(text, parse_special=True)

    def encode(self, text: str) -> list[int]:
        return self._tokenize(text, parse_special=False)

    def decode(self, ids: list[int]) -> str:
        return str(self.server.call("/detokenize", {"tokens": ids})["content"])

    def between_turns(self) -> list[int]:
        """What comes after a reply, and before the user's next message."""
        if not self._templated:
            return self.encode("\n\n")
        before, _ = around_message(self._render("Hello", _REPLY, MESSAGE))
        if _REPLY not in before:
            raise ArgumentError("the chat template has no place for follow-up questions")
        return self._markup(before.partition(_REPLY)[2])
