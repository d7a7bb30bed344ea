"""Plays steps in stock llama.cpp and under kvskim, side by side, and compares them after each.

A step is a method of `Library` or `Server`, with its arguments. Any step is valid after any other,
so a failing case is shortened by leaving steps out.
"""

import inspect
import json
import math
import os
import random
import signal
import string
import subprocess
import tempfile
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
from conftest import BUILD, KVSKIM, LLAMA
from loopback import serve

STOCK, PACK = "stock", "pack,key_bits=6,value_bits=6"
RECALL = "snapkv,budget=128,recall=skim,key_bits=6,value_bits=6"
SHORT, LONG = 1024, 4608  # tokens of a sequence; `auto` skims a host's rows from 4,096
SEQUENCES, SLOTS, WHOLE_STATE = 3, 2, -1
SERVER = LLAMA / "llama-server"
SHRINK_SECONDS = int(os.environ.get("KVSKIM_SHRINK_SECONDS", "60"))

# In nats, for the RMS difference from stock's log-probabilities over the latest outputs. The
# models' logits have an RMS of 1, so it is also a relative error. The wrong rows give 0.5 to 1.5.
LATEST = 6
TOLERANCES = {
    # Stock rounds queries to f16, by 2^-11, and the logits' RMS of 2.5 multiplies that.
    "dense": 4 * 2**-11,
    # It leaves out 3% of the mass in each of two layers. auto also rounds a prompt's rows to bytes.
    "skim": 0.1,
    # Six bits hold a key to 2%, so a weight to 5%. A second layer may double that, and so may the
    # coarser grid of rows that were restored.
    PACK: 4 * 0.05,
    # Those six bits, and skim's share of the mass is left to mean values.
    RECALL: 4 * 0.05,
    # It holds a logit to 0.22 nats and a value to 11%, or twice that variance once restored. Two
    # layers' worth would not tell the wrong rows, so this is for a model of one.
    "pack": math.sqrt(0.22**2 + 2 * 0.11**2),
}
# Stock's whole cache is resident. We add an index, and each of a model's contexts has scratch.
MOST_EXTRA_BYTES = 16 << 20
PAGE_BYTES = 64 * 1024  # of f16 rows, in all of a model's layers


class Mismatch(AssertionError):
    """kvskim did not do as stock did."""


class StockFailed(Exception):
    """So there is nothing to compare with."""


@dataclass(frozen=True)
class Case:
    level: str  # "Library" or "Server"
    model: str  # one of random_model.SHAPES
    steps: list
    policies: tuple = ("dense", "skim", PACK)
    unified: bool = True
    context: int = SHORT
    ubatch: int = 384  # stock aborts on the hybrid unless the sequences divide it
    swa_full: bool = True  # or else llama.cpp cannot shift a model with a sliding window
    drafts: str = "none"  # llama-server's --spec-type
    quantised: bool = False  # the cache is q8_0
    twins: bool = False  # the policies must give the same numbers, however far from stock's
    disk: bool = False  # each policy has a cache folder, and the programs are restarted

    def tolerance(self, policy):
        if policy == "auto":
            policy = "skim" if self.quantised else "pack"
        return math.inf if self.twins else TOLERANCES[policy]


def rms(numbers):
    return math.sqrt(np.mean(np.square(numbers)))


@dataclass
class Program:
    """One process, in stock or under a policy."""

    policy: str
    folder: Path
    process: subprocess.Popen = None
    log: Path = None
    server: object = None
    stats: dict = field(default_factory=dict)
    errors: list = field(default_factory=list)  # of each output

    def launcher(self, disk):
        under_kvskim = [KVSKIM, "exec", "-p", self.policy, "--stats", self.folder / "stats"]
        under_kvskim += ["--cache-dir", self.folder / "kept"] * disk + ["--"]
        checked = ["env", "KVSKIM_CHECK_INDEX=1", "GGML_NO_BACKTRACE=1"]
        return checked + under_kvskim * (self.policy != STOCK)

    def read_stats(self):
        """`kvskim exec` writes them whenever it wakes. The first write may have begun earlier."""
        path = self.folder / "stats"
        for _ in range(2):
            path.unlink(missing_ok=True)
            self.process.send_signal(signal.SIGCHLD)
            while not path.exists() and self.process.poll() is None:
                time.sleep(0.001)
        self.stats = json.loads(path.read_text())

    def proc(self):
        """The folder of llama.cpp's own process."""
        own = self.process.pid
        if self.policy != STOCK:
            own = int(Path(f"/proc/{own}/task/{own}/children").read_text())
        return Path(f"/proc/{own}")

    def status_bytes(self, name):
        return int((self.proc() / "status").read_text().split(f"{name}:")[1].split()[0]) * 1024

    def anonymous_bytes(self):
        return self.status_bytes("RssAnon")


