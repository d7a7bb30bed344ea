"""llama-server under `kvskim exec` as it is deployed, on tiny models."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import random_model as models
from conftest import KVSKIM, LLAMA, TOKEN_BYTES, body, complete, refusal, wait_for
from loopback import serve

LAYERS = 2


@pytest.fixture
def stats_path(tmp_path):
    return tmp_path / "stats.json"


@pytest.fixture
def stats(stats_path):
    return lambda: json.loads(stats_path.read_text())


@pytest.fixture
def command(random_model, stats_path):
    def make(policy, *options, model=True):
        words = [KVSKIM, "exec", *(["-p", policy] if policy else []), "--stats", stats_path, "--"]
        words += [LLAMA / "llama-server", "-t", "1", "-c", "20480", *options]
        return [*words, "-m", random_model("tiny-text")] if model else words

    return make


def test_with_no_policy_named_a_long_context_is_exact_and_nothing_warns(command, stats):
    def reply(policy):
        with serve(command(policy)) as server:
            return complete(server, 18_000, 64), server.log.read_text()

    tokens, log = reply(None)
    assert "active, with policy dense" in log and "lossy" not in log
    assert stats()["bytes_read"] == stats()["bytes_dense"] and not stats()["fallbacks"]
    assert reply("dense")[0] == tokens
    lossy_tokens, log = reply("auto")
    assert lossy_tokens != tokens and "lossy" in log


@pytest.mark.parametrize("policy", ["skim", "snapkv,budget=64,archive={folder}"])
def test_options_for_a_gpu_change_nothing(command, stats, tmp_path, policy):
    results = []
    for options in ("", "-ngl 0", "-ngl 1", "-nkvo", "-ngl 0 -fa on", "-dev none"):
        with serve(command(policy.format(folder=tmp_path), *options.split())) as server:
            tokens = complete(server, 1000, 17)
        assert stats()["sparse_steps"] == 16 * LAYERS, options
        results.append((tokens, stats()["bytes_read"], stats()["bytes_archived"]))
    assert results == results[:1] * 6


def test_a_server_that_would_bypass_the_plug_in_stops_at_start_up(command):
    message = refusal(*command("skim", "--port", "0", "--no-warmup", "-fa", "off"), timeout=60)
    assert "cannot pass through the plug-in: flash attention is off" in message


@pytest.mark.parametrize("tail", [2, 8])
def test_a_short_last_chunk_of_a_prompt_is_exact(command, stats, tail):
    with serve(command("skim", "-b", "512")) as server:
        complete(server, 1024 + tail, 1)
    assert stats()["decode_steps"] == 0 and stats()["prompt_tokens"] >= 1024 + tail


@pytest.mark.parametrize("policy", ["skim", "snapkv,budget=64"])
def test_a_prompt_that_is_read_beside_a_generating_slot_is_exact(command, stats, policy):
    """llama.cpp then cuts one token off each of the prompt's batches."""
    steps = 3000
    with serve(command(policy, "-np", "2", "-b", "256")) as server, ThreadPoolExecutor(1) as pool:
        chunks = server.stream("/completion", body(300, 1 + steps, id_slot=0))
        next(chunks)
        rest = pool.submit(lambda: [time.monotonic() for _ in chunks])
        complete(server, 3000, 1, seed=1, id_slot=1)
        assert time.monotonic() < rest.result()[-1], "the two did not overlap"
    assert stats()["decode_tokens"] == steps


def test_drafts_are_still_steps(command, stats, random_model):
    speculation = ["-md", random_model("tiny-text"), "--spec-type", "draft-simple"]
    with serve(command("skim", *speculation, "--spec-draft-p-min", "0")) as server:
        timings = server.request("/completion", body(1000, 64))["timings"]
    drafts = timings["draft_n"]
    assert stats()["decode_tokens"] >= 2 * drafts > 60, "each is a step of both models"


def test_an_archive_saves_memory_with_the_servers_default_options(command, stats, archive):
    with serve(command(f"graphkv,keep=0.1,archive={archive}")) as server:
        for seed in range(4):  # each slot's buffers
            complete(server, 4000, 4, seed)
        before = server.memory().resident
        for seed in range(4, 12):
            complete(server, 4000, 4, seed)
        assert server.memory().resident - before < 8 * 4000 * TOKEN_BYTES / 4


@pytest.mark.parametrize("policy", ["dense", "pack"])
def test_only_a_cache_whose_pages_go_back_is_kept_from_huge_pages(command, policy):
    def advised(words):
        """The sizes in kB. Threads' stacks and the allocator's arenas may have either advice."""
        with serve([*words, "--no-repack", "-lm", "none"]) as server:
            complete(server, 10, 2)
            maps = Path(f"/proc/{server.child()}/smaps").read_text()
        found = re.findall(r"^Size: +(\d+) kB.*?^VmFlags:(.*?)$", maps, re.MULTILINE | re.DOTALL)
        return sum(int(size) for size, flags in found if " nh" in flags)

    words = command(policy)
    more = advised(words) - advised(words[words.index("--") + 1 :])
    cache = 20480 * TOKEN_BYTES // 1024
    assert more == (cache if policy == "pack" else 0)


