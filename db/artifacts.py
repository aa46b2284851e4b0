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
        if not self._exists(self._path(name)):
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
        with contextlib.suppress(FileNotFoundError):
            self._fs.delete_file(f"{self._root}/checkpoints/{key}")

    def _path(self, name: str) -> str:
        return f"{self._root}/objects/{name[:2]}/{name}"

    def _exists(self, path: str) -> bool:
        return bool(self._fs.get_file_info(path).is_file)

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
