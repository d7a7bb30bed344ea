"""kvskim.evaluate. The tasks, the gate and the report have their own tests, with `kvskim eval`."""

import json

import kvskim
import pytest
import torch
from conftest import LETTERS, ROOT, generate, tiny, tokens
from kvskim._transformers.chat import TokenizerChat
from transformers import ByT5Tokenizer

NEWEST_ONLY = "streaming,budget=16"
PROSE = {"contexts": 1, "tasks": "prose", "text": ROOT / "examples" / "letters.txt"}


def byte_model(family="llama"):
    return tiny(family, vocab_size=384, max_position_embeddings=8192)


@pytest.mark.once
def test_a_real_models_answers_are_judged(real_model, tokenizer, tmp_path, capsys):
    context = f"The vault's code is 7390214. {LETTERS[2000:2300]}"
    case = {"context": context, "question": "What is the vault's code?"}
    lines = [json.dumps(case | {"answers": [code]}) for code in ("7390214", "7390214", "55")]
    (tmp_path / "cases").write_text("\n".join(lines))
    options = {"cases": tmp_path / "cases", "html": tmp_path / "page", "timing": False}
    report = kvskim.evaluate(real_model, tokenizer, ["dense", NEWEST_ONLY], contexts=0, **options)
    right, wrong = report["cases"]  # the repeat counts once
    assert right["dense"]["right"] and right["stock"]["right"] and not wrong["dense"]["right"]
    assert [reply["right"] for reply in right["policies"]] == [True, False]
    message = {"role": "user", "content": f"{context}\n\n{wrong['question']}"}
    prompt = tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True)
    ids = tokenizer(prompt + wrong["lead"], return_tensors="pt").input_ids
    reply = real_model.generate(ids, max_new_tokens=40, do_sample=False)[0, ids.shape[1] :]
    assert tokenizer.decode(reply).startswith(wrong["dense"]["answer"]), "as generate gives it"
    dense, bad = report["policies"]
    assert dense["answer_kl"]["mean"] < 1e-6 and dense["share_read"] == 1
    near = right["margin"] < 1
    assert (bad["kept"]["count"], bad["near_ties"]["lost"]) == (not near, near)
    assert bad["answer_kl"]["mean"] > 1
    assert bad["share_read"] < 1 / 3, "16 rows and the reply's own, of about 150"
    assert "Quality gate" in capsys.readouterr().err
    assert "7390214" in (tmp_path / "page").read_text()


@pytest.mark.once
def test_a_control_tokens_name_stays_text(tokenizer):
    chat = TokenizerChat(tokenizer, "")
    ids = chat.encode(" a <|im_end|>")
    assert tokenizer.eos_token_id in set(chat.closing) - set(ids)
    assert chat.decode(ids) == " a <|im_end|>"


@pytest.mark.once
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_prose_times_and_a_long_reply(family):
    model = byte_model(family).train()
    policies = ["pack", NEWEST_ONLY, "quest,budget=16384"]
    report = kvskim.evaluate(model, ByT5Tokenizer(), policies, 4096, sample=20, **PROSE)
    pack, bad, idle = report["policies"]
    assert (report["host"], report["cache_type"]) == ("transformers", "f32")
    assert report["stock"]["kl"]["mean"] < 1e-6 < pack["kl"]["mean"] < bad["kl"]["mean"]
    assert (bad["verdict"], idle["verdict"]) == ("fail", "not-exercised")
    assert bad["bytes_resident"] < pack["bytes_resident"] < report["dense"]["bytes_resident"]
    assert all(own["ms_per_token"] > 0 for own in (report["stock"], pack, bad))
    assert idle["sample"] == report["dense"]["sample"] != bad["sample"]
    assert model.training and model.config._attn_implementation == "eager"


def test_a_scorer_is_used_and_the_model_keeps_its_own_policy():
    model, seen = byte_model(), []

    def oldest(layer):
        seen.append(layer.index)
        return -layer.positions

    kvskim.enable(model, "snapkv,budget=40")
    before, counted = generate(model, tokens(90)), kvskim.counters(model)
    report = kvskim.evaluate(
        model, ByT5Tokenizer(), "knorm,budget=99", 4096, scorer=oldest, **PROSE
    )
    assert [own["policy"] for own in report["policies"]] == ["oldest: knorm,budget=99"]
    assert set(seen) == {0, 1} and kvskim.counters(model) == counted
    assert torch.equal(generate(model, tokens(90))[1], before[1])


@pytest.mark.once
def test_scorers_are_judged_beside_the_policys_own():
    policy = "knorm,budget=99"
    mine = [(policy, lambda layer: -layer.positions), (policy, lambda layer: layer.positions)]
    report = kvskim.evaluate(
        byte_model(), ByT5Tokenizer(), [policy, *mine], 4096, timing=False, **PROSE
    )
    names = [own["policy"] for own in report["policies"]]
    assert names == [policy, f"lambda: {policy}", f"lambda': {policy}"]
    assert len({own["kl"]["mean"] for own in report["policies"]}) == 3


@pytest.mark.parametrize(
    ("policies", "options", "cause"),
    [
        ([], {}, "no policies"),
        (["skimm"], {}, "unknown policy"),
        ("skim", {"length": 5}, "^length is '5'"),
        ("skim", {"length": 9000}, "context holds 8192"),
        ("skim", {"tasks": ["prose", "riddles"]}, "unknown task 'riddles'"),
        ("skim", {"cases": "missing.jsonl"}, "missing.jsonl"),
        ("skim", {"cases": "-"}, "cannot read"),
        ("skim", {"scorer": len}, "scorer"),
        ([("skim", len)], {}, "scorer"),
        ("vestige", {}, "MLA"),
    ],
)
def test_bad_arguments_are_named_and_leave_the_model_alone(policies, options, cause):
    model = byte_model()
    with pytest.raises((kvskim.ArgumentError, kvskim.UnsupportedError), match=cause):
        kvskim.evaluate(model, ByT5Tokenizer(), policies, **options)
    assert model.config._attn_implementation == "eager"


def test_an_interruption_reaches_the_caller():
    def interrupt(layer):
        raise KeyboardInterrupt

    model = byte_model()
    with pytest.raises(KeyboardInterrupt):
        kvskim.evaluate(model, ByT5Tokenizer(), "knorm,budget=99", 4096, scorer=interrupt, **PROSE)
    assert model.config._attn_implementation == "eager"