class Level:
    """What both levels share. `WEIGHTS` names a level's steps, and says how often each is drawn."""

    def __init__(self, case, model, folder, stack):
        self.case, self.model, self.folder = case, model, folder
        self.programs = [Program(p, folder / p) for p in (STOCK, *case.policies)]
        self.pool = stack.enter_context(ThreadPoolExecutor(len(self.programs)))
        self.saved = {}
        self.has_packed = self.has_reused = False
        for program in self.programs:
            program.folder.mkdir()
        self.running = stack.enter_context(ExitStack())
        self.chats = [""] * SEQUENCES
        self.restart()

    def restart(self):
        self.running.close()
        self.each(lambda program: self.start(program, self.running))

    def each(self, act):
        """The results of `act(program)`, with stock's first."""
        futures = [self.pool.submit(act, program) for program in self.programs]
        for program, error in zip(self.programs, [f.exception() for f in futures], strict=True):
            if error:
                log = program.log.read_text(errors="replace")[-1500:] if program.log else ""
                kind = StockFailed if program.policy == STOCK else Mismatch
                raise kind(f"{program.policy} stopped: {error!r}\n{log}") from error
        return [future.result() for future in futures]

    def compare(self, answers):
        """Each answer is what must be equal, and a list of {token: log-probability}."""
        (facts, expected), *others = answers
        for program, (own_facts, got) in zip(self.programs[1:], others, strict=True):
            if own_facts != facts:
                raise Mismatch(f"{program.policy} answers {own_facts}, and stock {facts}")
            if self.case.twins and got != others[0][1]:
                raise Mismatch(f"{program.policy} differs from {self.case.policies[0]}")
            most = self.case.tolerance(program.policy)
            # A known fault: a shift that is not in place unpacks every row, and it is coded again.
            if program.policy in (PACK, RECALL) and self.case.model == "copied-shift":
                most *= math.sqrt(2)
            for ours, stocks in zip(got, expected, strict=True):
                differences = [ours[token] - stocks[token] for token in stocks if token in ours]
                program.errors.append(rms(differences or [math.inf]))
                error = rms(([0] * LATEST + program.errors)[-LATEST:])
                if not error <= most:
                    raise Mismatch(f"{program.policy} is off by {error:.3f} nats, over {most:.3f}")
        return facts

    def compare_memory(self):
        """As the system sees it, and by kvskim's own count."""
        stock, *others = self.each(Program.anonymous_bytes)
        for policy, own in zip(self.case.policies, others, strict=True):
            if own > stock + MOST_EXTRA_BYTES:
                raise Mismatch(f"{policy} takes {own} bytes, and stock {stock}")
        self.each(lambda program: program.policy == STOCK or program.read_stats())
        held = {program.policy: program.stats.get("bytes_resident") for program in self.programs}
        if self.case.twins and len({held[policy] for policy in self.case.policies}) > 1:
            raise Mismatch(f"the twins hold {held}")
        self.has_reused |= all(program.stats["reused_tokens"] for program in self.programs[1:])
        # With a folder, one may still be deferring tokens that the other holds.
        if "dense" in held and PACK in held and not self.case.disk:
            if held[PACK] > held["dense"] + PAGE_BYTES:
                raise Mismatch(f"{PACK} holds {held[PACK]} bytes, and dense {held['dense']}")
            self.has_packed |= held[PACK] < 0.9 * held["dense"]

    def play(self, name, *arguments):
        result = getattr(self, name)(*arguments)
        self.compare_memory()
        return result

    def file_of(self, program, name, writer):
        """Programs trade files: they all read stock's or the last policy's, or each its own."""
        programs = {"own": program, "stock": self.programs[0], "kvskim": self.programs[-1]}
        return f"{programs[writer].policy.split(',')[0]}-{name}"


