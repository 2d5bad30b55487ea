"""The arguments that name what a command looks into."""

from typing import Annotated

from typer import Argument, Option

Target = Annotated[
    str, Argument(help="A dataset, or module:function for a function of yours that returns a Pipeline.")
]
Arguments = Annotated[list[str] | None, Argument(help="Passed to that function, as text.")]
Index = Annotated[str | None, Option(metavar="URL", help="Where the index is, if not beside the tars.")]
