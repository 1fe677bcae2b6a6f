"""The `mxtile` program: finds the subcommand, and turns failures into a message and an exit status."""

import functools
import importlib
import inspect
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NoReturn

import typer

from mxtile.cli.output import notice
from mxtile.formats.errors import MxtileError

COMMANDS = ("quantize", "repack", "run", "bench", "eval", "inspect", "recipes", "backends")
"""Each is a module of this package with a typer function named `command`."""

FAILED = 1
SIGNALLED = 128
"""Plus the signal's number, as in shells."""

Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback with any error.")]


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _explain(error: Exception) -> str:
    if isinstance(error, MxtileError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"unexpected {type(error).__name__}: {error}. Run again with --debug to see where"


def _drop_stdout() -> None:
    """Keeps Python from failing once more when it flushes standard output at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """`command` with a `--debug` option, and with its failures reported."""

    @functools.wraps(command)
    def guarded(_context: typer.Context, debug: bool, **arguments: Any) -> None:
        try:
            command(**arguments)
            sys.stdout.flush()
        except (typer.Exit, typer.Abort, typer.BadParameter):
            raise
        except BrokenPipeError:
            _drop_stdout()
            raise typer.Exit(SIGNALLED + signal.SIGPIPE) from None
        except KeyboardInterrupt:
            notice("interrupted")
            raise typer.Exit(SIGNALLED + signal.SIGINT) from None
        except Exception as error:
            _drop_stdout()
            if debug or _context.find_root().params["debug"]:
                import traceback

                notice(traceback.format_exc().rstrip())
            notice(f"error: {_explain(error)}")
            raise typer.Exit(FAILED) from None

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        *inspect.signature(command, eval_str=True).parameters.values(),
        inspect.Parameter("_context", keyword, annotation=typer.Context),
        inspect.Parameter("debug", keyword, annotation=Debug, default=False),
    ]
    guarded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    guarded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return guarded


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mxtile {version('mxtile')}")
        raise typer.Exit


def _root(
    debug: Debug = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Quantize language models to MXFP6 and NVFP4, and run them from tiled GGUF files.

    \b
    Example:
      mxtile quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol.gguf
      mxtile run smol.gguf -p "What is the capital of France?"
    """


def _application(arguments: Sequence[str]) -> typer.Typer:
    """Holds only the subcommand that `arguments` name, if they name one, so that the others cost no time."""
    app = typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_root)
    first = next((argument for argument in arguments if argument != "--debug"), None)
    for name in [first] if first in COMMANDS else COMMANDS:
        app.command(name)(_guarded(importlib.import_module(f"mxtile.cli.{name}").command))
    return app


def execute(arguments: Sequence[str]) -> int:
    """Runs one command line in this process and returns its exit status."""
    log, handler = logging.getLogger("mxtile"), _LogHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        _application(arguments)(args=list(arguments), prog_name="mxtile")
    except SystemExit as ending:
        return int(ending.code or 0)
    except KeyboardInterrupt:
        return SIGNALLED + signal.SIGINT
    finally:
        log.removeHandler(handler)
    return 0


def _terminate(number: int, frame: object) -> NoReturn:
    """Unwinds the stack, so that half-written files are removed."""
    sys.exit(SIGNALLED + number)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    # Otherwise numpy's BLAS starts threads that spin beside our own.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(execute(sys.argv[1:]))
