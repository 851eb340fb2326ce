"""The Typer application, and the decorator that registers a subcommand."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Annotated, Any

import typer
from typer import Option

from archiver.arguments import spelled_by
from archiver.cli.failures import reported
from archiver.cli.values import as_flag
from archiver.version import VERSION

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def command(name: str, *examples: str) -> Callable[[Callable[..., None]], None]:
    def register(function: Callable[..., None]) -> None:
        @wraps(function)
        def run(**arguments: Any) -> None:
            with spelled_by(partial(as_flag, takes_keys="keys" in arguments)), reported():
                function(**arguments)

        lines = (f"  archiver {name} {example}" for example in examples)
        app.command(name, epilog="\n".join(["\b", "Examples:", *lines]))(run)

    return register


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"archiver {VERSION}")
        raise typer.Exit


@app.callback(epilog="\b\nExamples:\n  archiver ls checkpoint.zip\n  archiver export --help")
def _main(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Look inside archives, and check, compare, move and convert them.

    No code from a file is imported or run unless you pass --trust, --trust-profile or --trust-all.

    The exit code is 0 for success and 2 for an error. It is 1 if verify finds damage or refuses the
    signature, or if diff finds a difference.
    """
