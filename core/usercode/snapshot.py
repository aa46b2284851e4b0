"""A snapshot: all that a user's Python file was found to depend on, on the machine from which it was submitted."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from quintain.core.errors import QuintainError
from quintain.core.usercode import environment, libraries
from quintain.core.usercode.sources import Source, read_source

Access = Literal["argument", "probe", "list", "resolve", "import", "read", "write", "variable", "relative"]
"""What code does with a path, from the least telling to the most; or that it uses a variable, or a relative path."""

Store = Callable[[Path], str]
"""Keeps a file, and returns the digest of its contents."""

_BY_PATH = ("files", "sources", "private", "folders", "links", "absent", "outputs")
_DEEPEST_NAMED = 4


@dataclass
class Snapshot:
    """Its paths are absolute. Stored, they are relative to the main file, so a project that moves keeps its key."""

    main: str
    cwd: str
    home: str
    path: list[str]
    """Where its modules are looked for."""
    files: dict[str, str] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    """For those files that are only imported, a digest that is blind to comments."""
    private: dict[str, str] = field(default_factory=dict)
    """Hidden files, such as .env. They count, but are not copied."""
    folders: dict[str, list[str] | None] = field(default_factory=dict)
    """With their entries if they were listed. A folder among those ends in a slash."""
    links: dict[str, str] = field(default_factory=dict)
    absent: dict[str, None] = field(default_factory=dict)
    outputs: dict[str, None] = field(default_factory=dict)
    """What the code wrote, and so does not depend on."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """A digest of each value, or None if it was not set."""
    relative: bool = False
    """Whether it uses paths relative to `cwd`."""
    stored_as: str = ""
    """The manifest that it was read from."""

    @classmethod
    def of(cls, main: Path, store: Store) -> "Snapshot":
        """A file as this process sees it, with what its text names."""
        path = list(dict.fromkeys([str(main.parent), *libraries.search_path()]))
        snapshot = cls(str(main), os.getcwd(), os.path.expanduser("~"), path)
        snapshot.observe("import", str(main), store)
        return snapshot

    @property
    def origin(self) -> str:
        return os.path.dirname(self.main)

    def is_hidden(self, path: str) -> bool:
        """Whether it is a dot file or, outside the project, in a dot folder or one of the system's."""
        if libraries.is_under(path, [self.origin]):
            return os.path.basename(path).startswith(".")
        return "/." in path.removeprefix(os.path.commonpath([path, self.origin])) or libraries.is_of_the_machine(path)

    def observe(self, access: Access, subject: str, store: Store) -> None:
        """Add what an access finds on this machine now."""
        if access == "variable":
            self.variables[subject] = environment.digest_of(subject)
        elif access == "relative":
            self.relative = True
        elif access == "resolve":
            self.links[subject] = os.path.realpath(subject)
        elif os.path.isdir(subject):
            self.folders[subject] = entries_of(subject) if access == "list" else self.folders.get(subject)
        elif not os.path.exists(subject):
            self.absent[subject] = None
        elif os.path.isfile(subject) and os.access(subject, os.R_OK):
            self._add_file(subject, access != "read" and subject.endswith(".py"), store)

    def _add_file(self, path: str, as_source: bool, store: Store) -> None:
        if self.is_hidden(path) and not as_source:
            self.private[path] = private_digest(path)
            return
        if not as_source:
            self.sources.pop(path, None)
        if path not in self.files:
            self.files[path] = store(Path(path))
            if as_source:
                source = read_source(Path(path).read_bytes())
                self.sources[path] = source.digest
                self._add_named(source, os.path.dirname(path), store)

    def _add_named(self, source: Source, folder: str, store: Store) -> None:
        """Watching cannot see into code that only a step runs, such as an attack's search. Its text says most of it."""
        for name in filter(environment.is_keyed, source.variables):
            self.observe("variable", name, store)
        for level, name in source.imports:
            self._add_module(level, name, folder, store)
        folders = {folder}
        for _ in range(_DEEPEST_NAMED):
            named = {os.path.normpath(os.path.join(each, text)) for each in folders for text in source.strings}
            named = {path for path in named - folders if libraries.is_under(path, (folder, self.origin))}
            for path in sorted(filter(os.path.isfile, named)):
                self.observe("probe", path, store)
            folders = set(filter(os.path.isdir, named)) - {folder, self.origin}

    def _add_module(self, level: int, name: str, folder: str, store: Store) -> None:
        parts = name.split(".")
        if level:
            folders = [os.path.normpath(os.path.join(folder, *[".."] * (level - 1)))]
        else:
            self.path += [root for root in libraries.editable_roots(parts[0]) if root not in self.path]
            folders = [*self.path, *libraries.library_path()]
        for depth, part in enumerate(parts):
            found = libraries.locate(f".{part}" if level or depth else part, folders)
            if isinstance(found, str):
                self.observe("import", found, store)
                found = [os.path.dirname(found)] if found.endswith("/__init__.py") else []
            folders = found

    def key(self) -> str:
        """A digest of all that can change what the code does."""
        stored = self._stored(lambda name: name)
        stored["files"] |= stored["sources"]
        stored["folders"] = {name: entries for name, entries in stored["folders"].items() if entries is not None}
        stored["links"] = {name: target for name, target in stored["links"].items() if name != target}
        counted = [stored[part] for part in ("main", "files", "private", "folders", "links", "absent", "variables")]
        return hashlib.sha256(
            json.dumps([counted, self.relative and stored["cwd"]], sort_keys=True).encode()
        ).hexdigest()

    def manifest(self) -> bytes:
        """Its stored form. A variable's value is not in it even as part of a file's name."""
        stored = self._stored(lambda name: environment.masked(name, self.variables, "\0{}\0"))
        return json.dumps(stored, sort_keys=True).encode()

    def _stored(self, mask: Callable[[str], str]) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "stored_as"}
        return _renamed(fields, lambda path: mask(os.path.relpath(path, self.origin)), mask)

    @classmethod
    def read(cls, manifest: bytes, origin: str) -> "Snapshot":
        """Refuses if a variable that the code reads is not set here as it was for the submitter."""
        stored = {"cwd": ".", "home": os.path.expanduser("~"), "path": ["."], **json.loads(manifest)}
        for name, digest in stored.get("variables", {}).items():
            if environment.digest_of(name) != digest:
                raise QuintainError(
                    f"{stored['main']} reads the environment variable {name}, which is not the same here as where "
                    "the campaign was submitted. On a remote cluster, set it alike on every node."
                )

        def unmask(name: str) -> str:
            return re.sub("\0(.*?)\0", lambda found: os.environ[found[1]], name)

        fields = _renamed(stored, lambda name: os.path.normpath(os.path.join(origin or "/", unmask(name))), unmask)
        return cls(**fields, stored_as=hashlib.sha256(manifest).hexdigest())

    def merge(self, other: "Snapshot") -> None:
        """Add what another use of the same file was found to depend on."""
        read = {path for each in (self, other) for path in each.files.keys() - each.sources.keys()}
        listed = {path: entries for path, entries in self.folders.items() if entries is not None}
        for part in (*_BY_PATH, "variables"):
            getattr(self, part).update(getattr(other, part))
        self.folders |= listed
        self.sources = {path: digest for path, digest in self.sources.items() if path not in read}
        self.path = list(dict.fromkeys(self.path + other.path))
        self.relative |= other.relative


def _renamed(fields: dict[str, Any], path: Callable[[str], str], entry: Callable[[str], str]) -> dict[str, Any]:
    renamed = {part: {path(name): value for name, value in fields.get(part, {}).items()} for part in _BY_PATH}
    renamed["links"] = {name: path(target) for name, target in renamed["links"].items()}
    renamed["folders"] = {name: each and [*map(entry, each)] for name, each in renamed["folders"].items()}
    places = {part: path(fields[part]) for part in ("main", "cwd", "home")}
    return {**fields, **renamed, **places, "path": [*map(path, fields["path"])]}


def entries_of(folder: str) -> list[str]:
    with os.scandir(folder) as entries:
        return [entry.name + "/" * entry.is_dir() for entry in entries if entry.name != "__pycache__"]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def private_digest(path: str) -> str:
    return environment.slow_digest("", file_digest(Path(path)).encode())
