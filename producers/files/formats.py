"""Reads events from JSON Lines, JSON, CSV and TSV files, as people really save them."""

import csv
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import ijson

from stepline.schemas.errors import JsonError, SteplineError
from stepline.schemas.support import exact_json, log
from stepline.tools.contracts.pointers import MISSING, find

MAX_LINE_CHARS = 1024 * 1024
_MAX_INDENTED_CHARS = 8 * MAX_LINE_CHARS
_DELIMITERS = ",;\t|"
_LINES_SAMPLED = 50

Numbered = Iterator[tuple[int, Any]]


FORMATS = ("jsonl", "json", "csv", "tsv")
STANDARD_INPUT = Path("-")


def format_of(path: Path) -> str:
    suffix = (
        "jsonl" if path == STANDARD_INPUT else path.suffix.lower()[1:].replace("ndjson", "jsonl")
    )
    if suffix not in FORMATS:
        raise SteplineError(
            f"Cannot tell the format of {path}. End its name in .jsonl, .json, .csv or .tsv."
        )
    return suffix


def read_events(path: Path, format: str | None = None) -> Numbered:
    """Each event with its line."""
    readers: dict[str, Callable[[Path, TextIO], Numbered]] = {
        "jsonl": _json_lines,
        "json": _document,
        "csv": lambda path, file: _table(path, file, _DELIMITERS),
        "tsv": lambda path, file: _table(path, file, "\t" + _DELIMITERS),
    }
    read = readers[format or format_of(path)]
    try:
        with open(
            os.dup(0) if path == STANDARD_INPUT else path, encoding="utf-8-sig", newline=""
        ) as file:
            yield from read(path, file)
    except OSError as error:
        raise SteplineError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SteplineError(f"{path} is not UTF-8. Save it as UTF-8 and try again.") from None


def field(event: Any, name: str) -> Any:
    """A top-level field by its name in any case, or what a JSON Pointer names, or None."""
    if not isinstance(event, dict):
        return None
    if name in event or not name.startswith("/"):
        return event[name] if name in event else event.get(name.lower())
    found = find(event, name)
    return event.get(name[1:].lower()) if found is MISSING else found


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARS:
            raise SteplineError(f"{path}:{number}: the line is over {MAX_LINE_CHARS} characters.")
        yield line


def _json_lines(path: Path, file: TextIO) -> Numbered:
    for number, line in enumerate(_lines(path, file), 1):
        if line.strip():
            try:
                yield number, exact_json.loads(line.strip())
            except JsonError as error:
                raise SteplineError(
                    f"{path}:{number}: this line is not one JSON value ({error}). "
                    "If the input is not JSON Lines, name its --format."
                ) from None


class _Feed:
    """Hands the parser a line at a time, so that the line of an event or an error is known."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path = path
        self._file = file
        self._at_line_start = True
        self.line = 0
        self.since_event = 0

    def read(self, size: int) -> bytes:
        text = self._file.readline(size)
        if text:
            self.line += self._at_line_start
            self._at_line_start = text.endswith(("\n", "\r"))
        self.since_event += len(text)
        if self.since_event > _MAX_INDENTED_CHARS:
            raise SteplineError(f"{self._path}:{self.line}: an event is too large for Kafka.")
        return text.encode()


def _document(path: Path, file: TextIO) -> Numbered:
    feed = _Feed(path, file)
    try:
        first = next(parsed := ijson.parse(feed))
        prefix = "item" if first[1] == "start_array" else ""
        for event in ijson.items(itertools.chain([first], parsed), prefix):
            feed.since_event = 0
            yield feed.line, exact_json.loads(exact_json.dumps(event))
    except (ijson.JSONError, JsonError, ArithmeticError, SystemError) as error:
        problem = str(error).splitlines()[0].rstrip(".")
        hint = " If each line is an event, end its name in .jsonl." * ("trailing" in problem)
        raise SteplineError(f"{path}:{feed.line}: this is not JSON: {problem}.{hint}") from None


def _table(path: Path, file: TextIO, delimiters: str) -> Numbered:
    csv.field_size_limit(MAX_LINE_CHARS)
    lines = _lines(path, file)
    sample = list(itertools.islice(lines, _LINES_SAMPLED))
    delimiter, width = _layout(sample, delimiters)
    reader = csv.reader(
        itertools.chain(sample, lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    header: list[str] = []
    number = header_line = 1
    try:
        for row in reader:
            cells = [cell.replace("\r\n", "\n") for cell in row]
            filled = _filled_width(cells)
            if filled and not header:
                if filled == 1 < width or (cells[0].startswith("#") and filled != width):
                    log.warning("passed over a title above the header", file=str(path), line=number)
                else:
                    header, header_line = _header(path, number, cells[:filled]), number
            elif filled:
                if filled > len(header) or len(cells) < len(header):
                    raise SteplineError(
                        f"{path}:{number}: the row has {len(cells)} cells, but the header, line "
                        f"{header_line}, names {len(header)}. Quote any cell that holds "
                        f"{delimiter!r}, and remove notes."
                    )
                yield number, dict(zip(header, cells, strict=False))
            number = reader.line_num + 1
    except csv.Error as error:
        raise SteplineError(f"{path}:{number}: {error}. Check this row's quotes.") from None


def _filled_width(cells: list[str]) -> int:
    if cells and cells[-1].strip():
        return len(cells)
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _layout(sample: list[str], delimiters: str) -> tuple[str, int]:
    """The delimiter that splits the most rows into the same number of cells, and that number."""
    best = (0, ",", 1)
    for delimiter in delimiters:
        rows = [row for row in csv.reader(sample, delimiter=delimiter) if _filled_width(row)]
        for width, count in Counter(map(len, rows)).most_common(1):
            if width > 1 and count > best[0]:
                best = (count, delimiter, max(_filled_width(r) for r in rows if len(r) == width))
    return best[1:]


def _header(path: Path, number: int, cells: list[str]) -> list[str]:
    names = [cell.strip().lower() or f"column{place}" for place, cell in enumerate(cells, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise SteplineError(f"{path}:{number}: two columns are named '{name}'. Rename one.")
    return names
