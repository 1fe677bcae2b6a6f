"""The `mxtile` program: sets up the process, and runs one command line in it."""

import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from mxtile.system import own_process, signals, standard_streams


def _print_error(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _status(arguments: Sequence[str]) -> int:
    try:
        from mxtile.cli.application import run_command  # Not earlier, where Ctrl-C would still end in a traceback.

        with signals.stopping_engines():
            run_command(arguments)
    except SystemExit as ending:
        return int(ending.code or 0)
    except KeyboardInterrupt:
        return signals.SIGNALLED + signal.SIGINT
    except standard_streams.OutputLost as lost:
        if isinstance(lost.error, BrokenPipeError):
            return signals.SIGNALLED + signals.BROKEN_PIPE
        _print_error(f"error: cannot write to standard output: {lost.error.strerror}. Send it elsewhere")
        return signals.FAILED
    return 0


def execute(arguments: Sequence[str]) -> int:
    """Runs one command line in this process and returns its exit status."""
    status = signals.overrule(_status(arguments))
    if word := signals.WORDS.get(status - signals.SIGNALLED):
        _print_error(word)
    return status


def main() -> NoReturn:
    own_process.set_up()
    status = execute(sys.argv[1:])
    signals.settle(status)
    standard_streams.flush_quietly()
    sys.exit(status)
