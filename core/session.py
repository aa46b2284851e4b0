"""Running users' files for one plan, one step or one query of a hosted model."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Container, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from quintain.core.errors import QuintainError
from quintain.core.files import Code
from quintain.core.services import RequestCounter
from quintain.core.usercode import bundle, environment
from quintain.core.usercode.bundle import Bundle
from quintain.core.usercode.snapshot import Access, Snapshot
from quintain.core.usercode.views import FromCopy, InPlace


class Inputs(Protocol):
    """What a session needs of the artifact store and of this machine's copies."""

    folders: tuple[str, ...]
    """Where those are."""

    def data(self, name: str) -> bytes: ...

    def put(self, content: bytes, key: str | None = None) -> str:
        """Store bytes, and file them under `key` if there is one."""

    def indexed(self, key: str) -> list[str]: ...

    def put_file(self, path: Path) -> str: ...

    def counter(self, service: str) -> RequestCounter: ...

    def unpack(self, snapshot: Snapshot) -> str:
        """The folder that holds a checked copy of each of a snapshot's files, under its whole original path."""

    def remember(self, main: str, accesses: Iterable[tuple[Access, str]]) -> None:
        """Have the next submission of a file from this machine ship more."""


@dataclass
class Usage:
    """The users' code that a step or a loaded model has used."""

    bundles: list[Bundle] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Other reasons why it may not be what its key says."""

    def add(self, other: "Usage") -> None:
        self.bundles = list(dict.fromkeys(self.bundles + other.bundles))
        self.warnings = list(dict.fromkeys(self.warnings + other.warnings))

    def is_keyed(self) -> bool:
        return not self.warnings and not any(each.view.unforeseen for each in self.bundles)

    def unkeyed(self, inputs: Inputs) -> list[str]:
        """What it has used that is not in its key, in words. The next submission will ship that."""
        found = list(self.warnings)
        for view in (each.view for each in self.bundles if isinstance(each.view, FromCopy) and each.view.unforeseen):
            accesses, main = dict(view.unforeseen), view.snapshot.main
            inputs.remember(
                main, [(access, subject) for subject, access in accesses.items() if subject in view.lasting]
            )
            subject, access = next(iter(accesses.items()))
            what = {"variable": f"the variable {subject}", "relative": "a relative path"}.get(access, subject)
            found.append(environment.masked(f"{Path(main).name} used {what}, which planning had not seen."))
        return found


class Session:
    def __init__(self, inputs: Inputs, submitters_variables: bool, watched: Container[str] = ()) -> None:
        """`watched` are the manifests of the files to run in place, so as to learn what they depend on."""
        self.inputs, self._submitters_variables, self._watched = inputs, submitters_variables, watched
        self.usage = Usage()
        self._latest: dict[Code, Bundle] = {}
        self._learnt: dict[str, Snapshot] = {}
        self._computed: dict[str, Any] = {}
        self._put_file = functools.cache(inputs.put_file)

    @contextlib.contextmanager
    def entered(self) -> Iterator["Session"]:
        token = _current.set(self)
        try:
            with bundle.scope():
                yield self
        finally:
            _current.reset(token)

    def run(self, code: Code) -> ModuleType:
        bundle.deactivate()
        snapshot = Snapshot.read(self.inputs.data(code.manifest), code.origin)
        if code.manifest in self._watched:
            own = Bundle(InPlace(snapshot, self.inputs.folders), code.key)
        else:
            view = FromCopy(snapshot, self.inputs.folders, self.inputs.unpack(snapshot), self._submitters_variables)
            own = Bundle(view, code.key or code.manifest)
        self._latest[code] = own
        self.usage.bundles.append(own)
        with _as_a_module(snapshot.main):
            return own.run()

    def run_plugin(self, code: Code) -> Bundle:
        self.run(code)
        own = self.usage.bundles.pop()  # It counts only for the steps that use its methods.
        for method in own.methods.values():  # Their annotations name modules that only now can be looked up.
            method.model_rebuild(raise_errors=False)
        return own

    def latest(self, code: Code) -> Bundle:
        return self._latest[code]

    def seal(self, code: Code) -> Code:
        """The file with all that its latest run has been seen to depend on."""
        own = self._latest[code]
        if not isinstance(own.view, InPlace):
            return code
        bundle.deactivate()
        snapshot = own.view.sealed(self._put_file)
        sealed = self._stored(snapshot)
        own.key = sealed.key
        self._learnt.setdefault(code.manifest, snapshot).merge(snapshot)
        own.activate()
        return sealed

    def learnt(self) -> dict[str, Code]:
        """For each watched manifest, the file with all that any of its runs was seen to depend on."""
        for code, own in self._latest.items():
            if code.manifest not in self._learnt and isinstance(own.view, InPlace):  # It failed before it was sealed.
                self.seal(code)
        bundle.deactivate()
        return {manifest: self._stored(snapshot) for manifest, snapshot in self._learnt.items()}

    def _stored(self, snapshot: Snapshot) -> Code:
        return Code(manifest=self.inputs.put(snapshot.manifest()), origin=snapshot.origin, key=snapshot.key())

    def once[T](self, key: str, compute: Callable[[], T]) -> T:
        """A value that a plan needs for many cells."""
        if key not in self._computed:
            self._computed[key] = compute()
        return self._computed[key]  # type: ignore[no-any-return]


_current: ContextVar[Session] = ContextVar("session")


def current() -> Session:
    return _current.get()


def import_code(code: Code) -> ModuleType:
    """Run a user's Python file. It shares no module with any other, nor with an earlier run of itself."""
    return current().run(code)


@contextlib.contextmanager
def _as_a_module(main: str) -> Iterator[None]:
    """Stops a script that takes itself for the program: no parser of its own accepts these arguments."""
    arguments, sys.argv = sys.argv, [main, "--imported-by-quintain"]
    try:
        yield
    except SystemExit as error:
        in_parser = any(frame.name == "parse_args" for frame in traceback.extract_tb(error.__traceback__))
        raise QuintainError(
            f"{main} {'reads the command line' if in_parser else 'calls sys.exit'} when it is imported. "
            "Move that under `if __name__ == '__main__':`."
        ) from None
    finally:
        sys.argv = arguments
