"""The training loop."""

import dataclasses
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from angaug import distributed
from angaug.errors import InputError
from angaug.training import checkpoint
from angaug.training.build import build_run
from angaug.training.config import LOCAL, Config, make_config
from angaug.training.folder import SUMMARY, claimed
from angaug.training.metrics import measure, validate
from angaug.training.ranks import joined, suggest_torchrun
from angaug.training.report import Report
from angaug.training.run import Run
from angaug.training.start import start_centres
from angaug.training.step import train_step


def command(config: Path | None, **flags: object) -> None:
    train(make_config(flags, config))


def train(config: Config) -> None:
    """Fills the run folder, going on from its checkpoint if it has one. Only rank 0 touches it."""
    with joined(config.device):
        _train(config)


def _train(config: Config) -> None:
    with ExitStack() as stack:
        first = distributed.rank() == 0
        # What fits depends on the cards, and a run must be able to move to others.
        wanted = first and not config.batch_size
        stored = distributed.from_first(
            checkpoint.stored_batch_size(config.out) if wanted else None
        )
        run = build_run(dataclasses.replace(config, batch_size=config.batch_size or stored))
        _check_that_ranks_agree(run)
        folder = stack.enter_context(claimed(config.out, config.recipe)) if first else Path()
        folder = distributed.from_first(folder)
        if not checkpoint.resume(run, folder):
            if config.init:
                labels = torch.from_numpy(run.faces.labels)
                start_centres(run.head, run.backbone, run.loader, labels)
            checkpoint.save_checkpoint(run, folder)
        if distributed.from_first(run.step == run.steps and (folder / SUMMARY).exists()):
            print(f"{folder} is finished already.\n" * first, end="")
            return
        suggest_torchrun(config.device, run.device)
        report = stack.enter_context(Report(run, folder)) if first else None
        _take_steps(run, folder, report, stack.enter_context(_stop_requests()))
        if report:
            report.finish()


def _check_that_ranks_agree(run: Run) -> None:
    settings = {k: v for k, v in run.config.as_dict().items() if k not in LOCAL}
    theirs, sets = distributed.from_first((settings, run.fingerprints))
    names = [name for name, value in settings.items() if theirs[name] != value]
    if names := names + checkpoint.other_sets(sets, run):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in names)
        raise InputError(f"rank {distributed.rank()} differs from rank 0 in {flags}")


def _take_steps(run: Run, folder: Path, report: Report | None, requests: list[int]) -> None:
    """A step is saved before it is recorded, so a run that goes on starts by recording."""
    _record(run, folder, report)
    asked = time.monotonic()
    for batch in run.batches():
        waited = time.monotonic() - asked
        if (result := train_step(run, batch)) is not None:
            run.unlogged.append(result)
        run.step += 1
        stops, images = distributed.numbers([len(requests), len(batch.indices)], run.device)
        if report:
            report.advance(sum(images), waited)
        if any(stops) or run.at_validation or run.step % (run.config.save_every or run.steps) == 0:
            if not run.skips.failing:
                checkpoint.save_checkpoint(run, folder)
            elif any(stops) or run.step == run.steps:
                raise checkpoint.diverged(run, folder)
        if any(stops):
            raise KeyboardInterrupt(f"at step {run.step}; --out {folder} continues it")
        _record(run, folder, report)
        asked = time.monotonic()


def _record(run: Run, folder: Path, report: Report | None) -> None:
    if not (run.at_validation or (run.unlogged and run.logs(run.step))):
        return
    if run.skips.hopeless:
        raise checkpoint.diverged(run, folder)
    metrics, run.unlogged = measure(run, run.unlogged), []
    scores = validate(run) if run.at_validation and not run.skips.failing else {}
    best = report is not None and report.is_best(scores)
    if run.at_validation and distributed.from_first(best):
        checkpoint.save_best(run, folder)
    if report:
        report.log(metrics, scores)


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for the step to end. A second Ctrl-C does not.

    A second SIGTERM is usual, as a scheduler sends one and torchrun passes on its own.
    """
    requests: list[int] = []

    def request(number: int, frame: object) -> None:
        if requests and number == signal.SIGINT:
            raise KeyboardInterrupt
        requests.append(number)
        os.write(2, b"\nSaving after this step...\n")  # print may be what was interrupted

    before = {each: signal.signal(each, request) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield requests
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
