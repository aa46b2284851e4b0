"""Where a user's files lie: in a folder, or on S3. Those named by a URL are read there, and never copied."""

import glob
import hashlib
import itertools
import os
import re
import shutil
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from pyarrow import fs

from quintain.core.errors import QuintainError
from quintain.core.files import digest

_HIDDEN_FOLDERS = (".", "__", "lost+found")
_FILE, _S3 = "file://", "s3://"

Sizes = dict[str, int]
"""The bytes in each file, by its name. A link that leads nowhere has -1."""


class Version(NamedTuple):
    """What any write to a file changes."""

    size: int
    modified: int
    changed: int
    """In nanoseconds since 1970. Unlike `modified`, no program can set it."""
    inode: int = 0
    """Two files that were written together, and of which one takes the other's place, agree in all else."""

    @classmethod
    def of(cls, path: str | Path) -> "Version":
        found = os.stat(path)  # noqa: PTH116
        return cls(found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


class Directory:
    def __init__(self, root: str, in_place: bool) -> None:
        self.root, self.in_place = root, in_place
        self.url = _FILE * in_place + root

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)  # noqa: PTH118

    def version(self, name: str) -> Version:
        return Version.of(self.path(name))

    def read(self, name: str) -> bytes:
        with open(self.path(name), "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()

    def digest(self, name: str) -> str:
        with open(self.path(name), "rb", buffering=0) as file:  # noqa: PTH123
            return hashlib.file_digest(file, "sha256").hexdigest()


class Bucket:
    """An object's digest is that of its ETag, so that nothing is downloaded to learn it."""

    in_place = True

    def __init__(self, root: str, options: str) -> None:
        bucket = root.partition("/")[0]
        if "@" in bucket or ":" in bucket:
            raise QuintainError(
                "A campaign is stored with its URLs, so they may hold no keys. "
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
            )
        self.root, self._options = root, options
        try:
            self._fs: Any = fs.FileSystem.from_uri(_S3 + bucket + options)[0]
        except ValueError as error:
            raise QuintainError(f"Cannot open {self.url}: {error}") from None
        self._listed: dict[str, Any] = {}

    @property
    def url(self) -> str:
        return _S3 + self.root + self._options

    def path(self, name: str) -> str:
        return f"{_S3}{self.root}/{name}"

    def is_file(self) -> bool:
        return bool(self._fs.get_file_info(self.root).is_file)

    def sizes(self) -> Sizes:
        """Of every object below it, at a request for each thousand."""
        found = self._fs.get_file_info(fs.FileSelector(self.root, allow_not_found=True, recursive=True))
        self._listed = {file.path: file for file in found if file.is_file}
        return {path[len(self.root) + 1 :]: file.size for path, file in self._listed.items()}

    def version(self, name: str) -> Version:
        file = self._listed.get(path := f"{self.root}/{name}") or self._fs.get_file_info(path)
        if not file.is_file:
            raise FileNotFoundError(2, "No such object", self.path(name))
        return Version(file.size, file.mtime_ns, file.mtime_ns)

    def digest(self, name: str) -> str:
        with self._fs.open_input_file(f"{self.root}/{name}") as source:
            return _etag_digest(source)

    def download(self, name: str, target: IO[bytes]) -> str:
        """Returns the digest of what was written."""
        with self._fs.open_input_file(f"{self.root}/{name}") as source:
            shutil.copyfileobj(source, target, 2**25)
            found, long = _etag_digest(source), source.size() > 2**25
        return found if not long or found == self.digest(name) else ""  # It may be replaced between two requests.


Origin = Directory | Bucket


def _etag_digest(source: Any) -> str:
    return digest([source.metadata()["ETag"].decode(), source.size()])


def origin_at(url: str) -> Origin:
    """From the `origin` of some `Files`."""
    if not url.startswith(_S3):
        return Directory(url.removeprefix(_FILE), url.startswith(_FILE))
    root, *options = re.split(r"(?=\?\w+=)", url.removeprefix(_S3), maxsplit=1)
    return Bucket(root.rstrip("/"), "".join(options))


def is_url(text: str) -> bool:
    return text.startswith((_FILE, _S3))


def local_path(pattern: str, folder: Path) -> Path:
    path = (folder / Path(pattern).expanduser()).absolute()
    return path.parent.resolve() / path.name if path.name != ".." else path.resolve()


def find(pattern: str, folder: Path) -> tuple[Origin, str, Sizes]:
    """What a path, a URL or a glob names: the folder, the name of the file if it names just that, and the files."""
    if pattern.startswith(_S3):
        bucket = origin_at(pattern)
        assert isinstance(bucket, Bucket)
        return _find_objects(bucket, pattern)
    if in_place := pattern.startswith(_FILE):  # Its links are left as they are, since they may differ on a node.
        pattern = urllib.parse.unquote(pattern.removeprefix(_FILE))
        if not pattern.startswith("/"):
            raise QuintainError(f"{_FILE} takes an absolute path, as in file:///mnt/data.")
    elif scheme := re.match(r"[a-z][a-z0-9]+://", pattern):
        raise QuintainError(f"Files cannot be read from {scheme[0]}. Give a path, or a URL of {_S3} or {_FILE}.")
    path = Path(pattern) if in_place else local_path(pattern, folder)
    if path.is_file():
        return Directory(str(path.parent), in_place), path.name, {path.name: path.stat().st_size}
    if path.is_dir():
        root, sizes = path, dict(_visible_files(str(path), ""))
    else:
        fixed, wild = _split_glob(Path(pattern).expanduser().parts)
        root = Path(*fixed) if in_place else folder.joinpath(*fixed).resolve()
        inner, sizes = _innermost(dict(_matching(root, wild)), wild)
        root /= inner
    if not sizes:
        raise QuintainError(f"no files match {path}")
    return Directory(str(root), in_place), "", sizes


def _find_objects(bucket: Bucket, url: str) -> tuple[Origin, str, Sizes]:
    fixed, wild = _split_glob(bucket.root.split("/"))
    if not wild and bucket.is_file():
        bucket.root, _, name = bucket.root.rpartition("/")
        return bucket, name, {name: bucket.version(name).size}
    bucket.root = "/".join(fixed)
    sizes = {name: size for name, size in bucket.sizes().items() if _is_visible(name)}
    if wild:
        paths = map(PurePosixPath, sizes)
        names = [str(path) for path in paths if path.full_match(wild) or path.full_match(f"{wild}/**")]
        inner, sizes = _innermost({name: sizes[name] for name in names}, wild)
        bucket.root = f"{bucket.root}/{inner}".rstrip("/")
    if not sizes:
        raise QuintainError(f"no objects match {url}")
    return bucket, "", sizes


def _split_glob(parts: Iterable[str]) -> tuple[list[str], str]:
    """The folders before the first wildcard, and the rest."""
    parts = list(parts)
    fixed = list(itertools.takewhile(lambda part: glob.escape(part) == part, parts))
    return fixed, "/".join(parts[len(fixed) :])


def _innermost(sizes: Sizes, wild: str) -> tuple[str, Sizes]:
    """In `data/test*/*/*.png`, the first wildcard only finds the data set. Returns its folder, and the files in it."""
    folders = {name.rpartition("/")[0] for name in sizes}
    if not folders or "**" in wild.split("/") or (common := os.path.commonpath(folders)) in (*folders, ""):
        return "", sizes
    return common, {name[len(common) + 1 :]: size for name, size in sizes.items()}


def _is_visible(name: str) -> bool:
    *folders, last = name.split("/")
    return not last.startswith(".") and not any(folder.startswith(_HIDDEN_FOLDERS) for folder in folders)


def _matching(root: Path, wild: str) -> Iterator[tuple[str, int]]:
    for match in map(os.path.normpath, glob.glob(wild, root_dir=root, recursive=True)):  # noqa: PTH207
        is_folder = os.path.isdir(path := f"{root}/{match}")  # noqa: PTH112
        if _is_visible(f"{match if is_folder else match.rpartition('/')[0]}/"):
            yield from _visible_files(path, f"{match}/") if is_folder else [(match, size_of(path))]


def _visible_files(top: str, prefix: str) -> Iterator[tuple[str, int]]:
    with os.scandir(top) as entries:
        for entry in entries:
            if not entry.is_dir():
                if not entry.name.startswith("."):
                    yield prefix + entry.name, size_of(entry.path)
            elif not (entry.name.startswith(_HIDDEN_FOLDERS) or (entry.is_symlink() and _loops(Path(entry.path)))):
                yield from _visible_files(entry.path, f"{prefix}{entry.name}/")


def _loops(link: Path) -> bool:
    return any(above.resolve().is_relative_to(link.resolve()) for above in link.parents)


def size_of(path: str) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116
    except FileNotFoundError:
        return -1
