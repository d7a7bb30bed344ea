"""Runs the program of `kvskim eval`, and answers its calls; see cli/eval/transformers/channel.h."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import IO, Any

import torch
from torch.nn import Module
from transformers import PreTrainedTokenizerBase

from .._errors import ArgumentError, UnsupportedError
from .._policy import describe
from .._scorer import Scorer
from . import log
from .model import borrowed
from .session import Runner, Session

PROGRAM = Path(__file__).parent.with_name("bin") / "kvskim-evaluate"
_CALL, _SUMMARY, _FAILURE = b'{"call":', b"{\n", b"kvskim: "


def _reply(calls: IO[bytes], result: object) -> None:
    logits = result if isinstance(result, torch.Tensor) else None
    calls.write(json.dumps(result if logits is None else None).encode() + b"\n")
    if logits is not None:
        calls.write(logits.contiguous().numpy().data)
    calls.flush()


def _serve(session: Session, output: IO[bytes], replies: IO[bytes]) -> dict[str, Any]:
    for line in output:
        if line.startswith(_CALL):
            call = json.loads(line)
            _reply(replies, getattr(session, call["call"])(*call["with"]))
        elif line == _SUMMARY:
            return dict(json.loads(line + output.read()))
        elif line.startswith(_FAILURE):
            message = line.removeprefix(_FAILURE).decode(errors="replace").strip()
            raise ArgumentError(re.sub(r"(?<!\S)--(?!help)", "", message))
        else:
            print(line.decode(errors="replace"), end="", file=sys.stderr)
    raise RuntimeError(f"{PROGRAM} ended without a result")


def _runners(policies: list[str | tuple[str, Scorer]], scorer: Scorer | None) -> dict[str, Runner]:
    """By the names that the report gives them; see cli/eval/run/runner.h."""
    if not policies:
        raise ArgumentError("there are no policies to judge; name some, such as ['auto', 'skim']")
    runners: dict[str, Runner] = {}
    for given in policies:
        text, own = (given, None) if isinstance(given, str) else given
        policy = describe(text)
        runner = Runner(policy, scorer if own is None and policy.evicts else own)
        name = policy.text
        if runner.scorer is not None:
            label = getattr(runner.scorer, "__name__", type(runner.scorer).__name__)
            name = re.sub(r"\W", "", label) + f": {name}"
        while runners.setdefault(name, runner) != runner:  # as two lambdas would be
            name = name.replace(":", "':", 1)
    if scorer is not None and all(own.scorer is not scorer for own in runners.values()):
        raise ArgumentError("a scorer is for a policy that evicts, such as 'knorm'")
    return runners


def run(
    given: Module,
    tokenizer: PreTrainedTokenizerBase,
    policies: list[str | tuple[str, Scorer]],
    options: dict[str, Any],
    timed: bool,
    scorer: Scorer | None,
) -> dict[str, Any]:
    if not PROGRAM.exists():
        raise UnsupportedError(
            "kvskim was installed without evaluate, which needs the cJSON library. Install that "
            "(libcjson-dev, cjson-devel or conda's cjson), and then kvskim again"
        )
    runners = _runners(policies, scorer)
    # With the question known, the whole context would be replayed for each case.
    if options["order"] is None and any(own.policy.replays for own in runners.values()):
        options = options | {"order": "after"}
    with log.silenced(), borrowed(given) as model, torch.no_grad():
        session = Session(model, tokenizer, runners, timed)
        for name in runners:
            session.try_out(name)
        words = [f"--policy={name}" for name in runners]
        words += [f"--{name}={value}" for name, value in options.items() if value is not None]
        words += [
            f"--model={model.name_or_path or type(model).__name__}",
            f"--cache-type={str(model.dtype).replace('torch.', '').replace('loat', '')}",
            f"--threads={torch.get_num_threads()}",
            "--json",
            *([] if timed else ["--no-timing"]),
        ]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [PROGRAM, *words],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.STDOUT,
            restore_signals=False,  # so that a write past `ulimit -f` fails like any other
        ) as program:
            assert program.stdin and program.stdout
            return _serve(session, program.stdout, program.stdin)
