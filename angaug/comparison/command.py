"""`angaug compare`."""

from pathlib import Path
from typing import Any

from angaug.comparison import plan, tables
from angaug.comparison.plots import plot
from angaug.comparison.results import Results
from angaug.comparison.runner import pick_slots, run_all
from angaug.errors import InputError, TrainingError
from angaug.files import replacing
from angaug.training.folder import locked


def compare(
    methods: list[str],
    seeds: list[int],
    sweep: list[str],
    benchmark: list[list[str]],
    out: Path,
    name: str,
    devices: list[str] | None,
    jobs: int | None,
    config: Path | None,
    **flags: Any,
) -> None:
    plan.check_name("--name", name)
    if jobs is not None and not 1 <= jobs <= 1024:
        raise InputError(f"--jobs must be from 1 to 1024, got {jobs}")
    rows = plan.plan(methods, seeds, sweep, flags, config)
    tests, slots = plan.read_tests(benchmark, rows[0].jobs[0].config), pick_slots(devices, jobs)
    # Seed by seed, so that a comparison that is cut short has something of every row.
    runs = {job.name: job for each in zip(*(row.jobs for row in rows), strict=True) for job in each}
    with locked(out):
        results = Results(rows, out, run_all(list(runs.values()), tests, out, slots))
        shown = tables.markdown(results, tests)
        for suffix, text in (("md", shown), ("csv", tables.as_csv(results, tests))):
            with replacing(out / f"{name}.{suffix}") as file:
                file.write(text.encode())
        for test in filter(results.keys, tests):
            plot(results, test, out / f"{name}-{test.name}.png")
    print(f"\n{shown}\nThe tables and plots: {out / name}*")
    if results.failures:
        raise TrainingError(
            f"{len(results.failures)} of {len(runs)} runs failed, and their logs are in "
            f"{out / 'runs'}. Repeat the command to try them again"
        )
