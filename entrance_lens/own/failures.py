"""One message for whatever the user's code raises: whose code it was, what went wrong, and on which line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from entrance_lens.errors import InputError
from entrance_lens.own.source_files import is_installed


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """`what` begins the message. `sys.exit` counts as a failure, or the study would end as if it had succeeded."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}".strip().rstrip(":.")
        raise InputError(f"{what} raised {cause}{_place(error)}. Mend it, and run the same command again.") from error


def _place(error: BaseException) -> str:
    """The last line of the user's that was running."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith("<frozen") and not is_installed(frame.filename):
            return f" ({Path(frame.filename).name}, line {frame.lineno})"
    return ""
