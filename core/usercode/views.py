"""The two ways in which a user's code sees files and variables: in place while it is watched, and from its snapshot."""

import copy
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from quintain.core.errors import QuintainError
from quintain.core.usercode import environment, libraries
from quintain.core.usercode.snapshot import Access, Snapshot, Store, private_digest


class View:
    """Paths come in three forms: as the code gives them, as they were for the submitter (`original`), and as they are
    on this machine (`real`).
    """

    def __init__(self, snapshot: Snapshot, ours: tuple[str, ...], root: str = "") -> None:
        """`ours` are the engine's own folders. `root` holds the copy, each file under its whole original path."""
        self.snapshot, self._ours, self._root = snapshot, ours, root
        self.cwd = snapshot.cwd
        self._moved = False
        self._folders = folders_of(snapshot)
        self._known = {*self._folders, *snapshot.files}
        self._written: set[str] = set()
        self.unforeseen: dict[str, Access] = {}
        """What it used that its snapshot lacks, and so its key too."""

    def real(self, path: str) -> str:
        return self._root + path if self._is_tracked(path, True) else path

    def original(self, given: str) -> str:
        path = os.path.normpath(os.path.join(self.cwd, given))
        return path.removeprefix(self._root) or "/" if self._in_copy(path) else path

    def change_folder(self, given: str) -> None:
        self.cwd, self._moved = self.original(given), True

    def access(self, access: Access, given: str, direct: bool) -> str:
        """The path to use in place of the one given. `direct` is false if a library acts for the user's code."""
        path, copied = self.original(given), self._in_copy(given)
        # A library looks for optional files of its own, and often only once in a process.
        optional = not direct and access == "probe" and not self._may_matter(path)
        if optional or not self._is_tracked(path, direct) or (access == "write" and os.path.isdir(path)):
            return path if copied or self._moved or self.snapshot.relative else given
        if not (os.path.isabs(given) or self._moved or access in ("argument", "write", "resolve")):
            self._use_cwd()
        return self._access(access, path, given, copied)

    def _may_matter(self, path: str) -> bool:
        return path in self._known or libraries.is_under(path, [self.snapshot.origin]) or os.path.exists(path)

    def _in_copy(self, path: str) -> bool:
        return bool(self._root) and libraries.is_under(path, [self._root])

    def _is_tracked(self, path: str, direct: bool) -> bool:
        if libraries.is_under(path, self._ours):
            return False
        if path in self.snapshot.files or (path == self.snapshot.origin):
            return True
        if libraries.is_library(path) or "/__pycache__" in path:
            return False
        if libraries.is_under(path, [self.snapshot.origin]):
            return True
        if direct:
            return not libraries.is_under(path, ("/proc", "/sys", "/dev/null", "/dev/urandom"))
        return not self.snapshot.is_hidden(path)

    def _is_own(self, path: str) -> bool:
        """Whether the code made it, or a folder that it is in."""
        return bool(self._written) and not self._written.isdisjoint([path, *_parents(path)])

    def _access(self, access: Access, path: str, given: str, copied: bool) -> str:
        raise NotImplementedError

    def _use_cwd(self) -> None:
        raise NotImplementedError

    def use_variable(self, name: str) -> None:
        raise NotImplementedError

    def listing(self, given: str) -> list[str] | None:
        """A folder's entries, unless they are to be read from the disk."""
        return None

    def locate(self, name: str, folders: list[str]) -> str | list[str]:
        return libraries.locate(name, folders)

    def working_folder(self) -> str:
        """Where C code finds relative paths."""
        return self.cwd


class InPlace(View):
    """Lets every access through, and records it."""

    def __init__(self, snapshot: Snapshot, ours: tuple[str, ...]) -> None:
        super().__init__(copy.deepcopy(snapshot), ours)
        self._seen: dict[str, list[Access]] = {}
        self._before: dict[str, int | None] = {}

    def _access(self, access: Access, path: str, given: str, copied: bool) -> str:
        if (access != "argument" or os.path.isfile(path)) and not self._written.intersection(_parents(path)):
            if path not in self._seen:
                self._seen[path], self._before[path] = [], _changed_at(path)
            if access not in self._seen[path]:
                self._seen[path].append(access)
            if access == "write":
                self._written.add(path)
        return given

    def _use_cwd(self) -> None:
        self.snapshot.relative = True

    def use_variable(self, name: str) -> None:
        self.snapshot.variables[name] = environment.digest_of(name)

    def sealed(self, store: Store) -> Snapshot:
        """The snapshot that it started from, with all that has been seen since."""
        snapshot = copy.deepcopy(self.snapshot)
        for path, accesses in self._seen.items():
            first = next((access for access in accesses if access != "argument"), None)
            written = "write" in accesses or _changed_at(path) != self._before[path]
            # What it fetched because it was missing, and then read, is an input like any other.
            if written and (first == "write" or "read" not in accesses or not os.path.exists(path)):
                snapshot.files.pop(path, None)
                snapshot.outputs[path] = None
            else:
                for access in (access for access in accesses if access != "write"):
                    snapshot.observe(access, path, store)
        return snapshot


