"""llama-server under `kvskim exec`, on real weights."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import KVSKIM, LLAMA, document_with_fact
from llama_server import serve

NAMES = ["Ottoline", "Barnaby", "Clementine", "Horatio"]


@pytest.fixture
def stats_path(tmp_path):
    return tmp_path / "stats.json"


@pytest.fixture
def start(model, stats_path, monkeypatch):
    monkeypatch.setenv("KVSKIM_CHECK_INDEX", "1")
    under_kvskim = [KVSKIM, "exec", "-p", "moira", "--stats", stats_path, "--"]
    return lambda *options: serve([*under_kvskim, LLAMA / "llama-server", "-m", model, *options])


def ask_name(server, name, **options):
    document = document_with_fact(f"The lighthouse keeper is called {name}.", 4500)
    question = f"{document}\n\nWhat is the lighthouse keeper called?"
    return server.chat([{"role": "user", "content": question}], **{"max_tokens": 24, **options})


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def test_a_chat_completion_runs_sparse_steps(start, stats_path):
    with start() as server:
        assert "Ottoline" in text_of(ask_name(server, "Ottoline"))
        deadline = time.monotonic() + 20
        while not json.loads(stats_path.read_text())["sparse_steps"]:
            assert time.monotonic() < deadline, "the file is rewritten while the server runs"
            time.sleep(0.2)
        assert server.log.read_text().count("kvskim: active") == 1
    stats = json.loads(stats_path.read_text())
    assert server.process.returncode == 0
    assert stats["bytes_read"] < stats["bytes_dense"] and stats["forwarded_nodes"] == 0


def test_four_concurrent_requests_go_sparse_and_see_only_their_own_rows(start, stats_path):
    with start() as server, ThreadPoolExecutor(4) as pool:
        replies = list(
            pool.map(lambda name: ask_name(server, name, max_tokens=48, ignore_eos=True), NAMES)
        )
    for name, reply in zip(NAMES, replies, strict=True):
        assert [other for other in NAMES if other in text_of(reply)] == [name]

    stats = json.loads(stats_path.read_text())
    layers, row_bytes = 28, 4 * 2 * 64 * 2
    assert 4 * 47 * layers <= stats["decode_steps"] <= 4 * 49 * layers
    assert stats["sparse_steps"] > 0.7 * stats["decode_steps"]
    longest = max(reply["usage"]["total_tokens"] for reply in replies)
    assert stats["bytes_dense"] <= stats["decode_steps"] * longest * row_bytes


def test_a_restored_slot_answers_from_its_own_document(start, tmp_path):
    with start("--slot-save-path", tmp_path, "--cache-ram", "0") as server:
        ask_name(server, "Ottoline", id_slot=0)
        server.request("/slots/0?action=save", {"filename": "first"})
        assert "Barnaby" in text_of(ask_name(server, "Barnaby", id_slot=0))
        server.request("/slots/0?action=restore", {"filename": "first"})
        reply = ask_name(server, "Ottoline", id_slot=0)
    assert "Ottoline" in text_of(reply) and reply["timings"]["prompt_n"] < 10


def test_generation_goes_on_through_a_context_shift(start, stats_path):
    with start("-c", "1280", "-np", "1", "--context-shift") as server:
        reply = ask_name(server, "Ottoline", max_tokens=250, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 250 and reply["usage"]["total_tokens"] > 1280
    assert json.loads(stats_path.read_text())["sparse_steps"] > 0
