"""llama-server's four slots under hundreds of mixed requests, with a model that shows leaks."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import family_model
import pytest
from conftest import KVSKIM, LLAMA
from family_model import CONTEXT, FAMILIES, FIRST_ALARM, words_of
from loopback import serve

SLOTS, ROUNDS, REQUESTS = 4, 4, 25


@pytest.fixture(scope="module")
def telltale(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "families.gguf"
    family_model.write(path)
    return path


def body(family, prompt, tokens, **options):
    options |= {"logit_bias": [[FIRST_ALARM + family, False]], "return_tokens": True}
    return {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True, **options}


class Client:
    def __init__(self, server, slot):
        self.server, self.slot, self.random = server, slot, random.Random(slot)
        self.events = Counter()
        self.saved = None
        self.begin()

    def words(self, count):
        return self.random.choices(words_of(self.family), k=count)

    def begin(self):
        """No two clients have a family in common."""
        self.family = self.random.randrange(self.slot, FAMILIES, SLOTS)
        self.history = self.words(self.random.choice([1, 2, 70, 300, 400]))

    def ask(self, tokens):
        request = body(self.family, self.history, tokens, id_slot=self.slot)
        reply = self.server.request("/completion", request)
        assert len(reply["tokens"]) == tokens and set(reply["tokens"]) <= set(words_of(self.family))
        return reply

    def follow_up(self):
        kept = self.random.choice([len(self.history), self.random.randrange(len(self.history))])
        self.history = (self.history[:kept] + self.words(self.random.randint(1, 30)))[:400]
        self.history += self.ask(self.random.randint(1, 40))["tokens"]

    def start_over(self):
        self.begin()
        self.follow_up()

    def cancel(self):
        request = body(self.family, self.history, 10_000, id_slot=self.slot)
        with closing(self.server.stream("/completion", request)) as chunks:
            for chunk in islice(chunks, 3):
                assert set(chunk["tokens"]) <= set(words_of(self.family))

    def shift(self):
        self.history = (self.history + self.words(CONTEXT))[: CONTEXT - 20]
        assert self.ask(40)["truncated"]

    def save(self):
        self.follow_up()
        self.server.request(f"/slots/{self.slot}?action=save", {"filename": str(self.slot)})
        self.saved = self.family, self.history

    def restore(self):
        if not self.saved:
            self.save()
        self.server.request(f"/slots/{self.slot}?action=restore", {"filename": str(self.slot)})
        self.family, self.history = self.saved
        assert self.ask(10)["timings"]["prompt_n"] <= 2

    def take_round(self):
        acts = [self.follow_up, self.start_over, self.cancel, self.shift, self.save, self.restore]
        for act in self.random.choices(acts, [4, 3, 1, 1, 1, 1], k=REQUESTS):
            act()
            self.events[act.__name__] += 1


@pytest.mark.parametrize(
    ("policy", "layout"),
    [
        ("skim", "--kv-unified"),
        ("moira,gamma=0.5", "--no-kv-unified"),
        ("graphkv,budget=64,archive={folder}", "--kv-unified"),
    ],
)
def test_mixed_load_leaks_no_rows_and_no_memory(telltale, tmp_path, monkeypatch, policy, layout):
    monkeypatch.setenv("KVSKIM_CHECK_INDEX", "1")
    stats = tmp_path / "stats.json"
    command = [KVSKIM, "exec", "-p", policy.format(folder=tmp_path), "--stats", stats, "--"]
    command += [LLAMA / "llama-server", "-m", telltale, "-t", "1", "-np", str(SLOTS), layout]
    command += ["-c", str(SLOTS * CONTEXT), "--context-shift", "--cache-ram", "0"]
    with serve([*command, "--slot-save-path", tmp_path]) as server:
        clients, peaks = [Client(server, slot) for slot in range(SLOTS)], []
        with ThreadPoolExecutor(SLOTS) as pool:
            for _ in range(ROUNDS):
                list(pool.map(Client.take_round, clients))
                peaks.append(server.memory().peak)
        one_foreign_row = [*words_of(0), words_of(5)[0], *words_of(0)]
        reply = server.request("/completion", body(0, one_foreign_row, 1))
        assert reply["tokens"] == [FIRST_ALARM + 5]
    assert server.process.returncode == 0
    assert min(sum((client.events for client in clients), Counter()).values()) >= 20
    assert json.loads(stats.read_text())["sparse_steps"] > 1000
    assert peaks[-1] - peaks[1] < 2 << 20
