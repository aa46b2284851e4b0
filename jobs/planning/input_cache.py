"""This machine's copies of shipped files."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from quintain.core.errors import Damaged, QuintainError
from quintain.core.usercode import environment
from quintain.core.usercode.snapshot import Access, Snapshot, file_digest
from quintain.core.usercode.views import folders_of
from quintain.db.artifacts import Artifacts, is_intact
from quintain.db.request_counts import StoredCounter

if TYPE_CHECKING:
    from quintain.core.files import Files

_CHECKED_AT_EVERY_STEP = 64
"""An input of more files than this is checked once for each submission."""


class InputCache:
    """Fetches files once, and checks them before each use. What is damaged is fetched, or even shipped, again."""

    def __init__(self, artifacts: Artifacts, home: Path) -> None:
        self.artifacts = artifacts
        self._folder = home.resolve() / "inputs" / _short(artifacts.shown)
        self.folders = (str(self._folder), *filter(None, [artifacts.folder]))
        self.repairs: list[str] = []
        """What it has had to do since `begin`, for the log."""
        self._checked: dict[str, tuple[Path, int]] = {}
        self._submission: str | None = None

    def begin(self, submission: str) -> None:
        """A plan or a step is about to read inputs."""
        same = submission == self._submission
        self._checked = {key: each for key, each in self._checked.items() if same and each[1] > _CHECKED_AT_EVERY_STEP}
        self._submission, self.repairs = submission, []

    def fetch(self, files: "Files") -> Path:
        if files.manifest not in self._checked:
            manifest = json.loads(self.artifacts.data(files.manifest))
            target, names = self._folder / f"{files.role}-{files.manifest}", manifest["files"]
            if stray := next((name for name in names if name.startswith("/") or ".." in name.split("/")), None):
                raise QuintainError(f"A shipped file's name leads out of its folder: {stray}")
            self._lay_out(str(target), names, files.origin, symbolic=True)
            self._checked[files.manifest] = target / manifest["main"], len(names)
        return self._checked[files.manifest][0]

    def unpack(self, snapshot: Snapshot) -> str:
        root = f"{self._folder}/code-{_short(snapshot.origin)}-{snapshot.stored_as}"
        for folder in folders_of(snapshot):
            Path(root + folder).mkdir(parents=True, exist_ok=True)
        # Code may resolve its own path, which a symbolic link would lead into the store.
        self._lay_out(root, {path[1:]: name for path, name in snapshot.files.items()}, "/", symbolic=False)
        return root

    def with_original_paths(self, text: str) -> str:
        return re.sub(re.escape(f"{self._folder}/code-") + "[0-9a-f]+-[0-9a-f]{64}", "", text)

    def _lay_out(self, target: str, files: dict[str, str], origin: str, symbolic: bool) -> None:
        def place(name: str) -> None:
            (path := Path(target, name)).parent.mkdir(parents=True, exist_ok=True)
            try:
                self.artifacts.place(files[name], path, symbolic)
            except Damaged:
                if not (original := Path(origin, name)).is_file() or file_digest(original) != files[name]:
                    raise
                self.put_file(original)
                self.artifacts.place(files[name], path, symbolic)
                self.repairs.append(_shipped_again(original))

        if missing := [name for name, artifact in files.items() if not is_intact(f"{target}/{name}", artifact)]:
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(place, missing))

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
        with path.open("rb") as content:
            name = self.artifacts.put_file(content)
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
        return self._folder.parent.with_name("unforeseen") / _short(main)


def _short(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def _shipped_again(path: Path) -> str:
    return environment.masked(f"The stored copy of {path} was missing or damaged, and has been shipped again.")
