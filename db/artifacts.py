"""The artifact store: immutable files named by their contents, on any file system that pyarrow reaches."""

import contextlib
import errno
import hashlib
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from pyarrow import fs

from quintain.core.errors import QuintainError, redact

if TYPE_CHECKING:
    import pyarrow as pa


class Artifacts:
    def __init__(self, uri: str) -> None:
        self.shown = redact(uri)
        try:
            located: tuple[Any, str] = fs.FileSystem.from_uri(uri) if "://" in uri else (fs.LocalFileSystem(), uri)
        except (OSError, ValueError) as error:
            raise QuintainError(redact(f"Cannot open QUINTAIN_ARTIFACTS: {error}")) from None
        self._fs, self._root = located
        self._local = isinstance(self._fs, fs.LocalFileSystem)

    def put(self, content: "pa.Table | bytes") -> str:
        """Store bytes, or a table as Parquet, and return the artifact's name."""
        if isinstance(content, bytes):
            return self.put_file(io.BytesIO(content))
        import pyarrow.parquet as pq

        buffer = io.BytesIO()
        pq.write_table(content, buffer, compression="zstd")
        return self.put_file(buffer, ".parquet")

    def put_file(self, file: IO[bytes], suffix: str = "") -> str:
        file.seek(0)
        name: str = hashlib.file_digest(file, "sha256").hexdigest() + suffix  # type: ignore[call-overload]
        if not self._renew(name):
            file.seek(0)
            with self._writing(self._path(name)) as target:
                shutil.copyfileobj(file, target, 2**20)
        return name

    def data(self, name: str) -> bytes:
        with self._reading(name) as file:
            return file.read()  # type: ignore[no-any-return]

    def table(self, name: str, columns: list[str] | None = None) -> "pa.Table":
        import pyarrow.parquet as pq

        with self._reading(name) as file:
            return pq.ParquetFile(file).read(columns, use_threads=False)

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

    def place(self, name: str, target: Path) -> None:
        """Make an artifact readable at a local path."""
        with self._reading(name) as source:
            if self._local:
                target.symlink_to(self._path(name))
            else:
                with target.open("wb") as file:
                    shutil.copyfileobj(source, file, 2**20)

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

    def files(self, folder: str) -> list[fs.FileInfo]:
        """All that is under `objects`, `checkpoints` or `databases`."""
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
                os.utime(file.path)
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
            raise QuintainError(
                f"The artifact {name[:12]} is not in {self.shown}. "
                "QUINTAIN_ARTIFACTS must name one store that clients and every node share."
            ) from None

    @contextlib.contextmanager
    def _writing(self, path: str) -> Iterator[IO[bytes]]:
        """A file that appears whole or not at all."""
        draft = f"{path}.{uuid.uuid4().hex}.part"
        try:
            if self._local:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            with Path(draft).open("wb") if self._local else self._fs.open_output_stream(draft) as file:
                yield file
                if self._local:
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
