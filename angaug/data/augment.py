"""Image augmentation, a whole batch at a time and on the training device."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ImageAugmentation:
    """Each amount is the most that is drawn, either way. Half of the images are also mirrored."""

    rotation: float  # degrees
    crop: float  # share of the side, by which the view zooms and shifts
    jitter: float  # of brightness and contrast, and a third of it of each colour

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """(B, 3, side, side) in [-1, 1]. The generator is on the CPU for every device."""
        draws = torch.rand(10, len(images), generator=generator) * 2 - 1
        mirror = torch.where(draws[0] < 0, -1.0, 1.0)
        angle, zoom = draws[1] * math.radians(self.rotation), 1 + draws[2] * self.crop
        cos, sin = zoom * angle.cos(), zoom * angle.sin()
        shift_x, shift_y = draws[3:5] * self.crop
        view = torch.stack([cos * mirror, -sin, shift_x, sin * mirror, cos, shift_y], dim=1)
        gain = 1 + self.jitter * (draws[5:6] + draws[6:9] / 3)  # (3, B)
        light = torch.cat([gain, self.jitter * draws[9:]]).T[:, :, None, None]

        view, light = (each.to(images.device, non_blocking=True) for each in (view, light))
        # F.affine_grid gives the same, but takes a CPU longer than the sampling does.
        side, (of_x, of_y, shift) = images.shape[-1], view.view(-1, 2, 3, 1, 1).unbind(2)
        centres = torch.linspace(1 / side - 1, 1 - 1 / side, side, device=images.device)
        grid = (of_x * centres + shift) + of_y * centres[:, None]  # (B, 2, side, side)
        images = F.grid_sample(images, grid.permute(0, 2, 3, 1), "bilinear", "border", False)
        return torch.addcmul(light[:, 3:], images, light[:, :3].contiguous(), out=images).clamp_(
            -1, 1
        )
