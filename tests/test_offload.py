"""Weights on a GPU and the cache in RAM. The GPU is ggml's RPC device, served on loopback."""

import json
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest
from conftest import KVSKIM, LLAMA, PLUGIN, TOKEN_BYTES, complete, refusal, wait_for
from loopback import free_port, serve

PROMPT, STEPS = 2000, 32


class Wire:
    """Passes connections on to a port, and counts the bytes that go there."""

    def __init__(self, port):
        self.target, self.bytes_sent = ("127.0.0.1", port), 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                client, device = self.listener.accept()[0], socket.create_connection(self.target)
                for ends in ((client, device, True), (device, client, False)):
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, sink, counted):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                self.bytes_sent += len(data) if counted else 0
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def rpc_device():
    port = free_port()
    command = [LLAMA / "ggml-rpc-server", "-H", "127.0.0.1", "-p", str(port), "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as device:
        try:
            wait_for(lambda: listens(port))
            wire = Wire(port)
            with wire.listener:
                yield wire
        finally:
            device.kill()


@pytest.fixture
def gpu():
    with rpc_device() as wire:
        yield wire


@pytest.fixture
def command(gpu, random_model, tmp_path):
    def make(policy, *options):
        words = [LLAMA / "llama-server", "-m", random_model("tiny-text"), "-t", "1", "-c", "8192"]
        words += ["--rpc", gpu.address, *options]
        stats = ["--stats", tmp_path / "stats.json"]
        return [KVSKIM, "exec", "-p", policy, *stats, "--", *words] if policy else words

    return make


@pytest.fixture
def stats(tmp_path):
    return lambda: json.loads((tmp_path / "stats.json").read_text())


def test_the_tokens_are_stocks_and_no_step_uploads_the_cache(command, gpu, stats):
    def reply(policy):
        with serve(command(policy, "-ngl", "99", "-nkvo")) as server:
            complete(server, PROMPT, 1)
            before = gpu.bytes_sent
            return complete(server, PROMPT, STEPS), (gpu.bytes_sent - before) / STEPS

    (stock, stock_bytes), (ours, our_bytes) = reply(None), reply("dense")
    print(f"Bytes to the device for each token: stock {stock_bytes:.0f}, kvskim {our_bytes:.0f}")
    assert ours == stock
    assert stock_bytes > PROMPT * TOKEN_BYTES > 30 * our_bytes
    assert stats()["decode_tokens"] == STEPS and stats()["prompt_tokens"] < 8, "the GPU read it"


@pytest.mark.parametrize("policy", ["skim", "pack", "snapkv,budget=64,archive={folder}"])
def test_any_policy_applies(command, stats, archive, policy):
    with serve(command(policy.format(folder=archive), "-ngl", "99", "-nkvo")) as server:
        complete(server, PROMPT, 1 + STEPS)
    assert stats()["sparse_steps"] == 2 * STEPS and stats()["bytes_read"] < stats()["bytes_dense"]
    assert (stats()["bytes_resident"] < 0.6 * PROMPT * TOKEN_BYTES) == (policy != "skim")


def test_auto_leaves_prompts_to_the_gpu_and_skims(command, stats):
    with serve(command("auto", "-ngl", "99", "-nkvo")) as server:
        complete(server, 4200, 1 + STEPS)
    assert stats()["prompt_tokens"] < 8 and stats()["sparse_steps"] == 2 * STEPS
    assert stats()["bytes_resident"] > 4200 * TOKEN_BYTES


def test_the_layers_that_stay_in_ram_are_served(command, stats):
    with serve(command("skim", "-ngl", "2")) as server:  # the output and one layer of two
        complete(server, PROMPT, 1 + STEPS)
        assert "whose cache is in RAM" in server.log.read_text()
    assert stats()["sparse_steps"] == STEPS and stats()["prompt_tokens"] >= PROMPT


def test_a_cache_on_the_gpu_leaves_nothing_to_do(command):
    message = refusal(*command("skim", "-ngl", "99", "--port", "0"), timeout=60)
    assert "nothing to do" in message and "-nkvo" in message


@pytest.fixture
def two_gpus(gpu):
    with rpc_device() as second:
        yield ["--rpc", f"{gpu.address},{second.address}", "-ngl", "99"]


def test_two_gpus_keep_their_pipeline(command, two_gpus, monkeypatch):
    def reply():
        with serve(command(None, *two_gpus, "-v")) as server:
            return complete(server, 600, 8), server.log.read_text()

    stock, stock_log = reply()
    monkeypatch.setenv("LD_PRELOAD", str(PLUGIN.with_name("kvskim") / "libkvskim-attach.so"))
    ours, log = reply()
    assert ours == stock and "nothing to do" in log
    assert "pipeline parallelism enabled" in stock_log and "pipeline parallelism enabled" in log


def test_heads_that_are_split_over_gpus_stay_there(command, two_gpus, stats):
    options = [*two_gpus, "-nkvo", "-sm", "tensor", "-fa", "on"]

    def reply(policy):
        with serve(command(policy, *options)) as server:
            return complete(server, 600, 9), server.log.read_text().count("no policy applies")

    assert reply("dense") == reply("auto") == (reply(None)[0], 1)
    assert stats()["attention_nodes"] == 0
    assert "pack cannot run" in refusal(*command("pack", *options, "--port", "0"), timeout=60)
