"""What a run tells its user: the banner, the progress bar, metrics.jsonl and summary.json."""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any, Self

import torch
from tqdm import tqdm

from angaug.errors import InputError
from angaug.files import replacing
from angaug.ops.selection import choose
from angaug.training import checkpoint
from angaug.training.plots import plot_curves
from angaug.training.run import Run

FORMAT_VERSION = 1
SCORES = {"tar@far=0.01": "TAR at FAR 1e-2", "tar@far=0.001": "TAR at FAR 1e-3", "rank1": "rank-1"}
# The mean cosine between embeddings and all centres is near 0 in a sound run.
_COLLAPSED = -0.3
_SOURCES = {
    "normal": "Σ is learnt from the normal identities",
    "given": "no identity is normal, so Σ is the one given",
    "largest": "no identity is normal, so Σ is learnt from those with the most images",
}


class Report:
    def __init__(self, run: Run) -> None:
        self.run, self.backend = run, _describe_backend(run)
        self.folder = _make_folder(run.config.out, run.config.recipe)
        self.history: list[dict[str, Any]] = []
        self.collapsed, self.started = False, time.monotonic()
        print(_banner(run, self.backend, self.folder), flush=True)
        self.bar = tqdm(
            total=run.steps * run.batch_size,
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

    def advance(self, images: int) -> None:
        self.bar.update(images)

    def log(self, metrics: dict[str, Any]) -> None:
        run = self.run
        row = {"step": run.step, "epoch": run.step / run.steps_per_epoch}
        row |= {"seconds": round(time.monotonic() - self.started, 2), **metrics}
        self.history.append(row)
        with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        if "loss" in row:
            status = f"step {run.step}/{run.steps}, loss {row['loss']:.3f}"
            self.bar.set_postfix_str(status, refresh=False)
            was_collapsed, self.collapsed = self.collapsed, row["mean_cosine"] < _COLLAPSED
            if self.collapsed and not was_collapsed:
                tqdm.write(self._collapse_warning(), file=sys.stderr)
        if "rank1" in row:
            tqdm.write(f"epoch {row['epoch']:5.1f}  {_scores(row)}")

    def finish(self) -> dict[str, Any]:
        run, last, seconds = self.run, self.history[-1], time.monotonic() - self.started
        self.bar.close()
        loaders = [loader for loader in (run.loader, run.val_loader) if loader is not None]
        summary = {
            "format_version": FORMAT_VERSION,
            "steps": run.step,
            "seconds": seconds,
            "images_per_second": self.bar.n / seconds,
            "backend": self.backend,
            "loss": last.get("loss"),
            **{key: last[key] for key in SCORES if key in last},
            "collapsed": self.collapsed,
            "covariance_source": run.head.source if run.head.count else None,
            "data": _long_tail(run),
            "unreadable": [
                each.images.name(i) for each in loaders for i in sorted(each.unreadable)
            ],
            "config": run.config.as_dict(),
        }
        with replacing(self.folder / "summary.json") as file:
            file.write(json.dumps(summary, indent=2).encode() + b"\n")
        plot_curves(self.history, SCORES, self.folder / "curves.png")
        if self.collapsed:
            print(self._collapse_warning(), file=sys.stderr)
        if summary["unreadable"]:
            print(f"Unreadable images left out: {len(summary['unreadable'])} (see summary.json)")
        print(f"Done in {tqdm.format_interval(seconds)}. The model and its curves: {self.folder}")
        return summary

    def _collapse_warning(self) -> str:
        bias = "drop --output-bias, " if self.run.config.output_bias else ""
        return (
            "warning: the model has collapsed. The embeddings point away from every centre (mean "
            f"cosine {self.history[-1]['mean_cosine']:.2f}), so the loss falls while nothing is "
            f"learnt. To prevent it, {bias}raise --margin-warmup, move margin from --m2 to --m3, "
            "or lower --scale."
        )


def _describe_backend(run: Run) -> str:
    name = run.config.backend
    return name if name == "reference" else choose(name, run.device, torch.float32).description


def _make_folder(out: Path | None, recipe: str) -> Path:
    if out is None:
        candidates = (Path("runs") / f"{recipe}-{number}" for number in itertools.count(1))
        out = next(path for path in candidates if not path.exists())
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file, and must be a folder")
    for name in (checkpoint.NAME, "metrics.jsonl", "summary.json", "curves.png"):
        if (out / name).exists():
            raise InputError(f"{out} already holds a run ({name}); give another --out")
    out.mkdir(parents=True, exist_ok=True)
    return out


def _long_tail(run: Run) -> dict[str, dict[str, int]]:
    counts = run.faces.counts
    rare = counts <= run.config.rare_threshold
    kinds = {"normal": counts[~rare], "rare": counts[rare], "all": counts}
    return {k: {"identities": len(each), "images": int(each.sum())} for k, each in kinds.items()}


def _banner(run: Run, backend: str, folder: Path) -> str:
    config, head = run.config, run.head
    lines = [f"{'Data':10}{config.data or 'drawn faces (the demo)'}"]
    limit = config.rare_threshold
    notes = {"normal": f"over {limit} images each", "rare": f"at most {limit}", "all": ""}
    for kind, size in _long_tail(run).items():
        counts = f"{size['identities']:>9,} identities {size['images']:>11,} images"
        lines.append(f"  {kind:8}{counts}  {notes[kind]}".rstrip())

    if not head.count:
        draws = "no draws"
    elif head.source == "none":
        draws = "cannot augment, as no identity has two images to learn Σ from"
    elif not head.rare.any():
        draws = "no identity is rare, so no row gets draws (see --rare-threshold)"
    else:
        draws = f"{head.count} draws for each rare row; {_SOURCES[head.source]}"
    return "\n".join([
        *lines,
        f"{'Method':10}{config.method}: {draws}",
        f"{'Model':10}{config.backbone}, {config.dim} wide, on {run.device} in {config.precision}",
        f"{'Back end':10}{backend}",
        f"{'Recipe':10}{config.recipe}: {run.steps:,} steps of {run.batch_size} images "
        f"({run.steps / run.steps_per_epoch:.3g} epochs), {config.optimizer}, lr {run.peak_lr:.3g}",
        f"{'Run':10}{folder}",
    ])  # fmt: skip


def _scores(row: dict[str, Any]) -> str:
    return "   ".join(
        f"{name} {'(too few pairs)' if row[key] is None else format(row[key], '6.1%')}"
        for key, name in SCORES.items()
    )
