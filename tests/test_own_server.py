"""`ask` and `eval` on the user's own server, which is private and never outlives them."""

import json
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from conftest import KVSKIM, LLAMA, ROOT, refusal, run, wait_for

QUESTION = ["-f", ROOT / "LICENSE", "-n", "4", "--json", "What is it?"]


def processes_with(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            words = path.read_bytes().split(b"\0")
        except OSError:  # it has ended
            continue
        found += [words] * any(word in own for own in words)
    return found


def test_conda_forges_server_gives_a_verdict_with_its_own_flags(conda, random_model, tmp_path):
    server = [conda / "llama-server", "-m", random_model("tiny-text"), "-t", "1", "-ctk", "q8_0"]
    server += ["-ctv", "q8_0", "-np", "4", "--port", "1", "--host", "127.0.0.1"]
    options = ["-l", "6144", "--contexts", "1", "--tasks", "prose", "--dir", tmp_path, "--json"]
    options += ["--ladder", "-p", "knorm,budget=16", "--no-timing"]
    report = json.loads(run(KVSKIM, "eval", *options, "--", *server).stdout)
    assert (report["cache_type"], report["threads"]) == ("q8_0", 1)
    assert report["policies"][0]["verdict"] == "fail"
    assert report["stock"]["kl"]["mean"] < 0.01 < report["policies"][0]["kl"]["mean"]
    assert report["commands"][0]["command"].split()[5:] == [str(word) for word in server]


def test_conda_forges_server_answers_one_question_after_another(conda, model):
    questions = [word for _ in range(8) for word in ("-q", "What is it?")]
    line = [
        KVSKIM,
        "ask",
        "-f",
        "-",
        "-n",
        "2",
        *questions,
        "--",
        conda / "llama-server",
        "-m",
        model,
    ]
    answers = run(*line, input="It is a boat.").stdout.splitlines()
    assert answers == answers[:1] * 8 and answers[0]


def test_the_server_in_path_comes_before_the_installed_one(random_model, tmp_path):
    (tmp_path / "llama-server").write_text("#!/bin/sh\necho 'error: this is mine'; exit 3")
    (tmp_path / "llama-server").chmod(0o755)
    line = [KVSKIM, "ask", "-m", random_model("tiny-text"), *QUESTION]
    assert "this is mine" in refusal(*line, env={"PATH": str(tmp_path)})
    assert json.loads(run(*line, env={"PATH": "/none"}).stdout)["answer_tokens"] == 4


@pytest.mark.parametrize("begun", ["", "0.00.068.206 ", "0.00.068.206 I "])
def test_the_cause_is_found_after_part_of_a_line_of_the_servers(random_model, tmp_path, begun):
    server = tmp_path / "llama-server"
    server.write_text(f"#!/bin/sh\necho '{begun}kvskim: the cause'; echo 'E a result'; exit 1")
    server.chmod(0o755)
    message = refusal(KVSKIM, "ask", *QUESTION, "--", server, "-m", random_model("tiny-text"))
    assert message.endswith("did not start: the cause")


def test_a_server_that_cannot_be_used_is_named_with_the_cause(random_model):
    server = [LLAMA / "llama-server", "-m", random_model("tiny-text")]
    for command, words in (
        (["no-such-server"], "no no-such-server in PATH"),
        ([*server, "--fast"], "--fast"),
        ([*server, "-fa", "off"], "flash attention"),
        ([*server, "--api-prefix", "/mine"], "no path prefix"),
        ([*server, "-c", "256"], "context holds 256"),
    ):
        assert words in refusal(KVSKIM, "ask", *QUESTION, "--", *command)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_the_server_is_private_and_ends_with_the_command(random_model, tmp_path_factory, number):
    folder = tmp_path_factory.mktemp("tmp")
    line = ["env", "--default-signal", f"TMPDIR={folder}", KVSKIM, "ask", "-i"]
    line += ["-m", random_model("tiny-text"), "-f", ROOT / "LICENSE"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as command:
        assert any(b"Ask a question" in said for said in command.stderr)
        (address,) = folder.glob("*/*.sock")
        assert address.parent.stat().st_mode & 0o077 == 0
        with socket.socket(socket.AF_UNIX) as stranger:
            stranger.connect(str(address))
            stranger.sendall(b"GET /props HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b" 401 " in stranger.recv(100)
        assert processes_with(bytes(address))
        command.send_signal(number)
        assert b"Traceback" not in command.stderr.read()
    wait_for(lambda: not processes_with(bytes(folder)) and not any(folder.iterdir()))
