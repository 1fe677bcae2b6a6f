"""The commands as one typer application, with each failure turned into a message and an exit status."""

import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from mxtile.cli.output import notice
from mxtile.system.errors import MxtileError, describe_os_error
from mxtile.system.signals import FAILED, SIGNALLED
from mxtile.system.standard_streams import flush_quietly

COMMANDS = ("quantize", "repack", "run", "serve", "bench", "eval", "inspect", "recipes", "backends")
"""Each command is a module of this package with a typer function named `command`."""

Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback with any error.")]


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _explain(error: Exception) -> str:
    if isinstance(error, MxtileError):
        return str(error)
    if isinstance(error, OSError):
        return describe_os_error(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"unexpected {type(error).__name__}: {error}. Run again with --debug to see where"


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps `command` to add a `--debug` option and to report its failures."""

    @functools.wraps(command)
    def guarded(_context: typer.Context, debug: bool, **arguments: Any) -> None:
        try:
            command(**arguments)
        except (typer.Exit, typer.Abort, typer.BadParameter):
            raise
        except Exception as error:
            flush_quietly()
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
    Examples:
      mxtile quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol.gguf
      mxtile run smol.gguf -p "What is the capital of France?"
    """


def _application(arguments: Sequence[str]) -> typer.Typer:
    """Builds the typer app. If `arguments` name a subcommand, only that one is imported, to start faster."""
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


def run_command(arguments: Sequence[str]) -> None:
    """Runs one command line, and raises `SystemExit` with its status."""
    log, handler = logging.getLogger("mxtile"), _LogHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        _application(arguments)(args=list(arguments), prog_name="mxtile")
    except SystemExit as ending:
        if int(ending.code or 0) < SIGNALLED:
            sys.stdout.flush()
        raise
    finally:
        log.removeHandler(handler)
