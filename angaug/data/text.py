"""Lists as people save them: any of the usual separators, blank rows, and a title or a header."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from angaug.data.images import SUFFIXES
from angaug.errors import InputError

_MOST_BYTES = 2**32
_MOST_HEADINGS = 10
_BLANK = ',;|"' + "".join(filter(str.isspace, map(chr, range(0x3001))))  # all of Unicode's spaces
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's #N/A or #REF!
# A path ends at its suffix, so it may hold spaces and commas whatever the separator is.
_PATH = re.compile(
    rf'([^\t"]{{1,4096}}?(?:{"|".join(map(re.escape, SUFFIXES))}))(?:[\s,;|"]+|$)', re.IGNORECASE
)


class Line(NamedTuple):
    path: Path
    number: int
    text: str

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.number}: {problem}, got {self.text[:120]!r}")

    def cells(self) -> list[str]:
        """Empty cells are kept, unless blanks are the separator."""
        separator = next((each for each in "\t;|," if each in self.text), None)
        cells = self.text.split(separator)
        if separator and '"' in self.text:
            cells = next(csv.reader([self.text], delimiter=separator, skipinitialspace=True))
        return [cell.strip(_BLANK) for cell in cells]

    def fields(self) -> list[str]:
        return [cell for cell in self.cells() if cell]

    def images(self, count: int) -> tuple[list[str], str]:
        """Up to `count` image paths that start the line, and the rest of it."""
        paths: list[str] = []
        rest = self.text.lstrip(_BLANK)
        if rest[:2] in ("0\t", "1\t"):  # InsightFace's .lst starts with an "aligned" flag
            rest = rest[2:]
        while len(paths) < count and (match := _PATH.match(rest)):
            paths.append(match[1].replace("\\", "/").removeprefix("./"))
            rest = rest[match.end() :]
        return paths, rest.rstrip(_BLANK)


def check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    if not 0 < path.stat().st_size <= _MOST_BYTES:
        raise InputError(f"{path} is {'over 4 GiB' if path.stat().st_size else 'empty'}")


def lines(path: Path) -> Iterator[Line]:
    """Those that are not blank."""
    check_file(path)
    with path.open(encoding="utf-8-sig") as file:
        try:
            for number, text in enumerate(iter(lambda: file.readline(2**16), ""), 1):
                if "\0" in text:
                    raise InputError(f"{path}, line {number}: not UTF-8 text")
                if text.strip(_BLANK):
                    yield Line(path, number, text.strip(" \r\n"))
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path} is not UTF-8 text ({error.reason}); save it as that"
            ) from None


def rows[Row](
    path: Path, parse: Callable[[Line], Row | None], form: str
) -> Iterator[tuple[Line, Row]]:
    """`parse` gives None for a line that is not a row. That is a heading if it comes before any
    row, and otherwise an error."""
    headings: list[Line] = []
    started = False
    for line in lines(path):
        if _COMMENT.match(line.text):
            continue
        if (row := parse(line)) is not None:
            for heading in () if started else headings:
                if _is_like(heading, line):
                    raise heading.error(f"expected {form}")
            started = True
            yield line, row
        elif started:
            raise line.error(f"expected {form}")
        else:
            headings.append(line)
            if len(headings) > _MOST_HEADINGS:
                break
    if not started:
        raise headings[-1].error(f"expected {form}") if headings else InputError(f"{path} is empty")


def _is_like(heading: Line, row: Line) -> bool:
    """Whether it is rather a damaged row: as many fields, and a number where the row has one."""
    ours, theirs = heading.fields(), row.fields()
    return len(ours) == len(theirs) > 1 and any(
        None not in (whole(a), whole(b)) for a, b in zip(ours, theirs, strict=True)
    )


def numbers(line: Line, text: str) -> list[float]:
    """The rest of a line. Between semicolons or tabs, a comma is a decimal point."""
    if ";" in text or "\t" in text:
        text = text.replace(",", ".")
    try:
        values = [float(each) for each in re.findall(r'[^\s,;|"]+', text)]
    except ValueError:
        raise line.error("expected numbers") from None
    if not all(abs(value) < 1e9 for value in values):
        raise line.error("expected finite numbers")
    return values


def whole(text: str) -> int | None:
    """Also 007, 7.0 and 7.00e+02. Not 7.000 or 7e+02, which may be 7000 and 713."""
    if match := re.fullmatch(r"([0-9]{1,18})(?:[.,](?!000$)0+)?", text):
        return int(match[1])
    if match := re.fullmatch(r"([0-9])\.?([0-9]*)[eE]\+?(0?[0-9]|1[0-7])", text):
        first, digits, power = match[1], match[2], int(match[3])
        if len(digits) >= power and not digits[power:].strip("0"):
            return int(first + digits[:power])
    return None


def same_flag(line: Line, text: str) -> bool:
    word = str(whole(text)) if whole(text) is not None else text.lower()
    if word not in ("1", "true", "yes", "same", "0", "-1", "false", "no", "different"):
        raise line.error("expected 1 for the same person or 0 for different ones")
    return word in ("1", "true", "yes", "same")


def integer_table(path: Path, columns: int) -> NDArray[np.int64]:
    """Quick enough for tens of millions of rows."""

    def parse(line: Line) -> list[int | None] | None:
        values = list(map(whole, line.fields()))
        if values[0] is not None and (len(values) != columns or None in values):
            raise line.error(f"expected {columns} whole numbers")
        return None if None in values else values

    form = f"{columns} whole numbers"
    first = next(rows(path, parse, form))[0]
    data = path.read_bytes().translate(bytes.maketrans(b',;|"', b"    "))
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")
    try:
        with warnings.catch_warnings(action="error"):
            table = np.loadtxt(text, np.int64, comments=None, skiprows=first.number - 1, ndmin=2)
        if table.shape[1] == columns and table.min() >= 0:
            return table
    except (ValueError, Warning):
        pass
    # Line by line, which names the line that is wrong.
    return np.fromiter((row for _, row in rows(path, parse, form)), np.dtype((np.int64, columns)))
