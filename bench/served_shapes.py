"""Times whole tokens in llama-server, on models with real-size heads and next to no other work."""

import random
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import random_model
from bench_builds import BIN, SETTLE_SECONDS
from loopback import serve

POLICIES = {"timed-sliding": "auto", "timed-hybrid": "pack", "timed-mla": "pack"}
DEPTH, CHUNK, STEPS, ROUNDS = 8192, 256, 32, 5
LETTERS = range(70, 94)
SAMPLING = {"n_predict": 1 + STEPS, "top_k": 1, "logit_bias": [[LETTERS[0], 100]]}


def commands_of(policy: str) -> dict[str, list[str | Path]]:
    server = BIN / "llama-server"
    return {f"stock {flash}": [server, "-fa", flash] for flash in ("on", "off")} | {
        name: [BIN / "kvskim", "exec", "-p", name, "--", server] for name in ("dense", policy)
    }


def time_model(model: Path, policy: str) -> dict[str, dict[str, float]]:
    """Median milliseconds for a token. The prompt only grows, since a hybrid cannot roll back."""
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    prompt = random.Random(0).choices(LETTERS, k=DEPTH - CHUNK)
    with ExitStack() as running:
        options = ["-m", str(model), "-c", str(2 * DEPTH), "-np", "1", "--ctx-checkpoints", "0"]
        servers = {
            name: running.enter_context(serve([*command, *options]))
            for name, command in commands_of(policy).items()
        }
        for number in range(1 + ROUNDS):  # the first reaches the depth
            prompt += [LETTERS[0]] * STEPS + random.Random(number).choices(LETTERS, k=CHUNK)
            for name, server in servers.items():
                time.sleep(SETTLE_SECONDS)
                timings = server.request("/completion", SAMPLING | {"prompt": prompt})["timings"]
                times["prefill"][name].append(timings["prompt_per_token_ms"])
                times["decode"][name].append(timings["predicted_per_token_ms"])
    return {
        phase: {name: round(statistics.median(own[1:]), 3) for name, own in by_name.items()}
        for phase, by_name in times.items()
    }


def served_report() -> list[dict[str, Any]]:
    report = []
    for shape, policy in POLICIES.items():
        with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
            random_model.write(random_model.SHAPES[shape], Path(file.name))
            times = time_model(Path(file.name), policy)
            report.append({"shape": shape, "policy": policy, "ms": times})
    return report
