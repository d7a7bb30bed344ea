"""Runs llama-server or vLLM on loopback, for the tests and the benchmarks."""

import ctypes
import json
import mmap
import secrets
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

START_SECONDS = 600
REQUEST_SECONDS = 1800
STOP_SECONDS = 60
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Memory(NamedTuple):
    resident: int  # RSS plus the archive's pages in the page cache
    peak: int  # RSS


def is_archive(descriptor: Path) -> bool:
    try:
        return descriptor.readlink().name.startswith("kvskim-")
    except FileNotFoundError:  # a connection that has just closed
        return False


def page_cache_bytes(file: Path) -> int:
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, mmap.MAP_PRIVATE) as pages:
        present = ctypes.create_string_buffer(-(-len(pages) // mmap.PAGESIZE))
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
        if ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(pages)), present):
            raise OSError(f"mincore failed on {file}")
    return sum(flags & 1 for flags in present.raw) * mmap.PAGESIZE


def is_running(process: int) -> bool:
    """Whether any of its threads, or of a descendant's, has work to do."""
    own = Path(f"/proc/{process}/task")
    try:
        states = [path.read_text().rpartition(") ")[2][0] for path in own.glob("*/stat")]
        children = (own / str(process) / "children").read_text().split()
    except OSError:  # it, or a thread, has ended
        return own.exists()
    return "R" in states or any(is_running(int(child)) for child in children)


@dataclass
class Server:
    port: int
    process: subprocess.Popen[bytes]
    log: Path

    def open(self, path: str, body: dict[str, Any] | None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        return DIRECT.open(request, timeout=REQUEST_SECONDS)

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with self.open(path, body) as response:
            return json.load(response)

    def stream(self, path: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        with self.open(path, {**body, "stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def child(self) -> int:
        """The server's own process, which under `kvskim exec` is not the one that was started."""
        parent = self.process.pid
        return int(Path(f"/proc/{parent}/task/{parent}/children").read_text() or parent)

    def memory(self) -> Memory:
        own = Path(f"/proc/{self.child()}")
        fields = dict(line.split(":", 1) for line in (own / "status").read_text().splitlines())
        rss, peak = (int(fields[name].split()[0]) * 1024 for name in ("VmRSS", "VmHWM"))
        archives = [file for file in (own / "fd").iterdir() if is_archive(file)]
        return Memory(rss + sum(map(page_cache_bytes, archives)), peak)

    def chat(self, messages: list[dict[str, str]], **options: Any) -> Any:
        body = {"messages": messages, "temperature": 0, **options}
        return self.request("/v1/chat/completions", body)

    def stop(self) -> int:
        """llama-server's signal handler locks and notifies its queue, and can wait for itself if a
        task is on its way. So the signal comes once every thread sleeps."""
        deadline = time.monotonic() + 5
        while is_running(self.process.pid) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.process.terminate()
        return self.process.wait(STOP_SECONDS)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.open("/health", None).close()
                return
            except OSError:
                time.sleep(0.1)
        raise RuntimeError(f"the server did not start:\n{self.log.read_text()}")


def free_port() -> int:
    """Below the ephemeral ports, which any connection could take before the server binds."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 12000 + secrets.randbelow(16000)))
            return int(probe.getsockname()[1])


@contextmanager
def serve(command: Sequence[str | Path]) -> Iterator[Server]:
    """`command` ends with the server's arguments. The server has exited when the block ends."""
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
        except OSError as error:
            if process.poll() is None:
                raise
            said = Path(log.name).read_text()
            raise RuntimeError(f"the server exited with {process.returncode}:\n{said}") from error
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:  # stock llama-server can hang on its way out
                process.kill()
