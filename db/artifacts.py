"""The artifact store: immutable files named by their contents, on any file system that pyarrow reaches.

Every read is checked against the name. A local file that has been checked also carries a stamp in the last digits of
its modification time, which any write destroys, so that it can be checked again without being read.
"""

import contextlib
import errno
import hashlib
import io
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from pyarrow import fs

from quintain.core.errors import Damaged, QuintainError, redact

if TYPE_CHECKING:
    import pyarrow as pa

_STAMPS = 10**6  # nanoseconds
_BLOCK = 2**25
"""The bytes that one request to a remote store reads, and that one upload may hold in memory."""
_LARGEST_COPY = 5 * 2**30
"""S3 moves no larger object in one request."""
_LARGEST_OBJECT = 10_000 * 10 * 2**20
"""S3 takes so many parts, and pyarrow sends parts of this size."""


class Artifacts:
    def __init__(self, uri: str) -> None:
        self.shown = redact(uri)
        if uri.startswith("s3://"):  # A small file then takes one request, and not three.
            uri += f"{'&' if '?' in uri else '?'}allow_delayed_open=true"
        try:
            located: tuple[Any, str] = fs.FileSystem.from_uri(uri) if "://" in uri else (fs.LocalFileSystem(), uri)
        except (OSError, ValueError) as error:
            raise QuintainError(redact(f"Cannot open QUINTAIN_ARTIFACTS: {error}")) from None
        self._fs, self._root = located
        self._local = isinstance(self._fs, fs.LocalFileSystem)
        self.folder = self._root if self._local else None
        self.repaired: set[str] = set()
        """The artifacts that were found damaged when they were stored again."""

    def put(self, content: "pa.Table | bytes") -> str:
        """Store bytes, or a table as Parquet, and return the artifact's name."""
        if isinstance(content, bytes):
            return self.put_file(io.BytesIO(content))
        import pyarrow.parquet as pq

        buffer = io.BytesIO()
        # Groups of about 4 MiB are encoded within the cache, which for images takes less than half the time.
        rows = max(1, 2**22 * len(content) // max(1, content.nbytes))
        pq.write_table(content, buffer, rows, compression="zstd", write_statistics=False)
        return self.put_file(buffer, ".parquet")

    def put_file(self, file: IO[bytes], suffix: str = "") -> str:
        if not self._local and file.seek(0, os.SEEK_END) > _LARGEST_OBJECT:
            raise QuintainError(f"{self.shown} takes files of up to {_LARGEST_OBJECT >> 30} GiB. Split {file.name}.")
        file.seek(0)
        name: str = hashlib.file_digest(file, "sha256").hexdigest() + suffix  # type: ignore[call-overload]
        if not (self._holds(name, file) and self._renew(name)):
            file.seek(0)
            with self._writing(self._path(name)) as target:
                while block := file.read(2**20 if self._local else _BLOCK):
                    target.flush()  # It waits for the last block's upload.
                    target.write(block)
            if self._local:
                stamp(self._path(name), name)
        return name

    def _holds(self, name: str, file: IO[bytes]) -> bool:
        """Whether the stored copy of a file is whole. Only its size tells in a remote store."""
        size = file.seek(0, os.SEEK_END)
        stored = self._fs.get_file_info(self._path(name))
        if not stored.is_file:
            return False
        whole = stored.size == size
        if whole and self._local:
            file.seek(0)
            with contextlib.suppress(FileNotFoundError), Path(stored.path).open("rb") as copy:
                whole = all(block == copy.read(2**18) for block in iter(lambda: file.read(2**18), b""))
        if not whole:
            self.repaired.add(name)
        return bool(whole)

    def data(self, name: str) -> bytes:
        with self._reading(name) as file:
            content: bytes = file.read()
        if not name.startswith(hashlib.sha256(content).hexdigest()):
            raise self._set_aside(name)
        return content

    def table(self, name: str, columns: list[str] | None = None) -> "pa.Table":
        import pyarrow as pa
        import pyarrow.parquet as pq

        return pq.ParquetFile(pa.BufferReader(self.data(name))).read(columns, use_threads=False)

    def output(self, outputs: Mapping[str, str], name: str) -> "pa.Table":
        """One of a step's tables."""
        return self.table(outputs[name])

    def lost(self, names: Iterable[str]) -> set[str]:
        """Those that are missing or, in a local store, damaged."""
        if self._local:
            return {name for name in names if not is_intact(self._path(name), name)}
        with ThreadPoolExecutor(16) as threads:
            return {name for name, there in threads.map(lambda name: (name, self.has(name)), names) if not there}

    def keep(self, name: str) -> bool:
        """Whether an artifact is there, and needs no storing again. It then counts as new."""
        return (not self._local or is_intact(self._path(name), name)) and self._renew(name)

    def version(self, name: str) -> list[int]:
        """What changes when an artifact is written to. Only its size tells in a remote store."""
        file = self._fs.get_file_info(self._path(name))
        return [file.size, Path(file.path).stat().st_ctime_ns if self._local else 0] if file.is_file else []

    def has(self, name: str) -> bool:
        return bool(self._fs.get_file_info(self._path(name)).is_file)

    def columns(self, name: str) -> "pa.Schema":
        import pyarrow.parquet as pq

        with self._reading(name) as file:
            return pq.read_schema(file)

    def dataset(self, names: list[str], columns: "pa.Schema", constants: list[Any]) -> Any:
        """Many tables as one, read on demand. For each, an expression gives the columns that it does not store."""
        from pyarrow import dataset

        paths = list(map(self._path, names))
        return dataset.FileSystemDataset.from_paths(
            paths, columns, dataset.ParquetFileFormat(pre_buffer=not self._local), self._fs, constants
        )

    def place(self, name: str, target: Path, symbolic: bool = True) -> None:
        """Make an artifact readable at a local path, checked, in place of whatever is there."""
        draft = target.parent / f".{uuid.uuid4().hex}.part"
        try:
            with self._reading(name) as source:
                if self._local:
                    with contextlib.suppress(OSError):  # Not every file system has links, and none reach another.
                        (draft.symlink_to if symbolic else draft.hardlink_to)(self._path(name))
                if not draft.exists():
                    with draft.open("wb") as file:
                        shutil.copyfileobj(source, file, _BLOCK)
            if not is_intact(str(draft), name):
                raise self._set_aside(name)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def add_to_index(self, key: str, name: str) -> None:
        """File an artifact under a key. That does not keep it from being collected."""
        with self._writing(f"{self._root}/index/{key}/{name}"):
            pass

    def indexed(self, key: str) -> list[str]:
        return sorted(file.base_name for file in self.files(f"index/{key}") if not file.extension)

    def save_checkpoint(self, key: str, state: bytes) -> None:
        with self._writing(f"{self._root}/checkpoints/{key}") as file:
            file.write(state)

    def checkpoint(self, key: str) -> bytes | None:
        try:
            with self._fs.open_input_file(f"{self._root}/checkpoints/{key}") as file:
                return file.read()  # type: ignore[no-any-return]
        except FileNotFoundError:
            return None

    def drop_checkpoint(self, key: str) -> None:
        self._delete(f"{self._root}/checkpoints/{key}")

    def rewrite(self, name: str, record: bytes) -> None:
        """Replace a small file that keeps its length, quickly enough to do so for every request to a server."""
        path = f"{self._root}/{name}"
        if self._local and Path(path).exists():
            with Path(path).open("r+b", buffering=0) as file:
                file.write(record)
        else:
            with self._writing(path) as file:
                file.write(record)

    def records(self, folder: str) -> Iterator[bytes]:
        for file in self.files(folder):
            if not file.extension:
                with self._fs.open_input_file(file.path) as content:
                    yield content.read()

    def files(self, folder: str) -> list[fs.FileInfo]:
        """All that is under one of the store's folders, such as `objects`."""
        found = self._fs.get_file_info(fs.FileSelector(f"{self._root}/{folder}", allow_not_found=True, recursive=True))
        return [file for file in found if file.is_file]

    def last_wanted(self, file: fs.FileInfo) -> float:
        """When a file was last stored, or found to be there already, in seconds since 1970."""
        return float(
            max(each.mtime_ns or 0 for each in self._fs.get_file_info([file.path, self._mark(file.base_name)])) / 1e9
        )

    def remove(self, file: fs.FileInfo) -> None:
        self._delete(file.path)
        self._delete(self._mark(file.base_name))

    def enrol(self, key: str, database: str) -> None:
        """Record that a database refers to files here, so that no other takes them for unused."""
        if not self._fs.get_file_info(path := f"{self._root}/databases/{key}").is_file:
            with self._writing(path) as file:
                file.write(database.encode())

    def enrolled(self) -> Iterator[tuple[fs.FileInfo, str]]:
        for file in self.files("databases"):
            if not file.extension:
                with self._fs.open_input_file(file.path) as content:
                    yield file, content.read().decode()

    def _path(self, name: str) -> str:
        return f"{self._root}/objects/{name[:2]}/{name}"

    def _mark(self, name: str) -> str:
        return f"{self._root}/renewals/{name}"

    def _renew(self, name: str) -> bool:
        """Whether an artifact is there. If so it counts as new again, so that a collection under way spares it."""
        file = self._fs.get_file_info(self._path(name))
        if not file.is_file:
            return False
        if self._local:
            try:
                stamp(file.path, name, time.time_ns())
                return True
            except FileNotFoundError:
                return False
            except PermissionError:
                Path(self._mark(name)).parent.mkdir(exist_ok=True)
        # An object's time cannot be set, nor that of another user's file.
        self._fs.open_output_stream(self._mark(name)).close()
        return True

    def _delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.delete_file(path)

    def _reading(self, name: str) -> "pa.NativeFile":
        try:
            return self._fs.open_input_file(self._path(name))
        except FileNotFoundError:
            raise Damaged(
                name,
                f"The artifact {name[:12]} is not in {self.shown}. Running its campaign again restores it. "
                "QUINTAIN_ARTIFACTS must name one store that clients and every node share.",
            ) from None

    def _set_aside(self, name: str) -> Damaged:
        """Move a damaged artifact away, so that everyone takes it for missing."""
        with contextlib.suppress(OSError):
            if self._local or (self._fs.get_file_info(self._path(name)).size or 0) <= _LARGEST_COPY:
                self._fs.create_dir(f"{self._root}/damaged")
                self._fs.move(self._path(name), f"{self._root}/damaged/{name}")
            else:
                self._fs.delete_file(self._path(name))
        advice = "Running its campaign again restores it."
        return Damaged(name, f"The artifact {name[:12]} in {self.shown} does not match its hash. {advice}")

    def _writing(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A file that appears whole or not at all."""
        return self._drafting(path) if self._local else self._uploading(path)

    @contextlib.contextmanager
    def _uploading(self, path: str) -> Iterator[IO[bytes]]:
        """An object appears only once its upload is complete, so it needs no draft."""
        file = self._fs.open_output_stream(path, compression=None)
        try:
            yield file
        except BaseException:
            with contextlib.suppress(OSError):  # pyarrow cannot abandon an upload.
                file.close()
                self._fs.delete_file(path)
            raise
        file.close()

    @contextlib.contextmanager
    def _drafting(self, path: str) -> Iterator[IO[bytes]]:
        draft = f"{path}.{uuid.uuid4().hex}.part"
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with Path(draft).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # SQL must never point at a file that a power cut emptied.
            self._fs.move(draft, path)
        except BaseException as error:
            with contextlib.suppress(OSError):
                self._fs.delete_file(draft)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise QuintainError(
                    f"The disk that holds {self.shown} is full. Free some space, then resume."
                ) from error
            raise


def is_intact(path: str, name: str) -> bool:
    """Whether a local file has the contents that an artifact's name stands for."""
    if is_stamped(path, name):
        return True
    try:
        with Path(path).open("rb") as file:
            if not name.startswith(hashlib.file_digest(file, "sha256").hexdigest()):
                return False
    except (FileNotFoundError, NotADirectoryError):
        return False
    with contextlib.suppress(OSError):  # It may be another user's.
        stamp(path, name)
    return True


def is_stamped(path: str, name: str) -> bool:
    try:
        found = Path(path).stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return found.st_mtime_ns % _STAMPS == _stamp_of(name, found.st_size)


def _stamp_of(name: str, size: int) -> int:
    return zlib.crc32(f"{name} {size}".encode()) % _STAMPS


def stamp(path: str, name: str, modified: int | None = None) -> None:
    found = Path(path).stat()
    modified = modified or found.st_mtime_ns
    os.utime(path, ns=(found.st_atime_ns, modified - (modified - _stamp_of(name, found.st_size)) % _STAMPS))
