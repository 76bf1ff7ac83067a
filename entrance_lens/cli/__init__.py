"""The command line: argument parsing and printing only."""

import sys

from entrance_lens.cli.commands import app
from entrance_lens.errors import InputError


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="entrance-lens")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
