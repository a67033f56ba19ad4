"""TensorBoard's copy of the metrics."""

from pathlib import Path
from typing import Any

from angaug.evaluation.results import label

_TAGS = {
    "loss": "loss/all",
    "normal_loss": "loss/normal",
    "rare_loss": "loss/rare",
    "normal_accuracy": "accuracy/normal",
    "rare_accuracy": "accuracy/rare",
    "strength": "draws/strength",
    "covariance_trace": "draws/covariance_trace",
    "spread": "draws/spread",
}


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Hides what an earlier start wrote from `first_step` on, as it will be written again."""
        from torch.utils.tensorboard import SummaryWriter  # only the runs that use it wait for it

        self.writer = SummaryWriter(folder, purge_step=first_step)

    def add(self, step: int, metrics: dict[str, Any], scores: dict[str, float | None]) -> None:
        values = {_TAGS.get(key, f"run/{key}"): value for key, value in metrics.items()}
        values |= {f"val/{label(key)}": value for key, value in scores.items()}
        for tag, value in values.items():
            if value is not None:
                self.writer.add_scalar(tag, value, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
