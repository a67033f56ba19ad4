"""InsightFace's verification packs (lfw.bin and its kin), read without running them.

A pack is a pickle of (images, issame). Every global that it names gets an inert stand-in, so not
even NumPy's constructors see its content.
"""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from angaug.data import text
from angaug.data.faces import Images
from angaug.data.images import Pixels, decode
from angaug.errors import InputError

# A pack has no dict or set, and hashing a crafted key could take for ever.
_REFUSED = {"EMPTY_DICT", "DICT", "EMPTY_SET", "FROZENSET", "EXT1", "EXT2", "EXT4"}


class _Array:
    """A NumPy array or dtype, of which only the raw bytes are kept."""

    def __init__(self, data: Any = None) -> None:
        self.data = data

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.data = state[-1]


def _raw(value: Any) -> Any:
    """Protocol 2 holds bytes as text. They are encoded only when used, and not once a mention."""
    value = value.data if isinstance(value, _Array) else value
    return value.encode("latin-1", "replace") if isinstance(value, str) else value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return lambda *_: _Array()
        if module.partition(".")[0] == "numpy" and name in ("_frombuffer", "scalar"):
            return lambda *arguments: _Array(arguments[name == "scalar"])
        if (module, name) == ("_codecs", "encode"):
            return lambda characters, _: characters
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


class PackedImages(Images):
    def __init__(self, path: Path, entries: list[Any]) -> None:
        self.path, self.entries = path, entries

    def __len__(self) -> int:
        return len(self.entries)

    def name(self, index: int) -> str:
        return f"{self.path}, image {index}"

    def pixels(self, index: int) -> Pixels:
        data = _raw(self.entries[index])
        if not isinstance(data, bytes | bytearray):
            raise InputError(f"{self.name(index)} is a {type(data).__name__}, not an image file")
        return decode(bytes(data))


def read_pack(path: Path) -> tuple[Images, NDArray[np.bool_]]:
    """Pair i is images 2i and 2i + 1."""
    text.check_file(path)
    stream = io.BytesIO(path.read_bytes())
    try:
        # This pass allocates nothing that the file does not hold, which unpickling might.
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            far = opcode.name.endswith("PUT") and isinstance(argument, int) and argument > count
            if far or opcode.name in _REFUSED:
                raise pickle.UnpicklingError(f"unexpected {opcode.name}")
        stream.seek(0)
        content = _Unpickler(stream, encoding="bytes").load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        place = f"{path}, byte {stream.tell()}"
        raise InputError(f"{place}: not a verification pack: {str(error)[:200]}") from None

    if not (isinstance(content, tuple | list) and len(content) == 2):
        raise InputError(f"{path} should hold (images, issame), got a {type(content).__name__}")
    entries, flags = content[0], _raw(content[1])
    if not (
        isinstance(entries, list | tuple) and isinstance(flags, list | tuple | bytes | bytearray)
    ):
        raise InputError(f"{path} should hold a list of images and a list of flags")
    if len(entries) != 2 * len(flags) or not flags:
        raise InputError(f"{path} has {len(entries)} images for {len(flags)} pairs")
    flags = [_raw(flag) for flag in flags]
    for pair, flag in enumerate(flags):
        if flag not in (0, 1, b"\0", b"\1"):
            raise InputError(f"{path}, pair {pair}: its flag is neither true nor false")
    return PackedImages(path, list(entries)), np.array([flag in (1, b"\1") for flag in flags])
