"""Finds a face's five landmarks with OpenCV's YuNet."""

import threading
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from angaug.data.alignment import Points, warp
from angaug.data.images import Pixels
from angaug.errors import InputError, require

_HUB_FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
_LEAST_SCORE = 0.7
# YuNet knows faces of about 10 to 300 pixels. These are tried in turn as the photo's longer side.
_SIDES = (640, 320, 160, 1600)
_NEAR_SIDE = 256


class Detector:
    """Safe to share between threads and to send to workers: each makes a network of its own."""

    def __init__(self, file: Path | None) -> None:
        """Without a file, the model is fetched from the Hugging Face hub and cached."""
        self.file = file or _download()
        self._networks: dict[int, Any] = {}
        try:
            self._faces(np.zeros((32, 32, 3), np.uint8))
        except cv2.error:
            problem = "is not a YuNet model" if self.file.exists() else "does not exist"
            raise InputError(f"--detector {self.file} {problem}") from None
        self._networks.clear()

    def find(self, pixels: Pixels) -> Points | None:
        """The landmarks of the largest and most central face."""
        height, width = pixels.shape[:2]
        for scale in dict.fromkeys(min(1.0, side / max(height, width)) for side in _SIDES):
            size = max(1, round(width * scale)), max(1, round(height * scale))
            faces = self._faces(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
            if len(faces):
                off_centre = np.square(faces[:, :2] + faces[:, 2:4] / 2 - np.divide(size, 2)).sum(1)
                face = faces[np.argmax(faces[:, 2] * faces[:, 3] - 2 * off_centre)]
                points = (face[4:14].reshape(5, 2) + 0.5) / scale - 0.5
                # A face found in a shrunk photo is looked at again, at the size that suits YuNet.
                closer = self.near(pixels, face[:4] / scale) if scale < 1 else None
                return points if closer is None else closer
        return None

    def near(self, pixels: Pixels, box: NDArray[np.float64]) -> Points | None:
        """The landmarks of the face in this box (x, y, width, height)."""
        scale = _NEAR_SIDE / (2 * max(*box[2:], 1))
        shift = _NEAR_SIDE / 2 - scale * (box[:2] + box[2:] / 2)
        faces = self._faces(warp(pixels, np.c_[scale * np.eye(2), shift], _NEAR_SIDE))
        off_centre = np.linalg.norm(faces[:, :2] + faces[:, 2:4] / 2 - _NEAR_SIDE / 2, axis=1)
        if not len(faces) or off_centre.min() > _NEAR_SIDE / 5:  # someone beside the box
            return None
        return np.asarray((faces[off_centre.argmin(), 4:14].reshape(5, 2) - shift) / scale)

    def _faces(self, pixels: NDArray[Any]) -> NDArray[np.float64]:
        if threading.get_ident() not in self._networks:
            network = cv2.FaceDetectorYN.create(str(self.file), "", (32, 32), _LEAST_SCORE)
            self._networks[threading.get_ident()] = network
        network = self._networks[threading.get_ident()]
        network.setInputSize(pixels.shape[1::-1])
        faces = network.detect(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1]
        faces = np.empty((0, 15)) if faces is None else faces.astype(np.float64)
        return faces[np.isfinite(faces).all(1)]

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self.file, "_networks": {}}


def _download() -> Path:
    hub = require(
        "huggingface_hub", "align", "Fetching the face detector (or pass --detector FILE)"
    )
    try:
        return Path(hub.hf_hub_download(*_HUB_FILE))
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        raise InputError(
            f"the face detector could not be fetched ({type(error).__name__}). Download "
            f"{_HUB_FILE[1]} from https://huggingface.co/{_HUB_FILE[0]} and pass --detector FILE"
        ) from None
