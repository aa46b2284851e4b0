"""A user's files, named by their contents so that any worker can fetch them."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from pydantic import ValidationInfo, model_validator

from quintain.core.spec import Spec


@dataclass
class Shipment:
    """The validation context of a campaign file: the paths already stored, and those still wanted."""

    stored: dict[str, dict[str, str]]
    wanted: list[str] = field(default_factory=list)


class Files(Spec):
    """A file, a folder or a glob. A campaign file gives a path, relative to itself."""

    role: ClassVar[str] = "data"

    manifest: str
    """The artifact that lists each file's name and digest."""
    origin: str = ""
    """Where the files were when they were submitted. It is no part of any cache key."""
    key: str = ""
    """What stands for them in cache keys, if not the manifest: a digest that is blind to what cannot matter."""

    @model_validator(mode="before")
    @classmethod
    def _look_up(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, dict | Files) or not isinstance(info.context, Shipment):
            return value
        if not isinstance(value, str) or not value:
            raise ValueError("should be a path")
        request = f"{cls.role}:{value}"
        if request not in info.context.stored:
            info.context.wanted.append(request)
            return {"manifest": ""}
        stored = info.context.stored[request]
        if "error" in stored:
            raise ValueError(stored["error"])
        return stored


class Code(Files):
    """A Python file, with all that it depends on. Its manifest is a `Snapshot`."""

    role: ClassVar[str] = "code"


class Fetcher(Protocol):
    def fetch(self, files: Files) -> Path:
        """The files on this machine: the file itself if the path named one, otherwise a folder."""


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value. It refuses NaN and infinity, which have no JSON form."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, allow_nan=False).encode()).hexdigest()
