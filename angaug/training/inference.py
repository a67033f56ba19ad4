"""Running a stored model over images, on the device that the settings name."""

from pathlib import Path

from angaug.data.faces import Images
from angaug.data.images import SIDE
from angaug.data.loader import Loader
from angaug.evaluation.embedding import embed
from angaug.evaluation.results import Benchmark, Result
from angaug.models.backbone import Backbone
from angaug.models.loading import load_backbone
from angaug.training import hardware
from angaug.training.config import Config


def model_and_loader(run: Path, images: Images, config: Config) -> tuple[Backbone, Loader]:
    device = hardware.pick_device(config.device)
    backbone = load_backbone(run).to(device).channels_last()
    workers = hardware.pick_workers(device, config.workers)
    loader = Loader(images, SIDE, workers=workers, assume_aligned=config.assume_aligned)
    loader.check()
    return backbone, loader


def score(run: Path, benchmark: Benchmark, config: Config) -> Result:
    backbone, loader = model_and_loader(run, benchmark.images, config)
    result = benchmark.score(*embed(backbone, loader, mirror=benchmark.mirror))
    result.counts["unreadable_images"] = len(loader.unreadable)
    return result
