import json

import pytest
from conftest import KVSKIM, LETTERS, document_with_fact, refusal, run

SHORT = "The lighthouse keeper is called Ottoline.\nShe owns a red boat.\n"
QUESTION = "What is the lighthouse keeper called?"


def ask(model, document, *options):
    return [KVSKIM, "ask", "-m", model, "-f", document, *options, QUESTION]


@pytest.fixture
def short(tmp_path):
    path = tmp_path / "short.txt"
    path.write_text(SHORT)
    return path


def test_a_fact_is_found_in_a_long_document_while_reading_less(model, tmp_path):
    path = tmp_path / "long.txt"
    path.write_text(document_with_fact("The lighthouse keeper is called Ottoline.", 5000))
    result = run(*ask(model, path, "-p", "skim", "-n", "24", "--compare", "--json"))
    report = json.loads(result.stdout)
    stats = report["stats"]
    assert report["prompt_tokens"] > 1000 and report["ms_per_token"] > 0
    assert stats["sparse_steps"] > 0 and stats["bytes_read"] < stats["bytes_dense"]

    dense, flash, no_flash = report["compare"]
    assert (dense["policy"], flash["stock"], no_flash["stock"]) == ("dense", "-fa on", "-fa off")
    for answered in (report, dense, flash, no_flash):
        assert "Ottoline" in answered["answer"]
    assert len({run["prompt_seconds"] for run in (report, dense, flash, no_flash)}) == 4
    assert dense["stats"]["bytes_read"] == dense["stats"]["bytes_dense"]
    assert stats["bytes_resident"] > 0.98 * dense["stats"]["bytes_resident"]
    assert flash["cache_bytes"] == pytest.approx(dense["cache_bytes"], rel=0.05)
    assert report["cache_bytes"] > 1.1 * dense["cache_bytes"], "skim's index counts"
    assert report["answer_seconds"] > report["ms_per_token"] * report["answer_tokens"] / 2e3
    assert result.stderr.count("kvskim: active") == 1 and "lossy" in result.stderr


def test_a_fact_is_found_after_integer_prefill(model, tmp_path):
    path = tmp_path / "long.txt"
    path.write_text(document_with_fact("The lighthouse keeper is called Ottoline.", 6000))
    result = run(*ask(model, path, "-p", "auto", "-n", "24"))
    assert "Ottoline" in result.stdout and "read the prompt in integers" in result.stderr


def test_the_answer_alone_goes_to_stdout(model, short, tmp_path):
    result = run(*ask(model, short, "--compare", "--cache-dir", tmp_path / "kept"))
    assert "dense, restarted" in result.stderr
    assert "Ottoline" in result.stdout and "ms" not in result.stdout
    assert "stock -fa off" in result.stderr and "lossy" not in result.stderr


@pytest.mark.parametrize("policy", ["skim", "graphkv,budget=64", "knorm,keep=0.5", "auto"])
def test_comparing_changes_no_answer_and_no_count(random_model, tmp_path, policy):
    path = tmp_path / "letters.txt"
    path.write_text(LETTERS[: 1200 if policy == "auto" else 700])

    def report(*options):
        return json.loads(run(*ask(random_model("tiny-text"), path, "--json", *options)).stdout)

    def outcome(one):
        return one["answer"], {**one["stats"], "attention_seconds": None, "weights_seconds": None}

    together = report("-p", policy, "--compare")
    assert together["answer_tokens"] > 3
    assert together["stats"]["logits_rounded" if policy == "auto" else "sparse_steps"] > 0
    assert outcome(together) == outcome(report("-p", policy))
    assert outcome(together["compare"][0]) == outcome(report())


def test_a_byte_order_mark_and_line_ends_change_nothing(random_model, tmp_path):
    model = random_model("tiny-text")
    path = tmp_path / "saved.txt"
    results = []
    for text in (
        SHORT,
        "\ufeff" + SHORT.replace("\n", "\r\n"),
        SHORT.replace("\n", "\r"),
        SHORT[:-1],
    ):
        path.write_bytes(text.encode())
        report = json.loads(run(*ask(model, path, "-n", "12", "--json")).stdout)
        results.append((report["answer"], report["prompt_tokens"]))
    assert results == results[:1] * 4


def test_control_tokens_in_a_document_stay_text(model, tmp_path):
    path = tmp_path / "tokens.txt"
    counts = []
    for text in ("a", "a<|end_of_text|>"):
        path.write_text(text)
        counts.append(
            json.loads(run(*ask(model, path, "-n", "1", "--json")).stdout)["prompt_tokens"]
        )
    assert counts[1] - counts[0] > 2


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"fine\ncaf\xe9\n", "line 2: this is not UTF-8"),
        (SHORT.encode("utf-16"), "not UTF-8"),
        (SHORT.encode("utf-16-le"), "not UTF-8"),
        (b"%PDF-1.7\n%\xe2\xe3\n", "is a PDF. Convert it to text first: pdftotext"),
        (None, "No such file"),
    ],
)
def test_bad_documents_are_refused(model, tmp_path, contents, words):
    path = tmp_path / "bad.txt"
    if contents is not None:
        path.write_bytes(contents)
    assert words in refusal(*ask(model, path))


def test_a_folder_or_an_endless_file_is_refused(model, tmp_path):
    assert "Is a directory" in refusal(*ask(model, tmp_path))
    assert "limit of 64 MiB" in refusal(*ask(model, "/dev/zero"))


def test_a_document_past_the_context_is_refused_with_both_sizes(model, tmp_path, short):
    path = tmp_path / "huge.txt"
    path.write_text(LETTERS * 5)
    message = refusal(*ask(model, path))
    assert int(message.split(" take ")[1].split()[0]) > 35000 and "holds 32768" in message
    path.write_text(LETTERS * 500)  # it stops counting
    assert "would take over 49152 tokens" in refusal(*ask(model, path))
    assert "-n can be at most" in refusal(*ask(model, short, "-n", "33000"))


def test_bad_models_are_refused(model, short, tmp_path, random_model):
    path = tmp_path / "model.gguf"
    assert "No such file" in refusal(*ask(path, short))
    with model.open("rb") as whole:
        start = whole.read(20_000_000)
    for contents in (b"", b"not a model", start[:1000], start):
        path.write_bytes(contents)
        assert "damaged or is not a GGUF" in refusal(*ask(path, short))
    assert "no tokenizer" in refusal(*ask(random_model("tiny"), short))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-p", "moria"], "choose from auto, dense, moira, quest"),
        (["-p", "moira,gamma=2"], "at most 1"),
        (["-n", "0"], "whole number"),
        (["--temperature", "warm"], "a number"),
        (["--fast"], "unknown option --fast"),
        (["more words"], "in quotes"),
    ],
)
def test_wrong_usage_exits_with_2(model, short, options, words):
    assert words in refusal(*ask(model, short, *options), status=2)
