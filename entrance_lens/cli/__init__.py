"""The command line: argument parsing and printing only."""

import io
import os
import sys

from entrance_lens.cli.commands import app
from entrance_lens.errors import InputError


def _spin_briefly() -> None:
    """Have torch's waiting threads sleep after 1,000 spins, not 300,000. It must come before torch is imported.

    Beside other jobs, a thread that spins takes the core from the one that it waits for. With no spins at all, waking
    a thread costs a small model as much as that thread gains.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def main(arguments: list[str] | None = None) -> None:
    _spin_briefly()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console may lack the letters of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="entrance-lens")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
