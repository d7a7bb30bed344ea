"""`ask` with several files and questions, follow-ups, and a cache folder."""

import json
import os
import pty
import shutil
from dataclasses import replace

import pytest
import random_model as models
from conftest import KVSKIM, LETTERS, refusal, run

FIRST, SECOND = "Who wrote these letters, and from which town?", "Where is the ship going to sail?"
# The newest tokens, which a policy keeps exact or scores by, never come from the folder.
COMPUTED = {"dense": 0, "auto": 128, "snapkv,budget=128": 32}


@pytest.fixture
def document(tmp_path):
    path = tmp_path / "letters.txt"
    path.write_text(LETTERS[:1500])
    return path


def reports(result):
    found, rest = [], result.stdout
    while rest:
        report, end = json.JSONDecoder().raw_decode(rest)
        found.append(report)
        rest = rest[end:].lstrip()
    return found


@pytest.fixture
def ask(random_model):
    def call(*options, model=None, **more):
        command = [KVSKIM, "ask", "-m", model or random_model("tiny-text"), "-t", "1", "-n", "24"]
        return reports(run(*command, "--json", *options, **more))

    return call


def outcome(report):
    return report["answer"], report["prompt_tokens"], report["stats"]["sparse_steps"]


@pytest.mark.parametrize("policy", ["dense", "auto", "snapkv,budget=128"])
def test_each_question_gets_the_answer_that_it_would_alone(ask, document, tmp_path, policy):
    options = ["-f", document, "-p", policy]
    alone = [outcome(*ask(*options, question)) for question in (FIRST, SECOND)]
    together = ask(*options, "-q", FIRST, "-q", SECOND, "--cache-dir", tmp_path / "kept")
    (later,) = ask(*options, SECOND, "--cache-dir", tmp_path / "kept")
    assert [*map(outcome, together)] == alone and alone[0] != alone[1]
    assert outcome(later) == alone[1] or policy == "auto", "whose saved reading is packed anew"
    assert together[0]["reused_tokens"] == 0
    assert together[1]["reused_tokens"] > 1400
    assert later["reused_tokens"] > together[1]["reused_tokens"] - 64 - COMPUTED[policy]


@pytest.mark.parametrize("scorer", ["h2o", "expected"])
def test_a_scorer_of_every_query_reads_the_document_for_each_question(ask, document, scorer):
    options = ["-f", document, "-p", f"{scorer},budget=128"]
    second = ask(*options, "-q", FIRST, "-q", SECOND)[1]
    assert outcome(second) == outcome(*ask(*options, SECOND)) and not second["reused_tokens"]


def test_a_hybrid_model_goes_back_to_the_document(ask, document, tmp_path):
    model = tmp_path / "hybrid.gguf"
    models.write(replace(models.SHAPES["tiny-kimi"], vocabulary=260, tokenizer=True), model)
    second = ask("-f", document, "-q", FIRST, "-q", SECOND, model=model)[1]
    assert outcome(second) == outcome(*ask("-f", document, SECOND, model=model))
    assert second["reused_tokens"] > 1400


