"""A server that only this command can reach, and that cannot outlive it."""

import json
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx

from .._errors import ServerError

PATIENCE_SECONDS, STOP_SECONDS = 30, 60
# llama.cpp logs a line's time, level and text apart, from a thread, so ours can come in between.
OWN_LINE = r"^(?:[\d.]+ )?(?:[A-Z] )?"


def option_value(words: list[str], *flags: str) -> str | None:
    """In a server's command. The last one given counts."""
    split = [
        part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    values = [value for flag, value in pairwise(split) if flag.replace("_", "-") in flags]
    return values[-1] if values else None


@contextmanager
def _at_the_end(script: str, *arguments: str) -> Iterator[int]:
    """Runs a script when the block ends, or when this process does, even by SIGKILL: either closes
    the pipe that its shell waits on. Gives the shell's process group."""
    with subprocess.Popen(
        ["/bin/sh", "-c", f"trap '' HUP INT TERM; read _; {script}", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.defpath},
        preexec_fn=os.setpgrp,
    ) as shell:
        yield shell.pid


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Only this user can enter it."""
    folder = tempfile.mkdtemp(prefix="kvskim-", dir=parent)
    with _at_the_end('rm -rf -- "$0"', folder):
        yield Path(folder)


class Server:
    """Listens on `address`, a Unix socket in a private folder, once it is started."""

    def __init__(self, folder: Path) -> None:
        self.address, self.key = str(folder / "server.sock"), os.urandom(16).hex()
        self._log = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115, as it outlasts the server
        self._client = httpx.Client(
            transport=httpx.HTTPTransport(uds=self.address, verify=False),  # there is no TLS
            base_url="http://localhost",
            # Some servers close a connection after a stream, and a request would race with that.
            headers={"Authorization": f"Bearer {self.key}", "Connection": "close"},
            timeout=None,
            trust_env=False,
        )

    @contextmanager
    def started(
        self, command: list[str], variables: Mapping[str, str], pass_fds: tuple[int, ...] = ()
    ) -> Iterator[None]:
        with _at_the_end("kill -KILL 0") as group, self._client:
            self.process = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=pass_fds,
                preexec_fn=lambda: os.setpgid(0, group),
                restore_signals=False,  # so that a write past `ulimit -f` fails like any other
            )
            self._wait_until_ready()
            yield

    def _is_ready(self) -> bool:
        try:
            status = self._client.get("/health").status_code
        except httpx.TransportError:
            return False
        if status not in (httpx.codes.OK, httpx.codes.SERVICE_UNAVAILABLE):
            raise ServerError(f"the server answers /health with {status}; give it no path prefix")
        return status == httpx.codes.OK

    def _wait_until_ready(self) -> None:
        """With no limit, since it may be fetching a model."""
        told = time.monotonic()
        while not self._is_ready():
            if self.process.poll() is not None:
                raise ServerError(f"the server did not start: {self._cause()}")
            if time.monotonic() > told + PATIENCE_SECONDS:
                told, last = time.monotonic(), self.log().strip().splitlines()[-1:]
                print("Waiting for the server.", *(own[:200] for own in last), file=sys.stderr)
            time.sleep(0.01)
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(self.address)
            credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid: int = struct.unpack("3i", credentials)[0]  # behind any launcher

    def stop(self, number: int) -> None:
        """Signals it and waits. Whatever is left is killed when `started` ends."""
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.kill(self.pid, number)
            self.process.wait(STOP_SECONDS)

    def log(self) -> str:
        file = self._log.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def _cause(self) -> str:
        """A failure is reported several times on the way out, and the first report says why."""
        log = self.log().strip()
        for pattern in (
            rf"{OWN_LINE}kvskim: (?!active|no model in|\S+: \d+ prompt)(.*)",
            r"(?:^|[])] )([\w.]*(?:Error|Exception): .*)",
            r"(?:^| )E (.*)",
            r"(.*(?:GGML_ASSERT|error).*)",
            r"(.+)\Z",
        ):
            if found := re.search(pattern, log, re.MULTILINE):
                return found[1][:400]
        return f"it exited with {self.process.returncode}"

    @contextmanager
    def _response(self, path: str, body: object) -> Iterator[httpx.Response]:
        try:
            with self._client.stream("GET" if body is None else "POST", path, json=body) as reply:
                if not reply.is_success:
                    cause = _message(reply.read()) or self._cause()
                    raise ServerError(f"the server refused {path}: {cause}")
                yield reply
        except httpx.TransportError:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)  # for its last words
            raise ServerError(f"the server stopped: {self._cause()}") from None

    def call(self, path: str, body: object = None) -> Any:
        with self._response(path, body) as reply:
            return json.loads(reply.read())

    def events(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        with self._response(path, body | {"stream": True}) as reply:
            rest = b""
            for chunk in reply.iter_bytes():  # iter_lines would also split at U+2028 in a reply
                *lines, rest = (rest + chunk).split(b"\n")
                for data in (
                    line[len("data: ") :] for line in lines if line.startswith(b"data: {")
                ):
                    if "error" in (event := json.loads(data)):
                        raise ServerError(f"the server failed: {_message(data)}")
                    yield event


def _message(body: bytes) -> str:
    text = body.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        text = json.loads(text)["error"]["message"]
    return " ".join(text.split())[:400]
