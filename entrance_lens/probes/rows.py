"""What a probe returned, as a table that can be stored."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from entrance_lens.errors import InputError
from entrance_lens.runs.parts import require_storable


def as_table(rows: Any, probe: str) -> pd.DataFrame:
    """Tensors become numbers or lists, as do arrays of several dimensions."""
    if rows is None:
        raise InputError(f"The probe '{probe}' returned nothing. Return its rows.")
    if isinstance(rows, pd.DataFrame | Mapping):
        table = _frame(rows, probe)
    elif isinstance(rows, Iterable) and not isinstance(rows, str) and getattr(rows, "ndim", 1) > 0:
        table = _frame(list(rows), probe)  # A generator runs here, and its errors are its own.
    else:
        raise _no_rows(rows, probe)
    if not table.columns.is_unique:
        raise InputError(f"The probe '{probe}' returned two columns of one name. Rename one.")
    for column in table.columns[table.dtypes == "object"]:
        if any(map(_needs_a_list, table[column])):
            table[column] = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in table[column]]
    require_storable(table, [probe])
    return table


def _frame(rows: Any, probe: str) -> pd.DataFrame:
    try:
        return pd.DataFrame(rows).copy(deep=False)
    except (ValueError, TypeError, AttributeError, RuntimeError):
        raise _no_rows(rows, probe) from None


def _needs_a_list(cell: Any) -> bool:
    is_tensor = hasattr(cell, "detach")
    return is_tensor or getattr(cell, "ndim", 1) != 1


def _no_rows(returned: Any, probe: str) -> InputError:
    return InputError(
        f"The probe '{probe}' returned {reprlib.repr(returned)}. Return rows: a DataFrame, or a dict for each."
    )
