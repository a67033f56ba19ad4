"""A comparison as Markdown and as CSV."""

import csv
import io
import itertools
import re

from angaug.comparison.intervals import Estimate
from angaug.comparison.plan import Row, Test
from angaug.comparison.results import Results
from angaug.evaluation.results import label


def _text(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]&~$])", r"\\\1", " ".join(text.split()))


def _cell(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return "failed"
    mean, low, high = (f"{100 * value:{sign}.1f}" for value in estimate[:3])
    return f"{mean} ({low} to {high})"


def _seeds(results: Results, row: Row) -> str:
    notes = {"failed": results.failed(row), "collapsed": results.collapsed(row)}
    shown = (f"{count} {note}" for note, count in notes.items() if count)
    return ", ".join([str(len(row.jobs) - notes["failed"]), *shown])


def _table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def markdown(results: Results, tests: list[Test]) -> str:
    first, *others = results.rows
    parts = ["In percent, with 95% intervals that resample the identities and the seeds."]
    for test in tests:
        keys = results.keys(test)
        means = [
            [_text(row.label), _seeds(results, row)]
            + [_cell(results.mean(row, test, key)) for key in keys]
            for row in results.rows
        ]
        parts += [f"## {test.name}", _table(["", "Seeds", *map(label, keys)], means)]
        differences = [
            [_text(row.label)]
            + [_cell(results.difference(first, row, test, key), "+") for key in keys]
            for row in others
        ]
        if others and keys:
            header = [f"Lead of {_text(first.label)} over", *map(label, keys)]
            parts.append(_table(header, differences))
    if results.failures:
        reasons = (f"- {name}: {_text(why)}" for name, why in sorted(results.failures.items()))
        parts += ["## Failed runs", "\n".join(reasons)]
    return "\n\n".join(parts) + "\n"


def _numbers(estimate: Estimate | None) -> list[object]:
    return [*(round(x, 5) for x in estimate[:3]), estimate.seeds] if estimate else ["", "", "", 0]


def as_csv(results: Results, tests: list[Test]) -> str:
    """A line with `minus` is a paired difference. Every label starts with a method's name, and a
    benchmark's with a letter or a digit, so a spreadsheet takes none for a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["benchmark", "figure", "row", "minus", *Estimate._fields, "failed"])
    for test in tests:
        for key in results.keys(test) or [""]:
            for row in results.rows:
                numbers = _numbers(results.mean(row, test, key))
                writer.writerow([test.name, key, row.label, "", *numbers, results.failed(row)])
            for row, other in itertools.combinations(results.rows, 2):
                if row.variant == other.variant or row.swept == other.swept:
                    numbers = _numbers(results.difference(row, other, test, key))
                    writer.writerow([test.name, key, row.label, other.label, *numbers, ""])
    return text.getvalue()