def test_a_short_request_leaves_the_long_ones_paged_out(command, stats, archive):
    with serve(command(f"graphkv,budget=512,archive={archive}", "-np", "2")) as server:
        complete(server, 6000, 8, id_slot=0)
        complete(server, 100, 8, seed=1, id_slot=1)
    assert stats()["bytes_archived"] > 6000 * TOKEN_BYTES > 4 * stats()["bytes_resident"]


@pytest.mark.parametrize("policy", ["graphkv", "h2o", "knorm"])
def test_nothing_is_copied_until_rows_are_evicted(command, stats, policy):
    with serve(command(policy)) as server:
        complete(server, 785, 20)
    assert stats()["bytes_resident"] < 1.03 * 805 * TOKEN_BYTES
    assert stats()["fallbacks"] == {"short": 19 * LAYERS}
    with serve(command(policy)) as server:
        complete(server, 2040, 20)
    assert stats()["evictions"] == LAYERS and stats()["fallbacks"] == {"short": 9 * LAYERS}


def test_a_line_tells_what_was_done_while_busy_and_at_exit(command, monkeypatch):
    monkeypatch.setenv("KVSKIM_LOG_SECONDS", "1")
    line = re.compile(
        r"kvskim: quest,budget=512: (\d+) prompt and (\d+) decode tokens, \d+\.\d s in attention, "
        r"decode read (\d+)% of the cache, (\S+) MB resident; dense steps: 18 short"
    )
    with serve(command("quest,budget=512", "-np", "1", "--no-warmup")) as server:
        complete(server, 100, 10)
        wait_for(lambda: line.search(server.log.read_text()))
        time.sleep(2.5)
        assert len(line.findall(server.log.read_text())) == 1, "an idle server logs nothing"
        complete(server, 4000, 101, seed=1)
        server.process.terminate()
        server.process.wait()
        prompt, decode, share, megabytes = line.findall(server.log.read_text())[-1]
    assert 4100 <= int(prompt) <= 4102 and int(decode) == 109 and 10 < int(share) < 25
    assert 4.1 < float(megabytes) < 4.6


@pytest.mark.parametrize("whom", ["exec", "group", "exec, then the server", "the server first"])
def test_a_signal_stops_the_server_cleanly_however_it_is_sent(command, whom):
    with serve(["setsid", *command(None)]) as server:
        complete(server, 10, 2)
        parent, child = server.process.pid, server.child()
        order = {"exec": [parent], "group": [-parent], "the server first": [child, parent]}
        for process in order.get(whom, [parent, child]):
            with suppress(ProcessLookupError):  # the first may have ended both already
                os.kill(process, signal.SIGTERM)
            time.sleep(0.001)  # or the two could be merged into one
        assert server.process.wait(30) == 0
        assert "second interrupt" not in server.log.read_text()


@pytest.fixture
def router(command, random_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "cache"))
    (tmp_path / "models").mkdir()
    for name in ("one", "two"):
        (tmp_path / "models" / f"{name}.gguf").symlink_to(random_model("tiny-text"))
    return command("skim", "--models-dir", tmp_path / "models", "--offline", model=False)


def test_a_router_that_loaded_no_model_exits_with_0(router):
    with serve(router) as server:
        pass
    assert server.process.returncode == 0


def test_a_router_serves_a_model_that_kvskim_cannot(router, tmp_path):
    (tmp_path / "presets.ini").write_text("[two]\nflash-attn = off\n")
    models.write(models.SHAPES["tiny-mamba"], tmp_path / "models" / "mamba.gguf")
    with serve([*router, "--models-preset", tmp_path / "presets.ini"]) as server:
        for name in ("mamba", "two", "one", "mamba", "two"):
            assert len(complete(server, 100, 3, model=name)) == 3
        log = server.log.read_text()
    assert log.count("has no KV cache") == log.count("flash attention is off") == 1


def test_a_routers_bytes_are_the_sum_of_what_its_models_hold(router, stats):
    with serve(router) as server:
        complete(server, 1000, 3, model="one")
        complete(server, 2000, 3, model="two")
        wait_for(lambda: stats()["bytes_resident"] == (1002 + 2002) * TOKEN_BYTES)
        order_of_writes = 2 * LAYERS * 20480 * 4
        assert 0.13 < (stats()["bytes_index"] - order_of_writes) / stats()["bytes_resident"] < 0.17
        server.request("/models/unload", {"model": "two"})
        wait_for(lambda: stats()["bytes_resident"] == 1002 * TOKEN_BYTES)
        complete(server, 1000, 3, model="one")
    assert server.process.returncode == 0 and stats()["bytes_resident"] == 1002 * TOKEN_BYTES
