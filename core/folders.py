"""A user's files as a reader sees them. Of a folder of images, only those that a campaign reads are shipped."""

import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path


class Unshipped(BaseException):
    """Planning needs an image that the client has yet to ship. `except Exception` does not catch it."""


class Folder:
    """Files that are all on this machine."""

    listed: Sequence[str] = ()
    """Those of `names` that are not under `root`. They are shipped once a plan asks for their contents."""

    def __init__(self, path: Path) -> None:
        self.path = path
        """The file itself if the user named one, otherwise the folder."""
        self.root = path if path.is_dir() else path.parent

    @functools.cached_property
    def names(self) -> list[str]:
        """Every file, relative to `root`, in order."""
        skip = len(str(self.root)) + 1
        found = (f"{where}/{name}"[skip:] for where, _, files in os.walk(self.path) for name in files)
        return sorted([*found, *self.listed]) if self.path == self.root else [self.path.name]

    def read(self, names: Sequence[str]) -> Iterator[bytes]:
        return ((self.root / name).read_bytes() for name in names)

    def digest(self, names: Sequence[str]) -> str | None:
        """Of some files' contents. For listed files it is None until they are shipped, which asking brings about."""
        return hashlib.sha256(b"".join(hashlib.sha256(each).digest() for each in self.read(names))).hexdigest()


@functools.lru_cache(maxsize=16)  # A fetched path is named after its contents, so it cannot go stale.
def folder_at(path: Path) -> Folder:
    return Folder(path)
