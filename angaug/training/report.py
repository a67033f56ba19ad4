"""What a run tells its user: the banner, the progress bar, metrics.jsonl and summary.json."""

import json
import sys
import time
from pathlib import Path
from typing import Any, Self

import torch
from tqdm import tqdm

from angaug import distributed
from angaug.data.inspection import describe_long_tail, long_tail
from angaug.evaluation.results import label
from angaug.files import replacing
from angaug.heads.augmented import AugmentedMarginHead
from angaug.ops.selection import choose
from angaug.training.board import Board
from angaug.training.folder import BOARD, CURVES, METRICS, SUMMARY
from angaug.training.plots import plot_curves
from angaug.training.run import Run

FORMAT_VERSION = 1
# The mean cosine between embeddings and all centres is near 0 in a sound run.
_COLLAPSED = -0.3


class Report:
    def __init__(self, run: Run, folder: Path) -> None:
        self.run, self.folder, self.backend = run, folder, _describe_backend(run)
        self.history = _cut_metrics(folder / METRICS, run.step)
        self.scores: dict[str, float | None] = {}
        earlier_seconds = self.history[-1]["seconds"] if self.history else 0
        self.collapsed, self.started = False, time.monotonic() - earlier_seconds
        self.board = Board(folder / BOARD, run.step) if run.config.tensorboard else None
        self.waited, self.logged_at = 0.0, time.monotonic()  # for data, since the last line
        print(_banner(run, self.backend, self.folder), flush=True)
        _warn_of_shared_identities(run)
        self.bar = tqdm(
            total=run.steps * run.batch_size,
            initial=run.step * run.batch_size,
            unit=" images",
            bar_format="{percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left{postfix}",
            mininterval=0.2 if sys.stderr.isatty() else 15,
            smoothing=0.05,
            dynamic_ncols=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        if self.board:
            self.board.close()

    def advance(self, images: int, waited_seconds: float) -> None:
        self.waited += waited_seconds
        self.bar.update(images)

    def is_best(self, scores: dict[str, float | None]) -> bool:
        """By the benchmark's first figure that it can resolve."""
        for key, value in scores.items():
            if value is not None:
                return all(value > row[key] for row in self.history if row.get(key) is not None)
        return False

    def log(self, metrics: dict[str, float], scores: dict[str, float | None]) -> None:
        run = self.run
        row: dict[str, Any] = {"step": run.step, "epoch": run.step / run.steps_per_epoch}
        row |= {"seconds": round(time.monotonic() - self.started, 2), **metrics, **scores}
        self.history.append(row)
        with (self.folder / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        if self.board:
            share = self.waited / (time.monotonic() - self.logged_at)
            self.board.add(run.step, metrics | {"data_wait_share": share}, scores)
        self.waited, self.logged_at = 0.0, time.monotonic()
        if "loss" in row:
            status = f"step {run.step}/{run.steps}, loss {row['loss']:.3f}"
            self.bar.set_postfix_str(status, refresh=False)
            was_collapsed, self.collapsed = self.collapsed, row["mean_cosine"] < _COLLAPSED
            if self.collapsed and not was_collapsed:
                tqdm.write(self._collapse_warning(), file=sys.stderr)
        if scores:
            self.scores = scores
            shown = [
                f"{label(key)} {value:.1%}" for key, value in scores.items() if value is not None
            ]
            tqdm.write(
                f"epoch {row['epoch']:5.1f}  {'   '.join(shown) or 'too few pairs to score'}"
            )

    def finish(self) -> None:
        run, last, seconds = self.run, self.history[-1], time.monotonic() - self.started
        self.bar.close()
        draws = isinstance(head := run.head, AugmentedMarginHead) and head.count
        summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "steps": run.step,
            "seconds": seconds,
            "images_per_second": self.bar.n / seconds,
            "backend": self.backend,
            "loss": last.get("loss"),
            **self.scores,
            "skipped_steps": run.skips.count,
            "collapsed": self.collapsed,
            "covariance_source": head.source if draws else None,
            "data": long_tail(run.faces, run.config.rare_threshold),
            "unreadable": [
                each.images.name(i) for each in run.loaders for i in sorted(each.unreadable)
            ],
            "config": run.config.as_dict(),
        }
        plot_curves(self.history, {key: label(key) for key in self.scores}, self.folder / CURVES)
        with replacing(self.folder / SUMMARY) as file:  # last, since it marks the run as finished
            file.write(json.dumps(summary, indent=2).encode() + b"\n")
        if self.collapsed:
            print(self._collapse_warning(), file=sys.stderr)
        if run.skips.count:
            print(f"Steps skipped, as their loss or gradient was not finite: {run.skips.count}")
        if summary["unreadable"]:
            print(f"Unreadable images left out: {len(summary['unreadable'])} (see summary.json)")
        print(f"Done in {tqdm.format_interval(seconds)}. The model and its curves: {self.folder}")

    def _collapse_warning(self) -> str:
        bias = "drop --output-bias, " if self.run.config.output_bias else ""
        return (
            "warning: the model has collapsed. The embeddings point away from every centre (mean "
            f"cosine {self.history[-1]['mean_cosine']:.2f}), so the loss falls while nothing is "
            f"learnt. To prevent it, {bias}raise --margin-warmup, move margin from --m2 to --m3, "
            "or lower --scale."
        )


def _describe_backend(run: Run) -> str:
    if not isinstance(run.head, AugmentedMarginHead):
        return "plain PyTorch"
    name = run.config.backend
    return name if name == "reference" else choose(name, run.device, torch.float32).description


def _cut_metrics(path: Path, step: int) -> list[dict[str, Any]]:
    """Drops the lines that the run will write again, and one that a crash left unfinished."""
    rows = []
    with path.open("a+b") as file:
        file.seek(0)
        size = 0
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                break
            if row["step"] >= step or not line.endswith(b"\n"):
                break
            rows.append(row)
            size += len(line)
        file.truncate(size)
    return rows


def _warn_of_shared_identities(run: Run) -> None:
    def plain(name: str) -> str:
        return name.casefold().replace("_", " ")

    trained = set(map(plain, run.faces.identities))
    names = run.benchmark.identities if run.benchmark else ()
    if shared := [name for name in names if plain(name) in trained]:
        print(
            f"warning: {len(shared):,} of --val's {len(names):,} identities are in --data too, by "
            f"name ({', '.join(shared[:3])}). If they are the same people, the scores flatter.",
            file=sys.stderr,
        )


def _banner(run: Run, backend: str, folder: Path) -> str:
    config, head = run.config, run.head
    lines = [f"{'Data':10}{config.data or 'drawn faces (the demo)'}"]
    lines += describe_long_tail(run.faces, config.rare_threshold)
    if run.benchmark:
        lines.append(f"{'Val':10}{run.benchmark.name}")

    method = ": ".join(filter(None, (config.method, head.describe())))
    model = f"{config.backbone}, {config.dim} wide, on {run.device} in {config.precision}"
    if distributed.ranks() > 1:
        model += f", {distributed.ranks()} ranks" + " with the classes sharded" * head.sharded
    if config.init:
        model += f", from {config.init}"
    optimizers = f"{config.optimizer}, lr {config.lr:.3g}"
    if len(run.order.pools) > 1:
        rare = config.rare_optimizer or config.optimizer
        optimizers += f"; alternate passes over rare identities: {rare}, lr {run.peak_lrs[-1]:.3g}"
    return "\n".join([
        *lines,
        f"{'Method':10}{method}",
        f"{'Model':10}{model}",
        f"{'Back end':10}{backend}",
        f"{'Recipe':10}{config.recipe}: {run.steps:,} steps of {run.batch_size} images "
        f"({run.steps / run.steps_per_epoch:.3g} epochs), {optimizers}",
        f"{'Run':10}{folder}" + (f", going on from step {run.step:,}" if run.step else ""),
    ])  # fmt: skip
