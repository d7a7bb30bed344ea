"""Text to tokens and back, in the model's chat format."""

from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .._chat import DATE, MESSAGE, Chat, around_message
from .._errors import ArgumentError


def type_name(dtype: str) -> str:
    """As llama.cpp would spell it: f32, bf16."""
    return dtype.removeprefix("torch.").replace("loat", "")


def vocabulary_of(model: PreTrainedModel) -> int:
    """By the weights, which an adapter's embedding has too."""
    embedding: Any = model.get_input_embeddings()
    return len(embedding.weight)


class TokenizerChat(Chat):
    """A base model has no template, and gets `plain_closing`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, plain_closing: str) -> None:
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise ArgumentError(f"the tokenizer is a {type(tokenizer).__name__}, not transformers'")
        self._tokenizer = tokenizer
        self.ends = {tokenizer.eos_token_id} - {None}  # of a reply
        self._anchor = self.encode("a")
        if not tokenizer.chat_template:
            whole = tokenizer.encode("a")
            self.opening = whole[: whole.index(self._anchor[0])]
            self.closing = self.encode(plain_closing)
            return
        framed = tokenizer.apply_chat_template(
            [{"role": "user", "content": MESSAGE}],
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=False,
            strftime_now=DATE.strftime,
        )
        self.opening, self.closing = (
            tokenizer.encode(part, add_special_tokens=False) for part in around_message(str(framed))
        )

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return ids

    def decode(self, ids: list[int]) -> str:
        """At the start of a text, some tokenizers would drop a space."""
        before, whole = (
            self._tokenizer.decode(
                own, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for own in (self._anchor, self._anchor + ids)
        )
        return str(whole)[len(before) :]
