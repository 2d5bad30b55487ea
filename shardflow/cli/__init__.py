"""The command line. A command is a function in a file of its own, which imports heavy modules when run."""

import importlib
import os
import signal
import sys
import threading

import typer

from shardflow.errors import ShardflowError

# Each is the function `shardflow.cli.<name>.<name>`.
COMMANDS = ["demo", "convert", "index", "info", "verify", "preview", "profile"]


def make_app() -> typer.Typer:
    # Plain help: loading rich's would take longer than everything else.
    app = typer.Typer(
        add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback(help="Convert datasets into indexed WebDataset tars, and look into them.")(lambda: None)
    for name in COMMANDS:
        app.command(name)(getattr(importlib.import_module(f"shardflow.cli.{name}"), name))
    return app


def avoid_idle_threads() -> None:
    """Call before NumPy and Arrow are imported. Without their threads, workers can start by a quick fork."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")


def _repeat_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that arrives in a `__del__`."""
    if dropped.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    else:
        sys.__unraisablehook__(dropped)


def main() -> None:
    sys.unraisablehook = _repeat_interrupt
    try:
        make_app()(prog_name="shardflow")
    except ShardflowError as error:
        from shardflow.cli.terminal import complain

        complain(f"Error: {error}")
        sys.exit(1)
