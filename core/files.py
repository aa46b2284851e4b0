"""A user's files, named by their contents so that any worker can fetch them."""

import hashlib
import json
import operator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from pydantic import Field, ValidationInfo, model_validator

from quintain.core.folders import Folder, folder_at
from quintain.core.spec import Spec


@dataclass
class Shipment:
    """The validation context of a campaign file: the paths already stored, and those still wanted."""

    stored: dict[str, dict[str, str]]
    wanted: list[str] = field(default_factory=list)


class Files(Spec):
    """A file, a folder or a glob. A campaign file gives a path, relative to itself, or a URL to read in place."""

    role: ClassVar[str] = "data"

    manifest: str
    """The artifact that lists each file's name and digest."""
    origin: str = ""
    """Where the files were when they were submitted. It is no part of any cache key."""
    key: str = ""
    """What stands for them in cache keys, if not the manifest: a digest that is blind to what cannot matter."""
    packed: str = Field("", exclude_if=operator.not_)
    """The artifact that says where the files lie that are not shipped whole."""
    selection: str = Field("", exclude_if=operator.not_)
    """Of a folder of images, a digest of which are shipped. `key` is then one of their contents."""

    @model_validator(mode="before")
    @classmethod
    def _look_up(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Files) or not isinstance(info.context, Shipment):
            return value
        if isinstance(value, dict):
            return info.context.stored.get(request_for(value.get("packed")), value)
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

    def folder(self, fetcher: "Fetcher") -> Folder:
        return fetcher.folder(self) if self.packed else folder_at(fetcher.fetch(self))

    def keyed(self, key: str) -> Self:
        """For a step that reads only a part of them, which `key` stands for."""
        return self.model_copy(update={"key": key, "selection": ""})


def request_for(packed: object) -> str:
    """Under which name an input of an exported campaign is found, once more of its images have been shipped."""
    return f"packed:{packed}"


def is_files(value: Any) -> bool:
    """Whether a value is the JSON form of `Files`."""
    return isinstance(value, dict) and {"manifest", "origin"} <= value.keys() <= Files.model_fields.keys()


class ImageFiles(Files):
    """Files of labelled images. A table among them travels with the images that it names."""

    role: ClassVar[str] = "images"


class Photos(Files):
    """Files of unlabelled images."""

    role: ClassVar[str] = "photos"


class Code(Files):
    """A Python file, with all that it depends on. Its manifest is a `Snapshot`."""

    role: ClassVar[str] = "code"


class Fetcher(Protocol):
    def fetch(self, files: Files) -> Path:
        """The files on this machine: the file itself if the path named one, otherwise a folder."""

    def folder(self, files: Files) -> Folder:
        """Those files, and any that are only listed."""


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value. It refuses NaN and infinity, which have no JSON form."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, allow_nan=False).encode()).hexdigest()
