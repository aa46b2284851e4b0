"""The digests of files that this machine has read before, so that an unchanged file is not read again."""

import contextlib
import hashlib
import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

from quintain.jobs.planning.origins import Version

_SETTLING = 2 * 10**9
"""Nanoseconds within which two writes may leave a file with the same times."""


class KnownFiles:
    """What is known of one file, or of the files of one folder. Losing it costs only time."""

    def __init__(self, folder: Path, subject: str) -> None:
        self._path = folder / hashlib.sha256(os.fsencode(subject)).hexdigest()[:32]
        self._files: dict[str, list[Any]] = {}
        self.stored: dict[str, Any] = {}
        """By name, what is known of the artifacts that hold them."""
        with contextlib.suppress(OSError, ValueError):
            self._files, self.stored = json.loads(self._path.read_bytes())
        self._opened = time.time_ns()

    def digest(self, name: str, version: Version) -> str | None:
        *known, digest = self._files.get(name, [None])
        return digest if known == list(version) else None

    def is_settled(self, version: Version) -> bool:
        """Whether a later write is sure to give another version."""
        return version.changed < self._opened - _SETTLING

    def note(self, name: str, version: Version, digest: str) -> None:
        """`version` is from before the file was read."""
        if self.is_settled(version):
            self._files[name] = [*version, digest]

    def save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        (draft := self._path.with_suffix(f".{uuid.uuid4().hex}")).write_text(json.dumps([self._files, self.stored]))
        draft.replace(self._path)
