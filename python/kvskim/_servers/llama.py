"""A llama-server with one slot, under `kvskim exec` or stock."""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from .._counters import Counted
from .._errors import ServerError
from .._native import PREFIX
from .llama_command import LlamaCommand
from .process import OWN_LINE, Server, scratch_folder

GREEDY = {"samplers": ["top_k"], "top_k": 1, "mirostat": 0, "n_cache_reuse": 0}
# The lines of kvskim's log that repeat what the commands report themselves.
_COUNTS = re.compile(
    r"kvskim: (\S+: \d+ prompt|cache folder: \d|loaded \d|no model in)|.*To measure"
)
_EXPLANATIONS = {
    "LLAMA_VOCAB_TYPE_NONE": "the model has no tokenizer",
    "chat.template.*error": "the model's chat template failed",
    r"gguf_init\w*: (?!failed to open)|is corrupted": "the model is damaged or is not a GGUF",
    r"ggml-impl.h:\d+: fatal error|GGML_ASSERT.obj_new": (
        "llama.cpp cannot make a quantised cache for this model; try LLAMA_ATTN_ROT_DISABLE=1"
    ),
}


class LlamaServer(Server):
    def __init__(self, folder: Path, policy: str | None, counters_pipe: int) -> None:
        super().__init__(folder)
        self.policy, self._pipe, self._said = policy, counters_pipe, 0

    def describe(self, command: LlamaCommand) -> None:
        self.properties = self.call("/props")
        if self.properties.get("role") == "router":
            raise ServerError("the server's command names no model; give it -m")
        facts = self.call("/v1/models")["data"][0]["meta"]
        self._plain_token = self.call("/tokenize", {"content": "a"})["tokens"][-1]
        self.context: int = self.properties["default_generation_settings"]["n_ctx"]
        self.limit: int = self.context if command.sets_context else facts["n_ctx_train"]

    def counters(self) -> Counted:
        """Those of `kvskim exec`, which are none for stock."""
        if not self.policy:
            return {}
        self.process.send_signal(signal.SIGUSR1)
        written = os.read(self._pipe, 1 << 16)  # in one write, which a pipe keeps whole
        if self.process.poll() is not None:
            raise ServerError(f"the server stopped: {self._cause()}")
        return dict(json.loads(written))

    def picking(self, token: int | None = None) -> dict[str, Any]:
        """Options that have it pick this token, or a plain one. After part of a character it would
        leave out the probabilities, and some versions fail."""
        picked = self._plain_token if token is None else token
        return GREEDY | {"n_predict": 1, "logit_bias": [[picked, 1e4]]}

    def complete(self, prompt: list[int], **options: Any) -> Any:
        """Reads what is not cached of the prompt, and picks a token without feeding it."""
        fields = ["timings", "tokens", "completion_probabilities"]
        body = {"prompt": prompt, "cache_prompt": True, "response_fields": fields}
        return self.call("/completion", body | self.picking() | options)

    def slot(self, action: str, name: str) -> Any:
        return self.call(f"/slots/0?action={action}", {"filename": name})

    def pass_on_messages(self) -> None:
        lines = self.log().splitlines()
        for line in re.findall(f"(?m){OWN_LINE}(kvskim: .*)", "\n".join(lines[self._said :])):
            if not _COUNTS.match(line):
                print(line, file=sys.stderr)
        self._said = len(lines)

    def stop_cleanly(self) -> None:
        """Its signal handler can deadlock while a task is on its way, so all must be asleep."""
        threads, deadline = Path(f"/proc/{self.pid}/task"), time.monotonic() + 1
        with suppress(OSError):  # one has ended
            while time.monotonic() < deadline and any(
                b") R " in path.read_bytes() for path in threads.glob("*/stat")
            ):
                time.sleep(0.01)
        self.stop(signal.SIGTERM)


def diverging(tokens: list[int], end: int) -> list[int]:
    """A prompt that takes a cache of these tokens back to `end`. It adds two of its own, since the
    server computes at least one, and one alone would be a decode step."""
    return [*tokens[:end], *[int(tokens[end : end + 1] != [1]), 0]]


@contextmanager
def serve(
    command: LlamaCommand,
    policy: str | None,
    context: int,
    flags: Sequence[str] = (),
    folder_options: Sequence[str] = (),
    slots: Path | None = None,
    **variables: str,
) -> Iterator[LlamaServer]:
    """With no policy it is stock. `context` counts only if the command sets none."""
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        reading, writing = os.pipe()
        stack.callback(os.close, reading)
        server = LlamaServer(folder, policy, reading)
        words = [*command.words, *flags, "-np", "1", "--slot-save-path", str(slots or folder)]
        words += ["--host", server.address]
        variables = {"LLAMA_ARG_CTX_SIZE": str(context), "LLAMA_ARG_CACHE_RAM": "0"} | (
            dict(os.environ) | variables | {"LLAMA_API_KEY": server.key, "KVSKIM_LOG_SECONDS": "0"}
        )
        if policy:
            stats = ["--stats", f"/dev/fd/{writing}"]
            launcher = [str(PREFIX / "bin" / "kvskim"), "exec", "-p", policy, *stats]
            words = [*launcher, *folder_options, "--", *words]
        try:
            stack.enter_context(server.started(words, variables, (writing,)))
        except ServerError as error:
            for sign, explanation in _EXPLANATIONS.items():
                if re.search(sign, server.log()):
                    raise ServerError(f"{explanation}: {error}") from None
            raise
        finally:
            os.close(writing)
        server.describe(command)
        yield server
        if folder_options:
            server.stop_cleanly()  # so that it finishes its writes
        else:
            server.stop(signal.SIGKILL)
