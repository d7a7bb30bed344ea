"""Runs llama-server on loopback, for the tests and the replay benchmark."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

START_SECONDS = 120
REQUEST_SECONDS = 1800
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    port: int
    process: subprocess.Popen[bytes]
    log: Path

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        with DIRECT.open(request, timeout=REQUEST_SECONDS) as response:
            return json.load(response)

    def chat(self, messages: list[dict[str, str]], **options: Any) -> Any:
        body = {"messages": messages, "temperature": 0, **options}
        return self.request("/v1/chat/completions", body)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.request("/health")
                return
            except OSError:
                time.sleep(0.1)
        raise RuntimeError(f"llama-server did not start:\n{self.log.read_text()}")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def serve(command: Sequence[str | Path]) -> Iterator[Server]:
    """`command` ends with llama-server's arguments. The server has exited when the block ends."""
    port = free_port()
    address = ["--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, *address], stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(port, process, Path(log.name))
            server.wait_until_ready()
            yield server
        finally:
            process.terminate()
