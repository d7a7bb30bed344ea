"""The `kvskim` command. `ask` and `eval` are here, and the C program has the others."""

import os
import signal
import sys
from importlib import import_module

from ._errors import ArgumentError, ServerError, UnsupportedError, UsageError
from ._native import PREFIX, library


def _hand_over() -> None:
    # Python ignores these, and the programs that kvskim starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(PREFIX / "bin" / "kvskim", sys.argv)


def main() -> None:
    if sys.argv[1:2] not in (["ask"], ["eval"]):
        _hand_over()
    cpus = os.sched_getaffinity(0)
    library()
    os.sched_setaffinity(0, cpus)  # under OMP_PROC_BIND, OpenMP would leave the server one core
    try:
        import_module(f"._{sys.argv[1]}.command", __package__).main(sys.argv[2:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (ArgumentError, ServerError, UnsupportedError, OSError) as error:
        print(f"kvskim: {error}", file=sys.stderr, flush=True)
        os._exit(2 if isinstance(error, UsageError) else 1)  # stdout may be what failed
