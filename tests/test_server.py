"""llama-server under `kvskim exec`, on real weights."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import KVSKIM, LLAMA, document_with_fact, refusal, wait_for
from loopback import serve

NAMES = ["Ottoline", "Barnaby", "Clementine", "Horatio"]


@pytest.fixture
def stats_path(tmp_path):
    return tmp_path / "stats.json"


@pytest.fixture
def start(model, stats_path, monkeypatch):
    monkeypatch.setenv("KVSKIM_CHECK_INDEX", "1")

    def start_server(*options, policy="moira"):
        under_kvskim = [KVSKIM, "exec", "-p", policy, "--stats", stats_path, "--"]
        return serve([*under_kvskim, LLAMA / "llama-server", "-m", model, *options])

    return start_server


def ask_name(server, name, characters=2400, **options):
    document = document_with_fact(f"The lighthouse keeper is called {name}.", characters)
    question = f"{document}\n\nWhat is the lighthouse keeper called?"
    return server.chat([{"role": "user", "content": question}], **{"max_tokens": 24, **options})


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def test_a_chat_completion_runs_sparse_steps(start, stats_path):
    with start() as server:
        assert "Ottoline" in text_of(ask_name(server, "Ottoline", 4500))
        wait_for(lambda: json.loads(stats_path.read_text())["sparse_steps"])
        assert server.log.read_text().count("kvskim: active") == 1
    stats = json.loads(stats_path.read_text())
    assert server.process.returncode == 0
    assert stats["bytes_read"] < stats["bytes_dense"] and stats["forwarded_nodes"] == 0


def test_four_concurrent_requests_go_sparse_and_see_only_their_own_rows(start, stats_path):
    with start(policy="skim") as server, ThreadPoolExecutor(4) as pool:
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


@pytest.mark.parametrize("policy", ["moira", "skim,certify=0.05"])
def test_a_restored_slot_answers_from_its_own_document(start, stats_path, tmp_path, policy):
    with start("--slot-save-path", tmp_path, "--cache-ram", "0", policy=policy) as server:
        ask_name(server, "Ottoline", id_slot=0)
        server.request("/slots/0?action=save", {"filename": "first"})
        assert "Barnaby" in text_of(ask_name(server, "Barnaby", id_slot=0))
        server.request("/slots/0?action=restore", {"filename": "first"})
        reply = ask_name(server, "Ottoline", id_slot=0)
    assert "Ottoline" in text_of(reply) and reply["timings"]["prompt_n"] < 10
    bound = json.loads(stats_path.read_text())["certified_bound"]
    assert bound == 0 if policy == "moira" else 0 < bound <= 0.05


@pytest.mark.parametrize("policy", ["moira", "pack"])
def test_generation_goes_on_through_a_context_shift(start, stats_path, policy):
    with start("-c", "768", "-np", "1", "--context-shift", policy=policy) as server:
        reply = ask_name(server, "Ottoline", max_tokens=250, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 250 and reply["usage"]["total_tokens"] > 768
    assert json.loads(stats_path.read_text())["sparse_steps"] > 0


def test_eviction_frees_memory_and_the_next_question_still_sees_every_row(
    start, stats_path, archive, tmp_path
):
    facts = "The lighthouse keeper is called Ottoline. The vault's code is 48213."
    document = document_with_fact(facts, 9000)

    def ask(server, question):
        messages = [{"role": "user", "content": f"{document}\n\n{question}"}]
        return server.chat(messages, max_tokens=24, ignore_eos=True, id_slot=0)

    options = ["-c", "4096", "--slot-save-path", tmp_path]
    with start(*options, policy=f"graphkv,budget=256,archive={archive}") as server:
        reply = ask(server, "What is the lighthouse keeper called?")
        assert "Ottoline" in text_of(reply)
        cache_bytes = reply["usage"]["total_tokens"] * 28 * 1024
        evicted = server.memory().resident
        server.request("/slots/0?action=save", {"filename": "all"})
        assert server.memory().resident > evicted + 0.9 * cache_bytes, "saving reads it back"
        server.request("/slots/0?action=erase", {})
        server.request("/slots/0?action=restore", {"filename": "all"})
        reply = ask(server, "What is the vault's code?")
        assert "48213" in text_of(reply) and reply["timings"]["prompt_n"] < 30
        assert not any(archive.iterdir())
    stats = json.loads(stats_path.read_text())
    assert stats["bytes_archived"] > 0.95 * cache_bytes > 2 * stats["bytes_resident"]
    assert stats["evictions"] == 2 * 28 and stats["sparse_steps"] >= 2 * 23 * 28


def test_pack_frees_memory_and_trades_slot_files_with_stock(start, model, tmp_path):
    options = ["-c", "4096", "--slot-save-path", tmp_path, "--cache-ram", "0"]

    def ask(server):
        reply = ask_name(server, "Ottoline", 9000, id_slot=0)
        assert "Ottoline" in text_of(reply)
        return reply

    def ask_restored(server, filename):
        server.request("/slots/0?action=restore", {"filename": filename})
        assert ask(server)["timings"]["prompt_n"] < 10

    with start(*options, policy="pack") as server:
        cache_bytes = ask(server)["usage"]["total_tokens"] * 28 * 1024
        packed = server.memory().resident
        server.request("/slots/0?action=save", {"filename": "packed"})
        with serve([LLAMA / "llama-server", "-m", model, *options]) as stock:
            ask_restored(stock, "packed")
            stock.request("/slots/0?action=save", {"filename": "stock"})
        server.request("/slots/0?action=restore", {"filename": "stock"})
        assert server.memory().resident < packed + 0.2 * cache_bytes, "they get their codes again"
        ask_restored(server, "stock")
        assert server.memory().resident < packed + 0.1 * cache_bytes


def test_the_prompt_cache_holds_packed_rows(start):
    def ask(server, name):
        document = f"This is a letter from {name}.\n\n{document_with_fact('', 9000)}"
        question = [{"role": "user", "content": f"{document}\n\nWho is this letter from?"}]
        return server.chat(question, max_tokens=8)

    with start("-c", "4096", "-np", "1", policy="pack") as server:
        first = ask(server, "Ottoline")
        one = server.memory().resident
        ask(server, "Barnaby")
        cache_bytes = first["usage"]["total_tokens"] * 28 * 1024
        assert 0.3 * cache_bytes < server.memory().resident - one < 0.55 * cache_bytes
        again = ask(server, "Ottoline")
    assert again["timings"]["prompt_n"] < 10 and text_of(again) == text_of(first)


def test_pack_serves_several_slots(start, stats_path):
    with start("-np", "2", "-kvu", policy="pack") as server, ThreadPoolExecutor(2) as pool:
        for names in (NAMES[:2], NAMES[2:], NAMES[:2]):
            replies = list(pool.map(lambda name: ask_name(server, name), names))
            for name, reply in zip(names, replies, strict=True):
                assert [other for other in NAMES if other in text_of(reply)] == [name]
    stats = json.loads(stats_path.read_text())
    assert stats["sparse_steps"] == stats["decode_steps"] > 0


def test_concurrent_requests_each_keep_their_own_rows(start, stats_path):
    with start(policy="snapkv,budget=256") as server, ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda name: ask_name(server, name), NAMES[:2]))
        assert "saves reads but no memory" in server.log.read_text()
    for name, reply in zip(NAMES[:2], replies, strict=True):
        assert [other for other in NAMES if other in text_of(reply)] == [name]
    stats = json.loads(stats_path.read_text())
    assert stats["sparse_steps"] > 0.9 * stats["decode_steps"]


def test_an_archive_that_cannot_hold_the_cache_is_refused_at_the_start(model, archive):
    limited = ["prlimit", f"--fsize={1 << 20}", KVSKIM, "exec", "-p", f"knorm,archive={archive}"]
    message = refusal(*limited, "--", LLAMA / "llama-bench", "-m", model, "-p", "512", "-n", "0")
    assert "the archive cannot take a full cache of 14 MiB" in message
