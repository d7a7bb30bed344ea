"""kvskim eval: measures policies against dense on the user's own server."""

import json
import sys
from pathlib import Path

from .._errors import UsageError
from .._servers.llama_command import with_other_parts
from .evaluation import evaluate
from .hosts.host import Host
from .hosts.llama import LlamaHost
from .options import check_page, parse


def main(words: list[str]) -> None:
    options = parse(words)
    if not (options.model or options.server):
        raise UsageError(
            "eval needs -m GGUF, or a server's command after --; see kvskim eval --help"
        )
    if options.html:
        named = map(Path, options.server or [options.model])
        check_page(options, [part for path in named for part in with_other_parts(path)])
    if options.server and Path(options.server[0]).name == "vllm":
        from .hosts.vllm import VllmHost

        host: Host = VllmHost(options)
    else:
        host = LlamaHost(options)
    with host:
        summary = evaluate(host, options, sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps(summary, indent=2))
