"""Starts servers on one cache folder."""

import json
import random
import string
from contextlib import contextmanager
from functools import partial

from conftest import KVSKIM, LLAMA
from loopback import serve
from random_use import TOLERANCES, rms


def text(count, seed):
    """A letter is a token."""
    return "".join(random.Random(seed).choices(string.ascii_letters, k=count))


PROMPT = text(1500, "prompt")


def ask(server, prompt, reply="abcdef", **options):
    """The log-probabilities at each token of a dictated reply."""
    options |= {"grammar": f'root ::= "{reply}"', "n_predict": len(reply), "temperature": 0}
    answer = server.request("/completion", {"prompt": prompt, "n_probs": 32, **options})
    tokens = answer["completion_probabilities"]
    return [{top["id"]: top["logprob"] for top in token["top_logprobs"]} for token in tokens]


def difference(ours, expected):
    """Its RMS, in nats."""
    differences = [
        own[token] - other[token]
        for own, other in zip(ours, expected, strict=True)
        for token in own.keys() & other.keys()
    ]
    return rms(differences)


def assert_same(ours, expected, policy="dense"):
    assert difference(ours, expected) < TOLERANCES["pack" if policy == "auto" else policy]


class Folder:
    """`stats` and `log` are those of the last server that ran under kvskim."""

    def __init__(self, scratch, models):
        self.path, self.scratch, self.models = scratch / "kept", scratch, models
        self.program, self.launcher = LLAMA / "llama-server", []

    def blocks(self):
        """In the order of their depths."""
        return sorted(self.path.glob("*/*-*.kv"), key=lambda path: int(path.stem.split("-")[1]))

    def exec(self, *options):
        return [KVSKIM, "exec", "--cache-dir", self.path, *options, "--"]

    @contextmanager
    def serve(self, model, options="-np 1", policy="dense", stock=False, size=1):
        stats = self.scratch / f"stats-{random.getrandbits(32)}"
        under = self.exec("-p", policy, "--stats", stats, "--cache-size", str(size))
        command = [*self.launcher, *under] * (not stock) + [self.program, "-t", "1", "-fit", "off"]
        command += ["-m", self.models(model) if isinstance(model, str) else model] if model else []
        with serve([*command, "-c", "9216", "-ub", "384", *options.split()]) as server:
            server.ask = partial(ask, server)
            yield server
            self.status = server.stop()
            if not stock:
                self.stats = json.loads(stats.read_text())
                self.log = server.log.read_text(errors="replace")

    def ask(self, model, *prompt_and_reply, **setup):
        with self.serve(model, **setup) as server:
            answer = server.ask(*prompt_and_reply)
        assert self.status == 0
        return answer
