"""Gives the columns of a delimited file their types, also where numbers are written as in a spreadsheet's locale."""

from __future__ import annotations

import io
import re
from typing import Any

MAX_EXACT_FLOAT = 2**53
GROUP_SEPARATORS = "\u00a0\u202f\u2019'"
NUMBER_PATTERNS = {
    mark: rf"[-+]?(?:\d+|[1-9]\d{{0,2}}(?:[{other}{GROUP_SEPARATORS}]\d{{3}})+)(?:[{mark}]\d+)?(?:[eE][-+]?\d+)?"
    for mark, other in (".,", ",.")
}
"""By decimal mark."""
SPREADSHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!")
TOTAL_LABEL = re.compile(r"(grand )?totals?:?|sum(me)?:?|gesamt:?", re.IGNORECASE)


def parse_cells(text: str, delimiter: str) -> Any:
    """`text` is the file as regular CSV, and `delimiter` the one that it had. Raises ValueError."""
    import pandas

    frame = pandas.read_csv(io.StringIO(text), low_memory=False)
    # With commas between the fields, a point is a decimal mark.
    names = [
        name
        for name, column in frame.items()
        if column.dtype.kind == "O"
        or (column.dtype.kind == "f" and (delimiter != "," or (column.abs() >= MAX_EXACT_FLOAT).any()))
    ]
    if names:
        cells = pandas.read_csv(io.StringIO(text), dtype=str, usecols=names)
        columns = {name: cells[name].dropna().str.strip() for name in names}
        marks = {name: _find_decimal_marks(column) for name, column in columns.items()}
        point_columns = [name for name, dtype in frame.dtypes.items() if dtype.kind == "f" and name not in columns]
        file_marks = {"." for name in point_columns if (frame[name] % 1 > 0).any()}
        file_marks |= {mark for name in names if (mark := _find_proven_mark(columns[name], marks[name]))}
        for name, column in columns.items():
            if mark := _choose_decimal_mark(name, column, marks[name], file_marks, delimiter):
                frame[name] = _parse_numbers(column, mark, frame.index)
            elif len(errors := column[column.isin(SPREADSHEET_ERRORS)]):
                raise ValueError(f"column {name!r} holds the spreadsheet error {errors.iloc[0]}")
        _check_units_row(frame)
        _check_total_row(frame)
    return frame


def _find_decimal_marks(column: Any) -> str:
    """Return those with which every cell is a number."""
    return "".join(
        mark
        for mark, pattern in NUMBER_PATTERNS.items()
        if len(column) and re.fullmatch(pattern, column.iloc[0]) and column.str.fullmatch(pattern).all()
    )


def _find_proven_mark(column: Any, marks: str) -> str:
    """`1.5` proves its mark. `192.168.100.200` is valid with only a decimal comma, and proves nothing."""
    return marks if len(marks) == 1 and column.str.contains(marks, regex=False).any() else ""


def _choose_decimal_mark(name: str, column: Any, marks: str, file_marks: set[str], delimiter: str) -> str:
    """Return "" to leave the column as pandas read it."""
    if not marks:
        return ""
    if mark := _find_proven_mark(column, marks):
        is_list = mark == delimiter == "," and "." in file_marks  # as in "3,4"
        return "" if is_list else mark
    if not len(separated := column[column.str.contains("[.,]")]):
        return "."
    if len(marks) == 1:
        return marks if marks == "." or file_marks == {","} else ""
    if len(file_marks) == 1:
        return min(file_marks)
    example = separated.iloc[0]
    if delimiter != ";" and "," not in example:
        return "."
    raise ValueError(
        f"column {name!r} holds {example!r}, which could be {re.sub('[.,]', '', example)} or a decimal number; "
        "save the file without thousands separators, or with commas between fields and decimal points"
    )


def _parse_numbers(column: Any, mark: str, index: Any) -> Any:
    import pandas

    separators = GROUP_SEPARATORS + ("," if mark == "." else ".")
    plain = column.str.replace(f"[{separators}]", "", regex=True).str.replace(",", ".")
    if plain.str.contains("[.eE]").any():
        return plain.map(float).reindex(index)
    integers = pandas.Series(pandas.array(list(map(int, plain))), plain.index)
    if integers.dtype.kind not in "iu":
        return column.reindex(index)
    if len(integers) == len(index):
        return integers.astype(integers.dtype.numpy_dtype)
    return (integers if integers.abs().max() >= MAX_EXACT_FLOAT else integers.astype(float)).reindex(index)


def _check_units_row(frame: Any) -> None:
    if len(frame) < 3 or any(column.notna().iloc[0] for _, column in frame.select_dtypes("number").items()):
        return
    for name, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        first, rest = column.iloc[0], column.iloc[1:].dropna().astype(str).str.strip()
        if isinstance(first, str) and len(rest) > 1 and _find_decimal_marks(rest) and not re.match(r"[-+]?\d", first):
            raise ValueError(f"column {name!r} has {first!r} above its numbers; the file must have one header row")


def _check_total_row(frame: Any) -> None:
    import numpy

    labels = [cell for cell in frame.iloc[-1] if isinstance(cell, str)] if len(frame) > 2 else []
    if labels and TOTAL_LABEL.fullmatch(labels[0].strip()):
        numbers = frame.select_dtypes("number").astype(float)
        if numpy.isclose(numbers.iloc[:-1].sum(), numbers.iloc[-1]).any():
            raise ValueError(f"the last row, {labels[0]!r}, is the sum of the others; remove it")
