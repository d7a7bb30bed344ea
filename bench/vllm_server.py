"""Runs `vllm serve` from this Python's environment, for the tests and the benchmark."""

import json
import re
import sys
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from loopback import Server, serve

# Nothing leaves the machine, and no core is set aside for the scheduler, since there may be two.
SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}


def serve_vllm(policy: str, *arguments: str, **settings: str) -> AbstractContextManager[Server]:
    """An empty policy is stock vLLM."""
    environment = SETTINGS | settings | {"KVSKIM_POLICY": policy}
    assignments = [f"{name}={value}" for name, value in environment.items()]
    return serve(["env", *assignments, Path(sys.executable).with_name("vllm"), "serve", *arguments])


def logged_counters(server: Server, rank: int = 0) -> Any:
    time.sleep(1)  # they follow the last reply
    return json.loads(re.findall(rf"kvskim: rank {rank}: (.*)", server.log.read_text())[-1])


def cache_tokens(server: Server) -> int:
    found = re.findall(r"KV cache size: ([\d,]+) tokens", server.log.read_text())
    return int(found[0].replace(",", ""))
