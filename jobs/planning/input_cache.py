"""This machine's copies of shipped files."""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from quintain.core.errors import Damaged, QuintainError
from quintain.core.files import Files, ImageFiles, Photos
from quintain.core.folders import Folder
from quintain.core.usercode import environment
from quintain.core.usercode.snapshot import Access, Snapshot, file_digest
from quintain.core.usercode.views import folders_of
from quintain.db.artifacts import Artifacts, is_intact, is_stamped, stamp
from quintain.db.request_counts import StoredCounter
from quintain.jobs.planning.known_files import KnownFiles
from quintain.jobs.planning.listed_folder import ListedFolder, changed, reading_in_place
from quintain.jobs.planning.origins import Bucket, Directory, Origin, Version, is_url, origin_at
from quintain.jobs.planning.pack_index import PackIndex

_ALWAYS_COMPARED = 2**20
"""A file of more bytes is compared with its stored copy only once either has been written to."""
_CHECKED_AT_EVERY_STEP = 64
"""An input of more files than this is checked once for each submission."""


class InputCache:
    """Fetches files once for all of a machine's processes, and checks them before each use.

    What is damaged is fetched, or even shipped, again.
    """

    def __init__(self, artifacts: Artifacts, home: Path) -> None:
        self.artifacts = artifacts
        self._home = home.resolve()
        self._folder = self._home / "inputs" / _short(artifacts.shown)
        self.folders = (str(self._folder), *filter(None, [artifacts.folder]))
        self.repairs: list[str] = []
        """What it has had to do since `begin`, for the log."""
        self.origins: dict[str, Origin] = {}
        self._checked: dict[tuple[str, str, str], tuple[Path, int]] = {}
        self._in_place: dict[tuple[Directory, str], Version] = {}
        """The whole files that this step reads where they are, as they were when they were checked."""
        self._wanted: dict[Files, dict[int, None]] | None = None
        self._index = functools.lru_cache(8)(lambda packed: PackIndex.load(packed, artifacts))
        self._listed = functools.lru_cache(8)(lambda path, of: ListedFolder(path, of, self._index(of.packed), self))
        self._submission: str | None = None

    def begin(self, submission: str) -> None:
        """A plan or a step is about to read inputs."""
        same = submission == self._submission
        self._checked = {key: each for key, each in self._checked.items() if same and each[1] > _CHECKED_AT_EVERY_STEP}
        self._submission, self.repairs = submission, []
        self._in_place = self._in_place if self._checked else {}

    def confirm(self) -> None:
        """A step has ended. Its result stands only if what it read in place has not changed meanwhile."""
        for (origin, name), version in self._in_place.items():
            with reading_in_place(origin, name):
                if origin.version(name)._replace(inode=version.inode) != version:  # Some mounts renumber them.
                    self._checked = {}
                    raise changed(origin, name)

    @contextlib.contextmanager
    def planning(self) -> Iterator[dict[Files, dict[int, None]]]:
        """Yields the rows of listed folders that are asked for meanwhile, but are not shipped."""
        self._wanted = {}
        try:
            yield self._wanted
        finally:
            self._wanted = None

    def want(self, files: Files, rows: list[int]) -> None:
        if self._wanted is None:
            raise QuintainError(f"A step read images of {files.origin} that its plan had not asked for.")
        self._wanted.setdefault(files, {}).update(dict.fromkeys(rows))

    def fetch(self, files: Files) -> Path:
        place = files.role, files.manifest, files.origin if is_url(files.origin) else ""
        if place not in self._checked:
            manifest = json.loads(self.artifacts.data(files.manifest))
            target = self._folder / "-".join(filter(None, [files.role, place[2] and _short(place[2]), files.manifest]))
            names = manifest["files"]
            loose = self._index(files.packed).digests() if "listed" in manifest and not _of_images(files) else {}
            if stray := next((name for name in names | loose if name.startswith("/") or ".." in name.split("/")), None):
                raise QuintainError(f"A shipped file's name leads out of its folder: {stray}")
            target.mkdir(parents=True, exist_ok=True)
            if is_url(files.origin):
                self._link(target, names, files)
            else:
                self._lay_out(str(target), names, files.origin, symbolic=True)
                self._extract(target, loose, files)
            self._checked[place] = target / manifest["main"], len(names) + len(loose)
        return self._checked[place][0]

    def folder(self, files: Files) -> Folder:
        """Of files that have a `packed` record."""
        # Steps differ in their keys, and share the folder.
        return self._listed(self.fetch(files), Files(manifest=files.manifest, origin=files.origin, packed=files.packed))

    def origin(self, url: str) -> Origin:
        if url not in self.origins:
            self.origins[url] = origin_at(url)
        return self.origins[url]

    def known(self, subject: str) -> KnownFiles:
        return KnownFiles(self._home / "known", f"{self._folder.name} {subject}")

    def pack(self, name: str) -> Path:
        self._lay_out(str(folder := self._folder / f"pack-{name}"), {"pack": name}, None, symbolic=True)
        return folder / "pack"

    def download(self, bucket: Bucket, name: str, digest: str) -> Path:
        """This machine's copy of an object that is read in place."""
        path = self._folder / "downloads" / digest[:2] / digest
        if not is_stamped(str(path), digest):
            with self._locked("download", digest):
                if not is_stamped(str(path), digest):
                    with _writing(path, digest) as file:
                        if bucket.download(name, file) != digest:
                            raise changed(bucket, name)
        return path

    def _link(self, target: Path, names: dict[str, str], files: Files) -> None:
        """Lay out links to whole files that are read in place."""
        origin, versions = self.origin(files.origin), self._index(files.packed).versions

        def link(name: str) -> None:
            with reading_in_place(origin, name):
                if isinstance(origin, Bucket):
                    source = self.download(origin, name, names[name])
                else:
                    source, version = Path(origin.path(name)), origin.version(name)
                    if list(version) != versions.get(name) and self._digest(source) != names[name]:
                        raise changed(origin, name)
                    self._in_place[origin, name] = version
            (path := target / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.symlink_to(source)

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(link, names))

    def _digest(self, path: Path) -> str:
        known, version = self.known(str(path)), Version.of(path)
        if not (digest := known.digest("", version)):
            known.note("", version, digest := file_digest(path))
            known.save()
        return digest

    def _extract(self, target: Path, digests: dict[str, str], files: Files) -> None:
        """Lay out packed files, for a library that wants a folder."""

        def missing() -> list[str]:
            return [name for name, digest in digests.items() if not is_intact(f"{target}/{name}", digest)]

        if missing():
            with self._locked("extract", str(target)):
                names = missing()
                for name, content in zip(names, self._listed(target, files).read(names), strict=True):
                    with _writing(target / name, digests[name]) as file:
                        file.write(content)

    @contextlib.contextmanager
    def _locked(self, act: str, subject: str) -> Iterator[None]:
        """Keeps this machine's other processes and threads from fetching the same thing. Subjects share 256 locks."""
        (folder := self._home / "locks").mkdir(parents=True, exist_ok=True)
        with (folder / f"{act}-{_short(subject)[:2]}").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def unpack(self, snapshot: Snapshot) -> str:
        root = f"{self._folder}/code-{_short(snapshot.origin)}-{snapshot.stored_as}"
        for folder in folders_of(snapshot):
            Path(root + folder).mkdir(parents=True, exist_ok=True)
        # Code may resolve its own path, which a symbolic link would lead into the store.
        self._lay_out(root, {path[1:]: name for path, name in snapshot.files.items()}, "/", symbolic=False)
        return root

    def with_original_paths(self, text: str) -> str:
        return re.sub(re.escape(f"{self._folder}/code-") + "[0-9a-f]+-[0-9a-f]{64}", "", text)

    def _lay_out(self, target: str, files: dict[str, str], origin: str | None, symbolic: bool) -> None:
        def place(name: str) -> None:
            (path := Path(target, name)).parent.mkdir(parents=True, exist_ok=True)
            try:
                self.artifacts.place(files[name], path, symbolic)
            except Damaged:
                original = origin and Path(origin, name)
                if not original or not original.is_file() or file_digest(original) != files[name]:
                    raise
                self.put_file(original)
                self.artifacts.place(files[name], path, symbolic)
                self.repairs.append(_shipped_again(original))

        def missing() -> list[str]:
            return [name for name, artifact in files.items() if not is_intact(f"{target}/{name}", artifact)]

        if missing():
            with self._locked("lay-out", target), ThreadPoolExecutor(8) as threads:
                list(threads.map(place, missing()))

    def data(self, name: str) -> bytes:
        return self.artifacts.data(name)

    def put(self, content: bytes, key: str | None = None) -> str:
        name = self.artifacts.put(content)
        if key:
            self.artifacts.add_to_index(key, name)
        return name

    def counter(self, service: str) -> StoredCounter:
        return StoredCounter(self.artifacts, self._submission or "", service)

    def indexed(self, key: str) -> list[str]:
        return self.artifacts.indexed(key)

    def put_file(self, path: Path) -> str:
        version = Version.of(path)
        if version.size <= _ALWAYS_COMPARED or not (known := self.known(str(path))).is_settled(version):
            return self._put_file(path)
        name = known.digest("", version)
        if not (name and known.stored.get(name) == self.artifacts.version(name) and self.artifacts.keep(name)):
            known.note("", version, name := self._put_file(path))
        known.stored = {name: self.artifacts.version(name)}
        known.save()
        return name

    def put_pack(self, content: bytes, origin: str) -> str:
        return self._noting_repair(self.artifacts.put(content), Path(origin))

    def _put_file(self, path: Path) -> str:
        with path.open("rb") as content:
            return self._noting_repair(self.artifacts.put_file(content), path)

    def _noting_repair(self, name: str, path: Path) -> str:
        if name in self.artifacts.repaired:
            self.artifacts.repaired.discard(name)
            self.repairs.append(_shipped_again(path))
        return name

    def remember(self, main: str, accesses: Iterable[tuple[Access, str]]) -> None:
        known = self.remembered(main)
        if new := [each for each in accesses if each not in known and environment.masked(each[1]) == each[1]]:
            (record := self._record(main)).parent.mkdir(parents=True, exist_ok=True)
            with record.open("a") as file:
                file.writelines(json.dumps(each) + "\n" for each in new)

    def remembered(self, main: str) -> list[tuple[Access, str]]:
        """What earlier steps have used of a Python file's surroundings that planning had not seen."""
        found = []
        with contextlib.suppress(FileNotFoundError, ValueError):
            for line in self._record(main).read_text().splitlines():
                access, subject = json.loads(line)
                found.append((access, subject))
        return found

    def _record(self, main: str) -> Path:
        return self._home / "unforeseen" / _short(main)


@contextlib.contextmanager
def _writing(path: Path, digest: str) -> Iterator[IO[bytes]]:
    """A file that appears whole and stamped, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.parent / f".{uuid.uuid4().hex}.part"
    try:
        with draft.open("wb") as file:
            yield file
        stamp(str(draft), digest)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _of_images(files: Files) -> bool:
    return isinstance(files, ImageFiles | Photos)


def _short(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def _shipped_again(path: Path) -> str:
    return environment.masked(f"The stored copy of {path} was missing or damaged, and has been shipped again.")
