"""A bundle: one run of a user's file, with modules, a search path, a working folder and variables of its own.

Python has one of each in a process, so at most one bundle is active at a time. A bundle becomes active whenever its
code imports, or touches a file or a variable. Its frames are known by their builtins, which are its own too.
"""

import builtins
import contextlib
import importlib.util
import itertools
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path, PurePath
from types import CodeType, ModuleType
from typing import Any

from quintain.core.usercode import environment, interception, libraries, sources
from quintain.core.usercode.snapshot import file_digest
from quintain.core.usercode.views import View

_LONGEST_LIST_OF_PATHS = 64
_REMEMBERED_ARGUMENTS = 4096
_PATH_END = re.compile(r"[/.][\w-]+/?\Z")

_lock = threading.RLock()
_numbers = itertools.count()
_extensions: dict[str, str] = {}
"""The first copy of each compiled module, by its contents. Most cannot be loaded from a second."""


class _Process:
    active: "Bundle | None" = None
    scopes = 0


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Bundles may be active while this lasts. Afterwards the process is as it was."""
    with _lock:
        _Process.scopes += 1
    try:
        yield
    finally:
        with _lock:
            _Process.scopes -= 1
            if not _Process.scopes:
                deactivate()
                interception.uninstall()


def deactivate() -> None:
    """Give the process its own modules, search path, working folder and variables back."""
    with _lock:
        if _Process.active:
            _Process.active.withdraw()
            _Process.active = None


class Bundle:
    def __init__(self, view: View, key: str) -> None:
        self.view, self.key = view, key
        self.methods: dict[tuple[str, str], Any] = {}
        """Those that it defines, by kind and name."""
        self.connected = False
        """Whether it has opened a connection or started a program."""
        snapshot = view.snapshot
        interception.install()  # Its builtins must have the stand-in for `open`.
        self._builtins = {
            **vars(builtins),
            "__import__": self._import,
            interception.BUNDLE: self,
            sources.ON_ARGUMENT: self._on_argument,
        }
        self._modules: dict[str, ModuleType | None] = {}
        self._files: dict[str, str] = {}
        self._checked: set[str] = set()
        self._claimed: dict[str, list[str]] = {}
        self._path = [*map(view.real, snapshot.path), *(entry for entry in sys.path if entry not in snapshot.path)]
        self._variables = {name: os.environ.get(name) for name in snapshot.variables}
        self._own_variables: set[str] = set()
        self._arguments: dict[str, str] = {}
        self._displaced = contextlib.ExitStack()

    def run(self) -> ModuleType:
        """Import its main file, under a name that no other module has."""
        with scope():
            self.activate()
            main = self.view.snapshot.main
            for entry in os.listdir(os.path.dirname(self.view.real(main))):
                self.claim(entry.partition(".")[0])  # Pickle imports without asking the bundle.
            spec = self.spec_of(f"quintain_user_{next(_numbers)}", main)
            assert spec.loader
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module

    def file_of(self, module: str) -> str:
        """Where one of its modules was for the submitter."""
        return self._files.get(module, module)

    def activate(self) -> None:
        if _Process.active is self or not _Process.scopes:
            return
        with _lock:
            deactivate()
            interception.install()
            _Process.active = self
            self._displaced.callback(sys.path.__setitem__, slice(None), sys.path[:])
            sys.path[:] = self._path
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            self._displaced.callback(sys.meta_path.remove, self)
            with contextlib.suppress(OSError):  # A node need not have the submitter's folder.
                self._displaced.enter_context(contextlib.chdir(self.view.working_folder()))
            for name, module in self._modules.items():
                self._displace_module(name)
                if module:
                    sys.modules[name] = module
            for name, value in self._variables.items():
                self._displace_variable(name, value)

    def withdraw(self) -> None:
        self._path = sys.path[:]
        self._modules = {name: sys.modules.pop(name, None) for name in self._modules}
        self._displaced.close()

    def _displace_module(self, name: str) -> None:
        if name in sys.modules:
            self._displaced.callback(sys.modules.__setitem__, name, sys.modules.pop(name))

    def _displace_variable(self, name: str, value: str | None) -> None:
        self._displaced.callback(environment.assign, name, os.environ.get(name))
        environment.assign(name, value)

    def set_variable(self, name: str, value: str | None) -> None:
        self._own_variables.add(name)
        self._variables[name] = value
        self._displace_variable(name, value)

    def use_variable(self, name: str) -> None:
        if name not in self._own_variables and environment.is_keyed(name):
            self.view.use_variable(name)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        with scope():
            self.activate()
            top = "" if level else name.partition(".")[0]
            self.claim(top)
            module = builtins.__import__(name, globals, locals, fromlist, level)
            if top not in self._checked:
                libraries.check_not_reinstalled(top)
                self._checked.add(top)
            return module

    def claim(self, top: str) -> None:
        """Hide the process's module of this name, if the bundle has one of its own."""
        if top in self._modules or top not in sys.modules or top == "__main__" or self._claimed.get(top) == sys.path:
            return
        self._claimed[top] = sys.path[:]
        if self._locate(top, None):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                self._own(name)

    def _own(self, name: str) -> None:
        if name not in self._modules:
            self._modules[name] = None
            self._displace_module(name)

    def _locate(self, name: str, path: Sequence[str] | None) -> str | list[str]:
        folders = [*map(os.fspath, sys.path), *libraries.editable_roots(name)] if path is None else path
        return self.view.locate(name, [*map(self.view.original, folders)])

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """The finder of its modules. Others are left to Python's."""
        if (path is not None and name.partition(".")[0] not in self._modules) or not (
            found := self._locate(name, path)
        ):
            return None
        if isinstance(found, str):
            return self.spec_of(name, found)
        self._own(name)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [*map(self.view.real, found)]
        return spec

    def spec_of(self, name: str, path: str) -> ModuleSpec:
        self._own(name)
        self._files[name] = path
        loader: SourceFileLoader | ExtensionFileLoader
        if path.endswith(".so"):
            real = self.view.access("read", path, True)
            real = _extensions.setdefault(file_digest(Path(real)), real)
            loader = ExtensionFileLoader(name, real)
        else:
            loader = _Loader(name, real := self.view.real(path), self.view, self._builtins)
        spec = importlib.util.spec_from_file_location(name, real, loader=loader)
        assert spec
        return spec

    def _on_argument(self, value: Any) -> Any:
        """Sees the paths that go to C code, whose opening of files Python cannot see. It may hand on their copies."""
        kind = type(value)
        if kind is str:
            return self._path_argument(value) if _PATH_END.search(value, len(value) - 40) else value
        if kind is list:
            if 0 < len(value) <= _LONGEST_LIST_OF_PATHS and type(value[0]) in (str, type(Path())):
                for item in value:
                    self._on_argument(item)
        elif issubclass(kind, PurePath) and (path := self._path_argument(str(value))) != str(value):
            return kind(path)
        return value

    def _path_argument(self, given: str) -> str:
        if given in self._arguments or not sources.may_be_path(given):
            return self._arguments.get(given, given)
        self.activate()
        path = self.view.access("argument", given, False)
        if not os.path.isabs(given):  # It may be only the last part of a path.
            return given
        if len(self._arguments) < _REMEMBERED_ARGUMENTS and path == given:
            self._arguments[given] = path
        return path + "/" if given.endswith("/") and not path.endswith("/") else path


class _Loader(SourceFileLoader):
    """It keeps no bytecode, which Python matches by size and second, and so would miss a quick edit."""

    def __init__(self, name: str, path: str, view: View, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._view, self._builtins = view, own_builtins

    def get_code(self, fullname: str) -> CodeType:
        return sources.compiled(Path(self._view.access("import", self.path, True)).read_bytes(), self.path)

    def get_data(self, path: str) -> bytes:
        return Path(self._view.access("read", path, True)).read_bytes()

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)
