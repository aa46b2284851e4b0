"""Reading a folder whose files lie in packs, or where the user keeps them."""

import contextlib
import hashlib
import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from quintain.core.errors import Damaged, QuintainError
from quintain.core.files import Files
from quintain.core.folders import Folder, Unshipped
from quintain.core.steps import Array
from quintain.db.artifacts import Artifacts
from quintain.jobs.planning.origins import Bucket, Directory, Origin
from quintain.jobs.planning.pack_index import IN_PLACE, PackIndex

_AT_ONCE = 64


class Copies(Protocol):
    """What a folder needs of this machine's cache."""

    artifacts: Artifacts
    repairs: list[str]

    def origin(self, url: str) -> Origin: ...

    def pack(self, name: str) -> Path: ...

    def download(self, bucket: Bucket, name: str, digest: str) -> Path: ...

    def want(self, files: Files, rows: list[int]) -> None: ...


class ListedFolder(Folder):
    """Each file is checked against its digest as it is read."""

    def __init__(self, path: Path, files: Files, index: PackIndex, copies: Copies) -> None:
        super().__init__(path)
        self._files, self._index, self._copies = files, index, copies
        self.listed = index.names

    def digest(self, names: Sequence[str]) -> str | None:
        rows = self._index.rows(names)
        return self._index.digest(rows) if self._are_shipped(rows) else None

    def read(self, names: Sequence[str]) -> Iterator[bytes]:
        if not self.listed:
            yield from super().read(names)
            return
        rows = self._index.rows(names)
        if not self._are_shipped(rows):
            raise Unshipped
        for pack, group in itertools.groupby(rows.tolist(), self._index.entries["pack"].__getitem__):
            some = list(group)
            yield from self._in_place(some) if pack == IN_PLACE else self._packed(self._index.packs[pack - 1], some)

    def _are_shipped(self, rows: Array) -> bool:
        if unshipped := self._index.unshipped(rows):
            self._copies.want(self._files, unshipped)
        return not unshipped

    def _digest_of(self, row: int) -> str:
        return bytes(self._index.entries["digest"][row]).hex()

    def _is_whole(self, row: int, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self._digest_of(row)

    def _packed(self, pack: str, rows: list[int]) -> Iterator[bytes]:
        try:
            path = self._copies.pack(pack)
        except Damaged:
            yield from (self._mended(pack, row) for row in rows)
            return
        with path.open("rb", buffering=0) as file:
            for row in rows:
                content = os.pread(file.fileno(), self._index.sizes[row], self._index.entries["offset"][row])
                if not self._is_whole(row, content):
                    path.unlink(missing_ok=True)
                    content = self._mended(pack, row)
                yield content

    def _mended(self, pack: str, row: int) -> bytes:
        """A file from the store's own pack or, if that is damaged too, from the user's folder."""
        origin, start = Directory(self._files.origin, in_place=False), self._index.entries["offset"][row]
        try:
            return self._copies.artifacts.data(pack)[start : start + self._index.sizes[row]]
        except Damaged:
            with contextlib.suppress(OSError):
                if self._is_whole(row, content := origin.read(self._index.names[row])):
                    note = f"The stored copy of {origin.root} was missing or damaged, so its files were read there."
                    self._copies.repairs += [note] * (note not in self._copies.repairs)
                    return content
            raise

    def _in_place(self, rows: list[int]) -> Iterator[bytes]:
        origin = self._copies.origin(self._files.origin)

        def read(row: int) -> bytes:
            name = self._index.names[row]
            with reading_in_place(origin, name):
                if isinstance(origin, Bucket):
                    return self._copies.download(origin, name, self._digest_of(row)).read_bytes()
                if not self._is_whole(row, content := origin.read(name)):
                    raise changed(origin, name)
                return content

        if isinstance(origin, Directory):
            yield from map(read, rows)
            return
        with ThreadPoolExecutor(16) as threads:
            for some in itertools.batched(rows, _AT_ONCE):
                yield from threads.map(read, some)


def changed(origin: Origin, name: str) -> QuintainError:
    return QuintainError(f"{origin.path(name)} has changed since the campaign was submitted. Submit it again.")


@contextlib.contextmanager
def reading_in_place(origin: Origin, name: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise QuintainError(
            f"{socket.gethostname()} cannot read {origin.path(name)} ({type(error).__name__}). "
            "A URL is read in place, so every node must reach it. A plain path is copied instead."
        ) from error
