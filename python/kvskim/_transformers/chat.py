"""Text to tokens and back, in the model's chat format."""

from datetime import datetime
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .._errors import ArgumentError

_MESSAGE = "KVSKIM-MESSAGE"
_DATE = datetime(2026, 1, 15, 12)  # for templates that tell it, so that a run can be repeated


def vocabulary_of(model: PreTrainedModel) -> int:
    """By the weights, which an adapter's embedding has too."""
    embedding: Any = model.get_input_embeddings()
    return len(embedding.weight)


class Chat:
    """`opening` comes before a user's first message, and `closing` between it and the reply. A
    base model has no template, and gets `plain_closing`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, plain_closing: str) -> None:
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise ArgumentError(f"the tokenizer is a {type(tokenizer).__name__}, not transformers'")
        self._tokenizer = tokenizer
        self._anchor = self.encode("a")
        if not tokenizer.chat_template:
            whole = tokenizer.encode("a")
            self.opening = whole[: whole.index(self._anchor[0])]
            self.closing = self.encode(plain_closing)
            return
        framed = tokenizer.apply_chat_template(
            [{"role": "user", "content": _MESSAGE}],
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=False,
            strftime_now=_DATE.strftime,
        )
        parts = str(framed).split(_MESSAGE)
        if len(parts) != 2:
            raise ArgumentError("the chat template does not write the user's message just once")
        self.opening, self.closing = (
            tokenizer.encode(part, add_special_tokens=False) for part in parts
        )

    def encode(self, text: str) -> list[int]:
        """Users' text stays text: a control token's name in it is spelled out."""
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return ids

    def decode(self, ids: list[int]) -> str:
        """As they read within a text. At its start, some tokenizers would drop a space."""
        before, whole = (
            self._tokenizer.decode(
                own, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for own in (self._anchor, self._anchor + ids)
        )
        return str(whole)[len(before) :]
