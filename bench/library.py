"""A shared library from a few lines of C++."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def compiled(source: str) -> Iterator[str]:
    """Its path, which lasts as long as the block. It is built for this CPU."""
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "library.so"))
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-xc++", "-"]
        command = [os.environ.get("CXX", "c++"), *flags, "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        yield library
