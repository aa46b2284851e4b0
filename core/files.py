"""A user's files, named by their contents so that any worker can fetch them."""

import hashlib
import importlib.util
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Protocol

from pydantic import ValidationInfo, model_validator

from quintain.core import registry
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
    """A Python file, with the modules beside it that it imports and the files that it names."""

    role: ClassVar[str] = "code"


class Fetcher(Protocol):
    def fetch(self, files: Files) -> Path:
        """The files on this machine: the file itself if the path named one, otherwise a folder."""


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value. It refuses NaN and infinity, which have no JSON form."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, allow_nan=False).encode()).hexdigest()


_neighbours: list[Path] = []


def import_code(code: Code, fetcher: Fetcher) -> ModuleType:
    """Run a user's Python file as a module named after its contents."""
    path = fetcher.fetch(code)
    # A long-lived worker meets many versions of `layers.py`; forget those of the last user.
    while _neighbours:
        folder = _neighbours.pop()
        sys.path.remove(str(folder))
        for name, module in list(sys.modules.items()):
            top = name.partition(".")[0]
            where = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if where and (Path(where) == folder / f"{top}.py" or Path(where).is_relative_to(folder / top)):
                del sys.modules[name]
    _neighbours.append(path.parent)
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True  # Bytecode is matched by size and second, so a quick edit would be missed.
    importlib.invalidate_caches()

    name = registry.USER_MODULE + code.manifest[:24]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def use_plugins(plugins: tuple[Code, ...], fetcher: Fetcher) -> None:
    """Register the methods of a campaign's plug-in files, and of no other campaign's."""
    names = [registry.USER_MODULE + code.manifest[:24] for code in plugins]
    for name, code in zip(names, plugins, strict=True):
        if name not in sys.modules:
            import_code(code, fetcher)
    registry.activate(names)
