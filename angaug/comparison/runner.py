"""Trains and scores each run in a process of its own, so that none can take the others down."""

import dataclasses
import json
import multiprocessing
import os
import sys
import threading
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from angaug.comparison.plan import Job, Test
from angaug.comparison.scores import add_scores, missing, read_scores
from angaug.data.parallel import cores
from angaug.errors import exit_status
from angaug.training import hardware
from angaug.training.folder import SUMMARY
from angaug.training.inference import score
from angaug.training.loop import train


def pick_slots(devices: list[str] | None, jobs: int | None) -> list[str]:
    """The device of each run that goes at once: one to a card, or up to four on a CPU."""
    if not devices:
        found = hardware.pick_device("auto")
        cards = torch.cuda.device_count() if found.type == "cuda" else 0
        devices = [f"cuda:{index}" for index in range(cards)] or [found.type]
    kinds = {hardware.pick_device(name).type for name in devices}
    jobs = jobs or (min(4, cores()) if kinds == {"cpu"} else len(devices))
    return [devices[at % len(devices)] for at in range(jobs)]


def run_all(jobs: list[Job], tests: list[Test], out: Path, slots: list[str]) -> dict[str, str]:
    """Returns why each run that failed did."""
    waiting = [job for job in jobs if missing(read_scores(out, job), tests)]
    done, failures = len(jobs) - len(waiting), {}
    print(f"{len(jobs)} runs, of which {done} are finished; {len(slots)} at a time", flush=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])  # which an optimiser imports
    free, threads = list(slots), max(1, cores() // len(slots))
    running: dict[int, tuple[BaseProcess, Job, str]] = {}
    (out / "runs").mkdir(exist_ok=True)
    try:
        while waiting or running:
            while waiting and free:
                job, device = waiting.pop(0), free.pop(0)
                started = context.Process(target=_work, args=(job, tests, out, device, threads))
                started.start()
                running[started.sentinel] = started, job, device
            for sentinel in set(running) & set(wait(running)):
                process, job, device = running.pop(sentinel)
                process.join()
                free.append(device)
                if process.exitcode:
                    failures[job.name] = _reason(_log(out, job), process.exitcode)
                done += 1
                state = f"failed: {failures[job.name]}" if process.exitcode else "finished"
                print(f"[{done}/{len(jobs)}] {job.name} {state}", flush=True)
    finally:
        for process, *_ in running.values():
            process.terminate()  # which makes it save a checkpoint
        for process, *_ in running.values():
            process.join()
    return failures


def _log(out: Path, job: Job) -> Path:
    return out / "runs" / f"{job.name}.log"


def _reason(log: Path, status: int) -> str:
    if status < 0 or not log.exists():
        return f"it ended with status {status}"
    return log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("error: ")


def _follow_parent() -> None:
    """A killed comparison must leave no run behind, holding its folder."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(job: Job, tests: list[Test], out: Path, device: str, threads: int) -> None:
    os.setpgrp()  # Ctrl-C goes to the comparison, which passes it on once
    threading.Thread(target=_follow_parent, daemon=True).start()
    with _log(out, job).open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    torch.set_num_threads(threads)
    hardware.prepare_process()
    folder = out / "runs" / job.name
    workers = hardware.pick_workers(hardware.pick_device(device), job.config.workers, threads)
    config = dataclasses.replace(job.config, out=folder, device=device, workers=workers)

    def train_and_score() -> None:
        train(config)
        summary = json.loads((folder / SUMMARY).read_bytes())
        for test in missing(read_scores(out, job), tests):
            add_scores(out, job, test, score(folder, test.read(config), config), summary)

    sys.exit(exit_status(train_and_score))
