"""One evaluation, from its options to its report, in any host."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, TextIO

from .._errors import ArgumentError
from . import suite
from .hosts.host import Host
from .job import Job
from .ladder import advise, climb, ladders_for
from .options import LEAST_LENGTH, USUAL_LENGTH
from .report.summary import summarize
from .report.tables import report_text


def evaluate(host: Host, options: Namespace, tables: TextIO) -> dict[str, Any]:
    with host.opened(options.runners):
        options.length = options.length or max(LEAST_LENGTH, min(host.limit, USUAL_LENGTH))
        if options.length > host.limit:
            raise ArgumentError(
                f"the length is {options.length} tokens, and the model's context holds {host.limit}"
            )
        job = Job(host, options, suite.build(host.chat, host.limit, options))
    if job.results.folder:
        note = f"Contexts and finished cases are kept in {options.dir}, which can be deleted."
        print(note, file=sys.stderr)
    job.run(job.dense)
    job.run(job.stock)
    last = {}
    if options.ladder:
        last = {need: climb(job, own) for need, own in ladders_for(host, options.runners).items()}
    else:
        job.policies = options.runners
        for runner in job.policies:
            job.run(runner)
    if not options.no_timing:
        job.time()

    summary = summarize(job)
    if last:
        results = dict(zip(job.policies, summary["policies"], strict=True))
        summary["commands"] = [advise(host, need, own, results[own]) for need, own in last.items()]
    print(report_text(summary), file=tables, flush=True)
    if options.html:
        from .report.page import page_html

        try:
            Path(options.html).write_text(page_html(summary), "utf-8")
        except OSError as error:
            raise ArgumentError(f"cannot write {options.html}: {error.strerror}") from None
    return summary