class Library(Level):
    """libllama's memory calls, through memory_calls.c."""

    WEIGHTS = dict(
        prompt=3, generate=10, verify=2, mix=3, roll_back=3, remove=1, shift=4, move=1
    ) | dict(copy=3, keep=1, clear=0.3, save=3, restore=4)

    def start(self, program, stack):
        case, program.log = self.case, program.folder / "log"
        options = [case.context, case.ubatch, case.unified, case.swa_full, case.quantised]
        command = [BUILD / "tests" / "memory_calls", self.model, *(str(int(o)) for o in options)]
        with program.log.open("w") as log:
            program.process = subprocess.Popen(
                [*program.launcher(case.disk), *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        stack.callback(program.process.communicate)
        assert program.process.stdout.readline() == b"ready\n"
        self.ends, self.copying, self.has_shared = [0] * SEQUENCES, False, False

    def call(self, *words):
        """A word may be a function of the program."""

        def ask(program):
            line = " ".join(str(word(program) if callable(word) else word) for word in words)
            program.process.stdin.write(f"{line}\n".encode())
            program.process.stdin.flush()
            answer = json.loads(program.process.stdout.readline())
            if self.case.disk and self.case.model == "sliding" and words[1:2] == (WHOLE_STATE,):
                answer["result"] = bool(answer["result"])  # other cells have left the window
            rows = [np.array(row.split(), float) for row in answer.pop("logits")]
            return answer, [dict(enumerate(row - np.logaddexp.reduce(row))) for row in rows]

        answer = self.compare(self.each(ask))
        self.ends = answer["ends"]
        return answer["result"]

    def decode(self, *runs):
        """One batch. A run is a sequence, its new tokens, and how many of the last want logits."""
        words = []
        for sequence, count, outputs in runs:
            first = self.ends[sequence]
            end = min(first + count, self.case.context)
            tokens = random.Random(f"{sequence} {first} {count}")
            for position in range(first, end):
                words += [sequence, position, tokens.randrange(260), int(end - position <= outputs)]
        if words:
            self.call("decode", " ".join(map(str, words)))
            self.copying = False

    def prompt(self, sequence, tokens):
        self.decode((sequence, tokens, 1))

    def read(self, sequence, tokens):
        self.read_on(sequence, tokens, 0)

    def read_on(self, sequence, tokens, outputs):
        """More of a text that is the same each time. All the sequences' texts start alike."""
        first = self.ends[sequence]
        end = min(first + tokens, self.case.context)
        words = []
        for position in range(first, end):
            token = random.Random(position * 4 + sequence * (position > 200)).randrange(260)
            words += [sequence, position, token, int(end - position <= outputs)]
        if words:
            self.call("decode", " ".join(map(str, words)))

    def reread(self, sequence, share, tokens):
        """From its start, in two batches."""
        self.call("seq_rm", sequence, -1, -1)
        self.read(sequence, int(share * self.case.context))
        self.read_on(sequence, tokens, 1)

    def image(self, sequence):
        if self.ends[sequence] < self.case.context:
            self.call("image", sequence, self.ends[sequence])

    def hidden_states(self):
        self.call("hidden_states")

    def generate(self, few):
        for _ in range(few):
            self.decode(*[(sequence, 1, 1) for sequence, end in enumerate(self.ends) if end])

    def verify(self, sequence, few):
        """Speculative drafts, of which half are rejected."""
        self.decode((sequence, 2 * few, 2 * few))
        self.roll_back(sequence, few)

    def mix(self, sequence, tokens):
        self.decode(*[(s, tokens if s == sequence else 1, 1) for s in range(SEQUENCES)])

    def roll_back(self, sequence, tokens):
        self.call("seq_rm", sequence, max(self.ends[sequence] - tokens, 0), -1)

    def remove(self, sequence, share, tokens):
        first = int(share * self.ends[sequence])
        return first, self.call("seq_rm", sequence, first, first + tokens)

    def shift(self, sequence, share, tokens):
        first, removed = self.remove(sequence, share, tokens)
        if removed:
            self.add(sequence, first + tokens, -tokens)

    def move(self, sequence, share, tokens):
        self.add(sequence, int(share * self.ends[sequence]), tokens)

    def add(self, sequence, first, shift):
        # Stock moves shared cells for all their sequences, and a folder's copies may share none.
        if self.call("can_shift") and not (self.case.disk and self.has_shared):
            self.call("seq_add", sequence, first, -1, shift)

    def copy(self, sequence, other, tokens):
        """All but the last tokens. Between the streams of a split cache, only all can be copied."""
        if sequence != other:
            end = max(self.ends[sequence] - tokens, 0) if self.case.unified else -1
            self.call("seq_rm", other, -1, -1)
            self.call("seq_cp", sequence, other, -1, end)
            self.copying, self.has_shared = not self.case.unified, self.case.unified

    def finish_copies(self):
        """Stock copies a stream at the next batch, and until then saves and restores stale rows."""
        if self.copying:
            self.roll_back(0, max(self.ends[0] + 1 - self.case.context, 0))
            self.prompt(0, 1)

    def keep(self, sequence):
        # In a split hybrid, stock leaves the others' rows without their state. A load clears them.
        if not (self.case.disk and self.case.model == "hybrid" and not self.case.unified):
            self.call("seq_keep", sequence)

    def clear(self, flag):
        self.call("clear", int(flag))

    def save(self, state, flag):
        """By llama.cpp's file calls, or through memory."""
        self.finish_copies()
        name = len(self.saved)
        self.saved[name] = state, flag
        self.call("save_file" if flag else "get_data", state, self.path(name, "own"))

    def restore(self, sequence, share, writer):
        if self.saved:
            self.finish_copies()
            name = int(share * len(self.saved))
            state, by_file = self.saved[name]
            state = WHOLE_STATE if state == WHOLE_STATE else sequence
            self.call("load_file" if by_file else "set_data", state, self.path(name, writer))

    def path(self, name, writer):
        return lambda program: self.folder / self.file_of(program, name, writer)


class Server(Level):
    """llama-server's requests. There are more chats than slots, so they use the prompt cache."""

    WEIGHTS = dict(
        prompt=4, generate=3, roll_back=2, edit=1, cut=4, copy=2, overflow=1, cancel=1
    ) | dict(together=1, fork=1, save=2, restore=3, erase=0.5)

    def start(self, program, stack):
        case = self.case
        command = [SERVER, "-m", self.model, "-t", 1, "--threads-http", 2, "-fit", "off"]
        command += ["-np", SLOTS, "-c", SLOTS * case.context, "-ub", case.ubatch]
        command += ["--context-shift", "--cache-reuse", 16, "--slot-save-path", self.folder]
        command += ["-kvu", "--kv-unified-per-slot", case.context] if case.unified else ["-no-kvu"]
        command += ["--swa-full"] * case.swa_full + ["--spec-type", case.drafts]
        command += ["-ctk", "q8_0", "-ctv", "q8_0"] * case.quantised
        if case.drafts == "draft-simple":
            command += ["-md", self.model, "-td", 1]
        if case.drafts == "ngram-simple":
            command += ["--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 6]
        program.server = stack.enter_context(
            serve([*program.launcher(case.disk), *map(str, command)])
        )
        program.process, program.log = program.server.process, program.server.log

    @staticmethod
    def letters(count, *seed):
        return "".join(random.Random(str(seed)).choices(string.ascii_letters, k=count))

    def body(self, prompt, reply, **options):
        """A letter is a token. A grammar dictates the reply, so that all the servers go on alike,
        and the probabilities are those before it."""
        options |= {"grammar": f'root ::= "{reply}"', "n_predict": len(reply), "temperature": 0}
        return {"prompt": prompt, "n_probs": 32, "n_keep": 70, **options}

    def request(self, path, body, digest):
        """Stock's digest. `body` may be a function of the program."""

        def ask(program):
            try:
                return digest(
                    program.server.request(path, body(program) if callable(body) else body)
                )
            except urllib.error.HTTPError as error:
                with error:
                    return {"refused": error.code}, []

        return self.compare(self.each(ask))

    def complete(self, body):
        def digest(answer):
            replies = answer if isinstance(answer, list) else [answer]
            tokens = [token for reply in replies for token in reply["completion_probabilities"]]
            # The server then goes back by way of the folder, or of checkpoints that stock skips.
            counted = [] if self.case.disk and self.case.model in ("sliding", "hybrid") else replies
            return {
                "text": [reply["content"] for reply in replies],
                "cached": [reply["timings"]["cache_n"] for reply in counted],
            }, [{top["id"]: top["logprob"] for top in token["top_logprobs"]} for token in tokens]

        return self.request("/completion", body, digest)

    def ask(self, sequence, text, few=2, **options):
        """The reply quotes the prompt, so that drafts from n-grams are accepted."""
        text = text[: self.case.context - 80] or "a"
        reply = (text[len(text) // 2 :] + self.letters(few))[:few]
        self.chats[sequence] = text + reply
        return self.complete(self.body(text, reply, **options))

    def prompt(self, sequence, tokens):
        chat = self.chats[sequence]
        return self.ask(sequence, chat + self.letters(tokens, sequence, len(chat)))

    def generate(self, sequence, few):
        return self.ask(sequence, self.chats[sequence], 4 * few)

    def roll_back(self, sequence, tokens):
        return self.ask(sequence, self.chats[sequence][:-tokens] + "0")

    def edit(self, sequence, share, few):
        chat = self.chats[sequence]
        first = int(share * len(chat))
        return self.ask(sequence, chat[:first] + "1" * few + chat[first:])

    def cut(self, sequence, share, tokens):
        """--cache-reuse shifts what follows the cut."""
        chat = self.chats[sequence]
        first = int(share * len(chat))
        return self.ask(sequence, chat[:first] + chat[first + tokens :] + "2")

    def copy(self, sequence, other, tokens):
        return self.ask(other, self.chats[sequence][:-tokens] + self.letters(tokens, other))

    def overflow(self, sequence, tokens):
        """A context shift, after which the chat is what the slot holds."""
        context = self.case.context
        text = (self.chats[sequence] + self.letters(context, sequence))[: context - 6]
        self.complete(self.body(text, self.letters(9), n_discard=tokens + 9))
        self.chats[sequence] = text[:70] + text[70 + tokens + 9 :]

    def cancel(self, sequence, slot):
        """The servers stop at different tokens, so a request then takes them all back."""
        text = self.chats[sequence][: self.case.context - 80] + "3"

        def hang_up(program):
            body = self.body(text, self.letters(40), id_slot=slot)
            with closing(program.server.stream("/completion", body)) as chunks:
                list(islice(chunks, 2))

        self.each(hang_up)
        self.ask(sequence, text + "4", id_slot=slot)

    def together(self, sequence, other):
        """Two prompts in one request, so that they share batches."""
        prompts = [self.chats[s][: self.case.context - 80] + "5" for s in (sequence, other)]
        self.complete(self.body(prompts, self.letters(3)))

    def fork(self, sequence):
        self.ask(sequence, self.chats[sequence], n_cmpl=SLOTS)

    def on_slot(self, slot, action, name=None, writer="own"):
        def digest(answer):
            # With a folder, a checkpoint of deferred tokens has another size.
            counts = ("n_saved", "n_restored", "n_erased") if self.case.disk else "n_"
            return {key: value for key, value in answer.items() if key.startswith(counts)}, []

        def body(program):
            return {"filename": self.file_of(program, name, writer)}

        return self.request(f"/slots/{slot}?action={action}", body, digest)

    def save(self, sequence, slot):
        self.ask(sequence, self.chats[sequence], id_slot=slot)
        name = len(self.saved)
        self.saved[name] = self.chats[sequence]
        return self.on_slot(slot, "save", name)

    def restore(self, sequence, slot, share, writer):
        if self.saved:
            name = int(share * len(self.saved))
            self.on_slot(slot, "restore", name, writer)
            self.ask(sequence, self.saved[name], id_slot=slot)

    def erase(self, slot):
        self.on_slot(slot, "erase")


LEVELS = {"Library": Library, "Server": Server}
DISK_WEIGHTS = {"Library": dict(restart=2, read=8, reread=8, image=0.5), "Server": dict(restart=4)}

# How to draw a step's argument, by its name. Lengths gather at the edges of pages.
ARGUMENTS = {
    "sequence": lambda draw: draw.choice([0, 0, 1, 2]),
    "other": lambda draw: draw.randrange(SEQUENCES),
    "state": lambda draw: draw.choice([WHOLE_STATE, 0, 0, 1, 2]),
    "slot": lambda draw: draw.randrange(SLOTS),
    "tokens": lambda draw: draw.choice([1, 2, 63, 64, 65, *draw.choices(range(1, 400), k=5)]),
    "few": lambda draw: draw.randint(1, 4),
    "share": lambda draw: draw.randrange(100) / 100,
    "flag": lambda draw: draw.random() < 0.5,
    "writer": lambda draw: draw.choice(["own", "own", "stock", "kvskim"]),
}


def random_case(seed, level, model, count, **setup):
    draw, kind = random.Random(seed), LEVELS[level]
    setup = {
        "unified": draw.random() < 0.5,
        "context": draw.choice([SHORT, SHORT, LONG]),
        "ubatch": draw.choice([66, 192, 384]),
        "swa_full": draw.random() < 0.6,
        "drafts": draw.choice(["none", "draft-simple", "ngram-simple"])
        if kind is Server
        else "none",
    } | setup
    steps = [("prompt", 0, setup["context"] - 400), ("prompt", 1, 400)]
    if setup.get("disk"):  # so that each case loads something
        text = ("reread", 0, 0.6, 9) if kind is Library else ("generate", 0, 1)
        steps += [text, ("restart",), text]
    last = ("generate", 4) if kind is Library else ("generate", 0, 1)
    steps.append(last)
    weights = kind.WEIGHTS | (DISK_WEIGHTS[level] if setup.get("disk") else {})
    for name in draw.choices(list(weights), list(weights.values()), k=count):
        _, *parameters = inspect.signature(getattr(kind, name)).parameters
        steps.append((name, *(ARGUMENTS[parameter](draw) for parameter in parameters)))
    return Case(level, model, [*steps, last], **setup)


@contextmanager
def started(case, models):
    """The programs, after the case's steps. `models` gives a shape's file."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        begun = []
        try:
            level = LEVELS[case.level](case, models(case.model), Path(folder), stack)
            for step in case.steps:
                begun.append(step)
                level.play(*step)
        except Mismatch as mismatch:
            mismatch.case = replace(case, steps=begun)
            raise
        yield level


def simpler(case):
    """Fewer policies, fewer steps, and then fewer tokens and options."""
    for policy in case.policies if len(case.policies) > 1 else ():
        yield replace(case, policies=tuple(p for p in case.policies if p != policy))
    steps, size = case.steps, len(case.steps)
    while size := size // 2:
        for first in range(0, len(steps), size):
            yield replace(case, steps=steps[:first] + steps[first + size :])
    for i, (name, *arguments) in enumerate(steps):
        if name == "prompt" and arguments[1] > 1:
            halved = name, arguments[0], arguments[1] // 2
            yield replace(case, steps=[*steps[:i], halved, *steps[i + 1 :]])
    for option in ("context", "ubatch", "swa_full", "drafts"):
        if getattr(case, option) != getattr(Case, option):
            yield replace(case, **{option: getattr(Case, option)})


def shrink(mismatch, models):
    """The mismatch of the simplest failing case that it finds in time."""
    deadline = time.monotonic() + SHRINK_SECONDS
    cases = simpler(mismatch.case)
    while time.monotonic() < deadline and (case := next(cases, None)):
        try:
            with suppress(StockFailed), started(case, models):
                pass
        except Mismatch as smaller:
            mismatch, cases = smaller, simpler(smaller.case)
    return mismatch
