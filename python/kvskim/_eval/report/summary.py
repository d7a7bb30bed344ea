"""The report as --json prints it. A figure that could not be measured is None."""

import math
from typing import Any

import numpy as np

from ..cases import PROSE, TASKS, Case, Context
from ..job import Job
from ..runner import Runner
from ..tally import Tally, mean
from .advice import verdict_on
from .intervals import binomial, bootstrap, share

Json = dict[str, Any]
PROSE_BLOCK, ANSWER_BLOCK = 32, 8  # tokens


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def _quality(tally: Tally) -> Json:
    found, prose = tally.evidence(), tally.prose
    names = [name for name in {**TASKS, **tally.tasks} if name in tally.tasks]
    tasks = {name: tally.tasks[name] for name in names if name != PROSE or prose["kl"]}
    return {
        "kept": binomial(found.cases - found.lost, found.cases),
        "kept_hard": binomial(found.hard_cases - found.hard_lost, found.hard_cases),
        "near_ties": tally.near_ties,
        "answer_kl": bootstrap(tally.answer_kl, ANSWER_BLOCK),
        "answer_kl_above_stock": bootstrap(tally.above_stock, ANSWER_BLOCK),
        "kl": bootstrap(prose["kl"], PROSE_BLOCK),
        "kl_p99": np.quantile(prose["kl"], 0.99, method="higher").item() if prose["kl"] else None,
        "same_top": share(prose["same_top"], PROSE_BLOCK),
        "perplexity": math.exp(mean(prose["loss"])) if prose["loss"] else None,
        "tasks": [
            {
                "task": name,
                "cases": task.cases,
                "kept": binomial(task.counted - task.lost, task.counted),
                "share_read": ratio(task.bytes_read, task.bytes_dense),
            }
            for name, task in tasks.items()
        ],
    }


def _costs(job: Job, runner: Runner) -> Json:
    timed: Json = dict.fromkeys(("bytes_resident", "wait", "wait_restarted"))
    timed |= job.times.get(runner.name, {"times": [], "prefill": {}})
    return timed | {"ms_per_token": timed["times"][0]["ms_per_token"] if timed["times"] else None}


def _speed(tally: Tally) -> float | None:
    """Over dense: of decode, or of prefill if the policy changed that and gains more there."""
    dense, own = _costs(tally.job, tally.job.dense), _costs(tally.job, tally.runner)
    pairs = [(dense, own)] + [(dense["prefill"], own["prefill"])] * bool(tally.logits_rounded)
    speeds = [ratio(a.get("ms_per_token"), b.get("ms_per_token")) for a, b in pairs]
    return max(filter(None, speeds), default=None)


def _of_runner(tally: Tally) -> Json:
    job, runner, speed = tally.job, tally.runner, _speed(tally)
    made = {"policy": runner.name, **verdict_on(tally, speed)}
    made |= {"contexts_run": job.contexts_run[runner], "speed": speed}
    made |= _quality(tally) | _costs(job, runner)
    skipped = ratio(tally.logits_skipped, tally.logits_rounded)
    made["prefill"] = made["prefill"] | {"share_skipped": skipped}
    if not runner.is_stock:
        read = sum(task.bytes_read for task in tally.tasks.values())
        dense = sum(task.bytes_dense for task in tally.tasks.values())
        steps = {"decode_steps": tally.decode_steps, "sparse_steps": tally.sparse_steps}
        made["share_read"] = ratio(read, dense)
        made["stats"] = {"bytes_read": read, "bytes_dense": dense, **steps}
    if job.contexts[0].sample_tokens:
        sample = job.result(runner, job.contexts[0], "sample")
        made["sample"] = {name: sample[name] for name in ("text", "tokens", "repeated")}
        made["sample"]["share_read"] = ratio(*tally.bytes_of(sample))
    return made


def _of_case(tallies: list[Tally], number: int, context: Context, case: Case) -> Json:
    job = tallies[0].job

    def reply(tally: Tally) -> Json | None:
        if number >= job.contexts_run[tally.runner]:
            return None
        own = job.result(tally.runner, context, case)
        read = ratio(*tally.bytes_of(own))
        return {"answer": own["answer"], "right": own["right"], "share_read": read}

    dense = job.result(job.dense, context, case)
    made = {"task": case.task.name, "context": number, "question": case.question}
    made |= {"lead": case.lead, "answers": case.answers, "margin": dense["margin"]}
    made["dense"] = reply(tallies[0])
    if dense["right"]:
        made |= {"stock": reply(tallies[1]), "policies": [*map(reply, tallies[2:])]}
    return made


def summarize(job: Job) -> Json:
    host, options = job.host, job.options
    tallies = [
        Tally(job, own, job.contexts_run[own]) for own in (job.dense, job.stock, *job.policies)
    ]
    dense, stock, *policies = map(_of_runner, tallies)
    return {
        "model": host.model,
        "host": host.name,
        "length": options.length,
        "order": options.order,
        "cache_type": host.cache_type,
        "seed": options.seed,
        "threads": host.threads,
        "dense": dense,
        "stock": stock,
        "policies": policies,
        "contexts": [{"kind": own.kind, "tokens": len(own.tokens)} for own in job.contexts],
        "cases": [
            _of_case(tallies, number, context, case)
            for number, context in enumerate(job.contexts)
            for case in context.cases
        ],
    }
