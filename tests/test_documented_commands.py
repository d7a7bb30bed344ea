"""The manual's `kvskim` commands, as a shell reads them, on tiny models."""

import re
import shlex
from dataclasses import replace

import pytest
import random_model as models
from conftest import BUILD, LLAMA, ROOT, complete, run
from kvskim._eval.options import parse
from loopback import serve

TEXT = "".join(page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])


def documented(start):
    lines = re.findall(rf"^    ((?:{start}).*?)(?: +# .*)?$", TEXT, re.MULTILINE)
    assert lines
    return sorted(set(lines))


@pytest.fixture
def shell(tmp_path, archive, random_model, monkeypatch):
    """A user's folder, with the files that the manual names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{BUILD / 'bin'}:{LLAMA}", prepend=":")
    (tmp_path / "PREFIX").symlink_to(BUILD)
    (tmp_path / "model.gguf").symlink_to(random_model("tiny-text"))
    kimi = replace(models.SHAPES["tiny-kimi"], vocabulary=260, tokenizer=True)
    models.write(kimi, tmp_path / "kimi-linear.gguf")
    for name in ("contract", "lease", "annex"):
        (tmp_path / f"{name}.txt").write_text(f"Ada Byron signs the {name}.\n")
    return lambda line: [
        "bash",
        "-c",
        f'exec env {line.replace("/var/tmp", str(archive))} "$@"',
        "",
    ]


@pytest.mark.parametrize("line", documented("kvskim exec|LD_PRELOAD"))
def test_a_server_answers_with_kvskim_active(shell, line):
    with serve(shell(line)) as server:
        assert len(complete(server, 300, 4)) == 4
        assert "kvskim: active" in server.log.read_text()


@pytest.mark.parametrize("line", documented("kvskim ask"))
def test_a_question_is_answered(shell, line):
    short = line.replace("kvskim ask", "kvskim ask -n 4")  # random weights never end a reply
    assert run(*shell(short)).stdout.strip()


@pytest.mark.parametrize("line", documented("kvskim eval"))
def test_an_evaluation_has_options_that_exist(line):
    """To run one takes real weights and up to hours."""
    options = parse(shlex.split(line)[2:])
    assert options.model or options.server


def test_every_make_target_exists():
    targets = set(re.findall(r"(?:^    |`)(?:\w+=\S+ )*make (?:-s )?([a-z-]+)", TEXT, re.MULTILINE))
    assert "run" in targets
    assert targets <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
