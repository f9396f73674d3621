"""NumPy's and pandas' values as plain ones. Neither library is imported: whoever has such a value already did."""

import sys
from collections import Counter
from datetime import timedelta
from typing import Any


def from_numpy_or_pandas(value: Any) -> Any:
    """Give a simpler value for one of theirs, or `NotImplemented` for others. Raise `ValueError` if none is exact."""
    # Another thread may be half way through importing either.
    numpy: Any = sys.modules.get("numpy")
    if isinstance(value, (getattr(numpy, "ndarray", ()), getattr(numpy, "generic", ()))):
        return _from_numpy(numpy, value)
    if hasattr(pandas := sys.modules.get("pandas"), "__version__"):
        return _from_pandas(pandas, value)
    return NotImplemented


def _from_numpy(numpy: Any, value: Any) -> Any:
    kind, names = value.dtype.kind, value.dtype.names
    if value is numpy.ma.masked:
        return None
    if isinstance(value, numpy.ndarray):
        if not (names or kind in "Mm"):
            return value.tolist()
        # `tolist` would drop the names, and give a time in nanoseconds as a bare number.
        return list(value) if value.ndim else value[()]
    if names:
        return {name: value[name] for name in names}
    if kind in "Mm" and numpy.isnat(value):
        return None
    if kind == "M":
        return str(value)
    if kind not in "mfc":
        return value.item()
    # The nearest value that Python has a type for.
    near = value.astype({"m": "m8[us]", "f": "f8", "c": "c16"}[kind])
    if near != value and value == value:
        raise ValueError(f"{value!r} has more digits than can be sent")
    return near.item()


def _from_pandas(pandas: Any, value: Any) -> Any:
    if isinstance(value, pandas.DataFrame):
        return _rows(value)
    if isinstance(value, pandas.Series):
        return _from_series(pandas, value)
    if isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        return _cells(value)
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.Timestamp) and value.nanosecond:
        return value.isoformat()
    if isinstance(value, pandas.Timestamp):
        return value.to_pydatetime()
    if isinstance(value, pandas.Timedelta):
        return value.isoformat() if value.nanoseconds else timedelta(value.days, value.seconds, value.microseconds)
    return str(value) if isinstance(value, pandas.Period | pandas.Interval) else NotImplemented


def _rows(frame: Any) -> list[dict[str, Any]]:
    """Give an object for each row. The index comes first, unless it only numbers the rows or repeats a column."""
    columns = [(_key(label), _cells(column)) for label, column in frame.items()]
    index, by_name = frame.index, dict(columns)
    if index.names != [None] or index.dtype.kind not in "iu":
        for level, name in reversed(list(enumerate(index.names))):
            key = _key(name) if name is not None else "index" if index.nlevels == 1 else f"level_{level}"
            if by_name.get(key) != (labels := _cells(index.get_level_values(level))):
                columns.insert(0, (key, labels))
    keys = [key for key, _ in columns]
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"the frame has two columns called {repeated[0]!r}, counting its index")
    if not columns:
        return [{} for _ in index]
    return [dict(zip(keys, row, strict=True)) for row in zip(*(cells for _, cells in columns), strict=True)]


def _from_series(pandas: Any, series: Any) -> Any:
    """Give a list if the labels are 0, 1, 2 and so on, an object if they can be its keys, and else rows."""
    index = series.index
    if index.names == [None] and index.equals(pandas.RangeIndex(len(index))):
        return _cells(series)
    if index.nlevels == 1 and not index.hasnans:
        members = dict(zip(map(_key, index), _cells(series), strict=True))
        if len(members) == len(series):
            return members
    name = series.name if series.name not in (None, *index.names) else "value"
    return _rows(series.to_frame(name).rename_axis("index") if index.names == [None] else series.to_frame(name))


def _cells(column: Any) -> list[Any]:
    """List a column's values, with None for each that is missing."""
    cells: list[Any] = column.tolist()
    if hasattr(column, "levels"):
        return cells
    missing = column.isna()
    return (
        [None if gap else cell for cell, gap in zip(cells, missing.tolist(), strict=True)] if missing.any() else cells
    )


def _key(label: Any) -> str:
    """Spell a label as a member's name. The levels of a column such as ("price", "sum") are joined by dots."""
    if isinstance(label, tuple):
        return ".".join(filter(None, map(_key, label)))
    return str(label.isoformat() if hasattr(label, "isoformat") else label)
