"""Taking a run folder for this process."""

import fcntl
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from angaug.errors import InputError
from angaug.files import LOCK
from angaug.models.loading import CHECKPOINT

BEST, METRICS, SUMMARY, CURVES = "best.pt", "metrics.jsonl", "summary.json", "curves.png"
BOARD = "tensorboard"


@contextmanager
def claimed(out: Path | None, recipe: str) -> Iterator[Path]:
    """The folder is new, or holds a checkpoint to go on from."""
    if out is None:
        candidates = (Path("runs") / f"{recipe}-{number}" for number in itertools.count(1))
        out = next(path for path in candidates if not path.exists())
    with locked(out):
        for name in () if (out / CHECKPOINT).exists() else (BEST, METRICS, SUMMARY, CURVES):
            if (out / name).exists():
                raise InputError(f"{out} holds {name} but no {CHECKPOINT}; give another --out")
        yield out


@contextmanager
def locked(out: Path) -> Iterator[None]:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file, and must be a folder")
    out.mkdir(parents=True, exist_ok=True)
    with (out / LOCK).open("w") as lock:
        try:
            # Unlike flock, this is not inherited by workers, which may outlive a killed run.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise InputError(f"another process is training in {out}") from None
        yield
