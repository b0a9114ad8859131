"""Reads an uploaded table as a pandas frame: CSV as spreadsheets save it, JSON, Parquet or Arrow, gzipped or not."""

from __future__ import annotations

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

from cortexgrid_nb.protocol import frames
from cortexgrid_nb.protocol.codec import MAX_REQUEST_BYTES
from cortexgrid_nb.records import format_size
from cortexgrid_nb.runtime.replica.http.table_cells import MAX_EXACT_FLOAT, parse_cells

DELIMITERS = ",;\t|"
SAMPLE_LENGTH = 16_384
ENCODINGS = [f"cp{number}" for number in (*range(1250, 1259), 874, 932, 949)]
ENCODINGS += ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5", "mac-roman"]
"""Those that spreadsheets save. With fewer candidates, a short text is detected more reliably."""


def create_frame(value: Any) -> Any:
    """Take what `pandas.DataFrame` takes, or an object of `columns`, `data` and `index`."""
    import pandas

    is_split = isinstance(value, dict) and {"columns", "data"} <= value.keys() <= {"columns", "data", "index"}
    arguments = value if is_split else {"data": value}
    try:
        frame = pandas.DataFrame(**arguments)
    except TypeError as error:
        raise ValueError(f"expected a list of records, or an object of columns and data: {error}") from error
    for index, dtype in enumerate(frame.dtypes if isinstance(value, list | dict) else ()):
        # A missing value makes a column of integers one of floats, which rounds the large ones.
        if dtype.kind == "f" and (abs(frame.iloc[:, index].to_numpy()) >= MAX_EXACT_FLOAT).any():
            exact = pandas.array(pandas.DataFrame(**arguments, dtype=object).iloc[:, index].tolist())
            if exact.dtype.kind in "iu":
                frame.isetitem(index, exact)
    return frame


def read_table(data: bytes) -> Any:
    """Raises ValueError, with the cause, for a file that has no single reading."""
    if data.startswith(b"\x1f\x8b"):
        data = _decompress(data)
    if data.startswith((b"PAR1", b"ARROW1")):
        return _read_arrow_file(data)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("the file is a spreadsheet workbook or a ZIP archive; save the sheet as CSV")
    text = _decode_text(data)
    if re.match(r'\s*(\[\s*[\[{\]]|\{\s*")', text):
        try:
            return create_frame(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"the file starts like JSON, but is not valid: {error}") from None
    return _read_delimited(text)


def _decompress(data: bytes) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_REQUEST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"the file is not valid gzip: {error}") from None
    if len(data) > MAX_REQUEST_BYTES:
        raise ValueError(f"the file exceeds {format_size(MAX_REQUEST_BYTES)} once decompressed")
    return data


def _read_arrow_file(data: bytes) -> Any:
    import pyarrow.feather
    import pyarrow.parquet

    reader = pyarrow.parquet if data.startswith(b"PAR1") else pyarrow.feather
    try:
        return frames.to_pandas(reader.read_table(pyarrow.BufferReader(data)))
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError(f"the Parquet or Arrow file is damaged: {error}") from None


def _decode_text(data: bytes) -> str:
    import chardet

    try:
        if b"\0" not in data[:4]:  # UTF-16 of ASCII is valid UTF-8 too
            return data.decode("utf-8-sig")
        start = 0
    except UnicodeDecodeError as error:
        start = 0 if error.start < SAMPLE_LENGTH else data.rfind(b"\n", 0, error.start) + 1
    encoding = chardet.detect(data[start:], include_encodings=ENCODINGS)["encoding"]
    try:
        return data.decode(encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise ValueError("the file is not text in one encoding; save it as CSV in UTF-8") from None


def _detect_delimiter(text: str) -> str:
    import clevercsv

    sample = text if len(text) <= SAMPLE_LENGTH else text[: text.rfind("\n", 0, SAMPLE_LENGTH) + 1 or SAMPLE_LENGTH]
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=DELIMITERS)
    delimiter, lines = dialect.delimiter if dialect else "", sample.strip().splitlines() or [""]
    if delimiter and (delimiter in lines[0] or 2 * sum(delimiter in line for line in lines) > len(lines)):
        return str(delimiter)
    # Otherwise it is punctuation in some cells, and only the header can tell.
    return max(DELIMITERS, key=lines[0].count)


def _read_delimited(text: str) -> Any:
    if (index := text.find("\0")) >= 0:  # pandas would cut the cell there
        raise ValueError(f"line {text.count(chr(10), 0, index) + 1} has a NUL character; send a text file, such as CSV")
    hint = re.match(r'"?sep=(.)"?(?=[\r\n])', text)  # Excel's way to state the delimiter
    text = text[hint.end() :] if hint else text
    delimiter = hint[1] if hint else _detect_delimiter(text)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_REQUEST_BYTES))
    csv.writer(normalized := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(_read_rows(text, delimiter))
    return parse_cells(normalized.getvalue(), delimiter)


def _read_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    """Yield the header, and then the rows that are not empty, with one cell for each of its columns."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = (row for row in reader if "".join(row).strip())
    if not (header := [name.strip() for name in next(rows, [])]):
        raise ValueError("the file is empty")
    header_line = reader.line_num
    named_indexes = [index for index, name in enumerate(header) if name]
    # The first column may be an index, to which pandas and R give no name.
    indexes = [0, *named_indexes] if not header[0] else named_indexes
    yield [header[index] for index in indexes]
    for row in rows:
        if len(row) <= indexes[-1]:
            raise ValueError(
                f"line {reader.line_num} has {len(row)} field(s); the header in line {header_line} has {len(header)}"
            )
        if len(row) > len(indexes):
            if stray := next((i + 1 for i, cell in enumerate(row) if cell.strip() and i not in indexes), None):
                raise ValueError(
                    f"line {reader.line_num} has a value in field {stray}, for which the header in line {header_line} "
                    f"has no name; remove any title above the header, and quote values that contain {delimiter!r}"
                )
            row = [row[index] for index in indexes]
        yield row
