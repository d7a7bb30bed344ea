"""A ladder is policies for one need, the boldest first. Each is tried only if those before fail."""

from functools import partial
from typing import Any

from . import gate
from .hosts.host import Host
from .job import Job
from .report.advice import gains_nothing
from .runner import Runner
from .tally import cannot_pass


def ladders_for(host: Host, given: list[Runner]) -> dict[str, list[Runner]]:
    if given:
        return {"Your policies": given}
    ladders = {"The shortest wait": ["auto", "skim", "skim,gamma=0.99"]}
    if host.packs:
        ladders["Less memory"] = ["auto", "pack,skip=0"]
    return {need: [*map(Runner.of, rungs)] for need, rungs in ladders.items()}


def climb(job: Job, rungs: list[Runner]) -> Runner:
    """Adds those that it tries to the job's policies, and returns the last."""
    for rung in rungs:
        if rung not in job.policies:  # another ladder may have had it
            job.policies.append(rung)
            job.run(rung, partial(cannot_pass, job, rung))
        if not cannot_pass(job, rung, job.contexts_run[rung]):
            break
    return rung


def advise(host: Host, need: str, runner: Runner, result: dict[str, Any]) -> dict[str, str]:
    policy, why = "dense", "This run could not judge it"
    if result["verdict"] == gate.FAIL:
        why = "Every setting failed"
    elif result["verdict"] == gate.PASS and gains_nothing(host, runner, result["speed"]):
        why = "What passed was no faster"
    elif result["verdict"] == gate.PASS:
        policy, why = runner.name, "This passed"
    return {"need": need, "policy": policy, "why": why, "command": host.command(policy)}
