"""Runs the command line inside the test's process, which saves importing torch each time."""

from typer.testing import CliRunner

from shardflow.cli import make_app


def shardflow(*arguments):
    """What the command prints. Its error, if it has one, is raised."""
    result = CliRunner().invoke(make_app(), [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
