"""Running a backbone over a set of images."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from tqdm import tqdm

from angaug.data.images import to_input
from angaug.data.loader import Indices, Loader, in_order
from angaug.models.backbone import Backbone


@torch.inference_mode()
def embed(
    backbone: Backbone, loader: Loader, batch_size: int = 64
) -> tuple[NDArray[np.float32], Indices]:
    """Unit embeddings, each from an image and its mirror, and which images were readable."""
    device, was_training = next(backbone.parameters()).device, backbone.training
    total, done = len(loader.images), 0
    embeddings = np.empty((total, backbone.features.num_features), np.float32)
    indices = np.empty(total, np.int64)
    backbone.eval()
    with tqdm(total=total, desc="embedding", unit="image", leave=False, delay=3) as bar:
        for batch in loader.batches(in_order(total, batch_size), pin=device.type == "cuda"):
            images, end = to_input(batch.pixels.to(device)), done + len(batch.indices)
            both = backbone(images) + backbone(images.flip(3))
            embeddings[done:end], indices[done:end] = (
                F.normalize(both).cpu().numpy(),
                batch.indices.numpy(),
            )
            bar.update(end - done)
            done = end
    backbone.train(was_training)
    return embeddings[:done], indices[:done]