def test_the_folder_is_private_and_keyed_by_all_that_matters(ask, document, random_model, tmp_path):
    folder, model = tmp_path / "kept", shutil.copy(random_model("tiny-text"), tmp_path / "m.gguf")

    def reuses(*options):
        (report,) = ask("-f", document, "--cache-dir", folder, *options, FIRST, model=model)
        return report["reused_tokens"] > 0

    assert not reuses() and reuses()
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*")))
    assert not reuses("-p", "auto") and not reuses("-p", "pack") and reuses("-p", "pack")
    assert not reuses("--cache-type", "q8_0") and not reuses("--cache-type", "f8_e4m3")
    document.write_text("x" + LETTERS[1:1500])
    assert not reuses()
    with open(model, "r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(b"\0\0\0\x3f")
    assert not reuses() and reuses()


def test_a_reading_under_other_rope_factors_is_not_reused(ask, document, tmp_path):
    model = tmp_path / "long-rope.gguf"
    models.write(replace(models.SHAPES["tiny-text"], long_rope_from=4096), model)
    options = ["-f", document, "--cache-dir", tmp_path / "kept"]
    (short,) = ask(*options, FIRST, model=model)
    long, again = (ask(*options, "-i", model=model, input=FIRST)[0] for _ in range(2))
    assert outcome(long) == outcome(*ask("-f", document, "-i", model=model, input=FIRST))
    assert (
        short["answer"] != long["answer"] and not long["reused_tokens"] and again["reused_tokens"]
    )


def test_a_limit_on_a_files_size_gets_a_message_and_leaves_no_part(
    random_model, document, tmp_path
):
    command = [KVSKIM, "ask", "-m", random_model("tiny-text"), "-f", document, "-n", "4", FIRST]
    result = run("prlimit", "--fsize=50000", *command, "--cache-dir", tmp_path / "kept")
    assert "File too large" in result.stderr and result.stdout == run(*command).stdout
    assert {path.name for path in tmp_path.glob("kept/*/*")} == {"CACHEDIR.TAG", "total"}


def test_a_damaged_or_misplaced_file_is_made_again(ask, document, tmp_path):
    options = ["-f", document, "--cache-dir", tmp_path, FIRST]
    wanted = outcome(*ask(*options))
    (path,), (other,) = tmp_path.glob("*/*-64.kv"), tmp_path.glob("*/*-128.kv")
    whole = path.read_bytes()
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    for contents in (b"", whole[: len(whole) // 2], flipped, other.read_bytes()):
        path.write_bytes(contents)
        (report,) = ask(*options)
        # The document is read again, which mends the chain to the question's two blocks.
        assert outcome(report) == wanted and report["reused_tokens"] <= 128
        assert path.read_bytes() == whole
    assert not (tmp_path / "CACHEDIR.TAG").exists(), "backups must not pass over a user's folder"


def test_standard_input_is_a_file(ask, document):
    wanted = outcome(*ask("-f", document, FIRST))
    for options in (["-f", "-"], []):
        assert outcome(*ask(*options, FIRST, input=document.read_text())) == wanted


def test_several_files_and_a_follow_up_at_a_terminal(ask, model, tmp_path):
    (tmp_path / "keeper.txt").write_text("The lighthouse keeper is called Ottoline.")
    (tmp_path / "boats.txt").write_text("Ottoline owns a red boat. Bertram owns a green boat.")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"What is the lighthouse keeper called?\n\nWhat colour is her boat?\n\x04")
    files = ["-f", "keeper.txt", "-f", "boats.txt"]
    name, colour = ask(*files, model=model, stdin=terminal, cwd=tmp_path, timeout=120)
    os.close(keyboard)
    os.close(terminal)
    assert "Ottoline" in name["answer"] and "red" in colour["answer"].lower()
    assert colour["reused_tokens"] >= name["prompt_tokens"] + name["answer_tokens"] - 1


def test_a_full_conversation_starts_again_from_the_document(random_model, document):
    lines = "".join(
        f"{letter * length}\n" for letter, length in zip("abc", (5000, 5000, 9000), strict=True)
    )
    command = [KVSKIM, "ask", "-m", random_model("tiny-text"), "-f", document, "-n", "2", "-t", "1"]
    result = run(*command, "-i", "--json", input=lines)
    first, second = reports(result)
    assert second["prompt_tokens"] == first["prompt_tokens"] and second["reused_tokens"] > 1400
    assert "earlier questions are left out" in result.stderr and "too long" in result.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-q", "one", "two"], "in quotes"),
        (["-q", "one", "-q", "two", "--compare"], "one question"),
        (["-f", "-", "-f", "-", "one"], "only once"),
        (["--cache-type", "q5_0", "one"], "choose from"),
    ],
)
def test_wrong_usage_exits_with_2(document, options, words):
    assert words in refusal(KVSKIM, "ask", "-m", "none.gguf", "-f", document, *options, status=2)
