"""The examples of docs/transformers.md and docs/library.md, as they stand there."""

import copy
import re
from functools import partial

import kvskim
import pytest
import torch
from conftest import LETTERS, ROOT, feed, tiny
from transformers import ByT5Tokenizer, DynamicCache


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


FIRST, BLOCK, JUDGING, REUSING, SAVING, SCORER = examples("transformers.md")
FACTS = {"vault's code": "7390214", "ship's name": "Petrel"}
pytestmark = pytest.mark.once


def test_each_question_on_a_reused_cache_is_answered(real_model, tokenizer, tmp_path, monkeypatch):
    facts = " ".join(f"The {name} is {value}." for name, value in FACTS.items())
    message = {
        "role": "user",
        "content": f"{LETTERS[:1500]}\n\n{facts}\n\n{LETTERS[1500:3000]}\n\n@@",
    }
    prompt = tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True)
    document, closing = prompt.split("@@")
    texts = [document, *(f"What is the {name}?{closing}The {name} is" for name in FACTS)]
    ids, *questions = (tokenizer(text, return_tensors="pt").input_ids for text in texts)
    names = {"model": real_model, "tokenizer": tokenizer, "questions": questions}
    names |= {"copy": copy, "torch": torch, "DynamicCache": DynamicCache}
    names |= {"ids": ids[:, :200], "document_ids": ids}
    exec(FIRST + BLOCK + REUSING, names)
    for answer, value in zip(names["answers"], FACTS.values(), strict=True):
        assert value in answer
    assert kvskim.counters(real_model)["sparse_steps"]
    monkeypatch.chdir(tmp_path)
    original = names["context"]
    exec(SAVING, names)
    assert names["context"] is not original
    assert torch.equal(
        *(feed(real_model, questions[0], own) for own in (original, names["context"]))
    )
    exec(SCORER, names)
    real_model.generate(ids, max_new_tokens=2)
    assert kvskim.counters(real_model)["evictions"]


def test_the_evaluation_is_long_enough_for_its_policies_steps(monkeypatch):
    def on_less_prose(evaluate, *arguments, contexts, **options):
        text = ROOT / "examples" / "letters.txt"
        return evaluate(*arguments, contexts=1, tasks="prose", text=text, timing=False, **options)

    monkeypatch.setattr(kvskim, "evaluate", partial(on_less_prose, kvskim.evaluate))
    model = tiny(vocab_size=384, max_position_embeddings=16384)
    names = {"kvskim": kvskim, "model": model, "tokenizer": ByT5Tokenizer()}
    exec(JUDGING, names)
    assert all(own["stats"]["sparse_steps"] for own in names["report"]["policies"])


def test_a_store_attends_as_the_plain_call_does():
    (example,) = examples("library.md")
    queries, keys, values = torch.randn(3, 2, 600, 64, generator=torch.Generator().manual_seed(0))
    names = {"queries": queries, "keys": keys, "values": values}
    exec(example, names)
    torch.testing.assert_close(names["out"], kvskim.attend(queries, keys, values))