class FromCopy(View):
    """Answers from the snapshot. Anything else is read where it is, and counts as unforeseen."""

    def __init__(self, snapshot: Snapshot, ours: tuple[str, ...], root: str, submitters_variables: bool) -> None:
        super().__init__(snapshot, ours, root)
        self._submitters_variables = submitters_variables
        self._written = set(snapshot.outputs)
        self._in_reach = os.path.isdir(snapshot.origin)
        self.lasting: set[str] = set()
        """Those of the unforeseen paths that are worth adding to its next snapshot."""

    def _access(self, access: Access, path: str, given: str, copied: bool) -> str:
        snapshot = self.snapshot
        if access == "resolve" and path in snapshot.links:
            return self._root + snapshot.links[path] if copied else snapshot.links[path]
        if access == "write":
            self._written.add(path)
            if self.unforeseen.get(path) in ("argument", "probe"):
                del self.unforeseen[path]
        if self._is_own(path):
            return path if self._in_reach or not copied else self._writable(path)
        if path in snapshot.files:
            return self._root + path
        if path in snapshot.private:
            if not os.path.isfile(path) or private_digest(path) != snapshot.private[path]:
                raise QuintainError(
                    f"{self._name} reads {path}, which is not the same here as when the campaign was submitted. "
                    "Hidden files are not copied, since they may hold secrets."
                )
            return path
        if access == "argument":
            if os.path.isfile(path) and not (copied and path in snapshot.absent):
                self._unforeseen(access, path, copied)
            return given if path in self._folders or path in snapshot.absent or not os.path.exists(path) else path
        if access == "resolve":
            return given
        if access == "probe" and path in self._folders:
            return self._root + path
        # Another process may signal through a file at a fixed path, so that one is not hidden once it appears.
        if path in snapshot.absent and (copied or not os.path.exists(path)):
            return self._root + path
        self._unforeseen(access, path, copied)
        if copied and not self._in_reach:
            raise QuintainError(
                f"{self._name} uses {path} only once a step runs, so it was not shipped to this node. "
                "Read it when the file is imported, or when the model is built."
            )
        return path

    @property
    def _name(self) -> str:
        return os.path.basename(self.snapshot.main)

    def _writable(self, path: str) -> str:
        Path(self._root + path).parent.mkdir(parents=True, exist_ok=True)
        return self._root + path

    def _unforeseen(self, access: Access, path: str, copied: bool) -> None:
        if self.unforeseen.get(path, "argument") in ("argument", "probe") and (
            access != "argument" or path not in self.unforeseen
        ):
            self.unforeseen[path] = access
            (self.lasting.add if copied or access != "probe" else self.lasting.discard)(path)

    def _use_cwd(self) -> None:
        if not self.snapshot.relative:
            self._unforeseen("relative", ".", True)

    def use_variable(self, name: str) -> None:
        if name not in self.snapshot.variables:
            environment.read(name)
            self._unforeseen("variable", name, True)
            if not self._submitters_variables:
                raise QuintainError(
                    f"{self._name} reads the environment variable {name} only once a step runs, and this node does "
                    "not have the submitter's. Read it when the file is imported, or when the model is built."
                )

    def listing(self, given: str) -> list[str] | None:
        return None if self._is_own(path := self.original(given)) else self.snapshot.folders.get(path)

    def locate(self, name: str, folders: list[str]) -> str | list[str]:
        found = libraries.locate(name, folders, self.snapshot.files.__contains__, self._folders.__contains__)
        if isinstance(found, str):
            return found
        live = libraries.locate(name, folders)
        return found or live if isinstance(live, str) else list(dict.fromkeys(found + live))

    def working_folder(self) -> str:
        copied = self._root + self.cwd
        return copied if self.cwd in self._folders and (self._moved or self.snapshot.relative) else self.cwd


def folders_of(snapshot: Snapshot) -> set[str]:
    """The folders that its copy has."""
    known = {*snapshot.folders, *([snapshot.cwd] if snapshot.relative else ())}
    return known | {parent for path in (*snapshot.files, *known) for parent in _parents(path)}


def _parents(path: str) -> Iterator[str]:
    while path != (path := os.path.dirname(path)):
        yield path


def _changed_at(path: str) -> int | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_mtime_ns if stat.S_ISREG(found.st_mode) else 0
