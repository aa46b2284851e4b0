"""Stand-ins for the functions through which Python code reaches files, variables and modules.

They are installed only while a bundle is active, and pass straight through unless a bundle's code is the caller.
"""

import builtins
import contextlib
import functools
import importlib
import importlib.util
import io
import os
import re
import socket
import subprocess
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from quintain.core.usercode import libraries
from quintain.core.usercode.snapshot import Access

BUNDLE = "__quintain_bundle__"
"""The name under which a bundle is among its own builtins."""

_FOR_THE_CALLER = {
    *("os", "posixpath", "genericpath", "pathlib", "glob", "collections", "_collections_abc", "configparser", "string"),
    *("decouple", "dotenv", "environs", "omegaconf", "pydantic_settings"),
}
"""Packages that read only what their caller asks for. Other libraries also read settings and files of their own."""
_FOR_THEMSELVES = re.compile(
    r"(quintain|importlib\.(_bootstrap\w*|metadata)|_frozen_importlib\w*|inspect|linecache"
    r"|numba|torch\._dynamo|torch\._inductor|triton)(\.|$)"
)
"""The engine, importers, compilers and readers of the stack. What they use is no input of the code that called them."""

_installed = contextlib.ExitStack()


def bundle_of(module: str) -> Any:
    """The bundle to which an imported module belongs, or None."""
    own = getattr(sys.modules.get(module), "__builtins__", None)
    return own.get(BUNDLE) if isinstance(own, dict) else None


@dataclass
class _Caller:
    bundle: Any
    direct: bool

    def path(self, access: Access, given: Any) -> Any:
        if not isinstance(given, str | os.PathLike) or not isinstance(text := os.fspath(given), str) or not text:
            return given
        path = self.bundle.view.access(access, text, self.direct)
        return given if path == text else path


def _caller() -> _Caller | None:
    """The bundle for which the stand-in was called, if any."""
    frame: types.FrameType | None = sys._getframe(2)
    direct = True
    while frame:
        if bundle := frame.f_builtins.get(BUNDLE):
            return _Caller(bundle, direct)
        name = str(frame.f_globals.get("__name__"))
        if _FOR_THEMSELVES.match(name):
            break
        direct = direct and name.partition(".")[0] in _FOR_THE_CALLER
        frame = frame.f_back
    return None


class _StandIn:
    """Equal to the function that it replaces, since `shutil` looks functions up in sets such as `os.supports_fd`."""

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._replacement = original, replacement

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if (caller := _caller()) is None or keywords.get("dir_fd") is not None:
            return self._original(*arguments, **keywords)
        caller.bundle.activate()
        return self._replacement(caller, self._original, *arguments, **keywords)

    def __get__(self, instance: object, owner: object = None) -> Any:
        is_method = instance is not None and hasattr(self._original, "__get__")
        return types.MethodType(self, instance) if is_method else self

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


def _on_path(access: Access) -> Callable[..., Any]:
    def replacement(caller: _Caller, original: Any, path: Any, *rest: Any, **keywords: Any) -> Any:
        return original(caller.path(access, path), *rest, **keywords)

    return replacement


def _open(caller: _Caller, original: Any, file: Any, mode: str = "r", *rest: Any, **keywords: Any) -> Any:
    path = caller.path("read", file) if "r" in mode else file
    return original(caller.path("write", file) if {*mode} & {*"wax+"} else path, mode, *rest, **keywords)


def _os_open(caller: _Caller, original: Any, path: Any, flags: int, *rest: Any, **keywords: Any) -> Any:
    access: Access = "write" if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else "read"
    return original(caller.path(access, path), flags, *rest, **keywords)


def _rename(caller: _Caller, original: Any, src: Any, dst: Any, **keywords: Any) -> Any:
    return original(caller.path("write", src), caller.path("write", dst), **keywords)


def _realpath(caller: _Caller, original: Any, filename: Any, **keywords: Any) -> Any:
    path = caller.path("resolve", filename)
    return original(filename, **keywords) if path is filename else path


def _chdir(caller: _Caller, original: Any, path: Any) -> None:
    view = caller.bundle.view
    original(caller.path("probe", path))
    if not isinstance(path, int):
        view.change_folder(os.fspath(path))


def _getcwd(caller: _Caller, original: Any) -> Any:
    return caller.bundle.view.cwd


def _expanduser(caller: _Caller, original: Any, path: Any) -> Any:
    if caller.direct and isinstance(text := os.fspath(path), str) and text.partition("/")[0] == "~":
        return caller.bundle.view.snapshot.home + text[1:]
    return original(path)


def _listing(caller: _Caller, path: Any) -> list[str] | None:
    given = os.fspath(path) if isinstance(path, os.PathLike) else path
    return caller.bundle.view.listing(given) if isinstance(given, str) else None


def _listdir(caller: _Caller, original: Any, path: Any = ".") -> Any:
    if (entries := _listing(caller, path)) is None:
        return original(caller.path("list", path))
    return [entry.removesuffix("/") for entry in entries]


def _scandir(caller: _Caller, original: Any, path: Any = ".") -> Any:
    if (entries := _listing(caller, path)) is None:
        return original(caller.path("list", path))
    return _Entries(_Entry(caller, path, entry) for entry in entries)


class _Entries(contextlib.closing[Any]):
    def __enter__(self) -> "_Entries":
        return self

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(self.thing)  # type: ignore[attr-defined]

    def close(self) -> None:
        self.__exit__(None, None, None)


class _Entry:
    """An `os.DirEntry` of a folder as it was listed."""

    def __init__(self, caller: _Caller, folder: Any, entry: str) -> None:
        self._caller, self.name, self._is_folder = caller, entry.removesuffix("/"), entry.endswith("/")
        self.path: str = os.path.join(folder, self.name)

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, follow_symlinks: bool = True) -> bool:
        return self._is_folder

    def is_file(self, follow_symlinks: bool = True) -> bool:
        return not self._is_folder

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink

    def stat(self, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._caller.path("probe", self.path))


def _get_variable(caller: _Caller, original: Any, environ: Any, name: Any) -> Any:
    if caller.direct and isinstance(name, str | bytes):
        caller.bundle.use_variable(os.fsdecode(name))
    return original(environ, name)


def _set_variable(caller: _Caller, original: Any, environ: Any, name: Any, value: Any = None) -> None:
    if value is None:
        environ[name]  # Deleting one that is not set raises KeyError.
    caller.bundle.set_variable(os.fsdecode(name), value and os.fsdecode(value))


def _import_module(caller: _Caller, original: Any, name: str, package: str | None = None) -> Any:
    caller.bundle.claim(name.partition(".")[0])
    return original(name, package)


def _spec_from_file(caller: _Caller, original: Any, name: str, location: Any = None, **keywords: Any) -> Any:
    path = caller.bundle.view.original(os.fspath(location or ""))
    if keywords or not path.endswith(".py") or libraries.is_library(path) or libraries.is_of_the_machine(path):
        return original(name, location, **keywords)
    return caller.bundle.spec_of(name, path)


def _connect(caller: _Caller, original: Any, *arguments: Any, **keywords: Any) -> Any:
    caller.bundle.connected = True
    return original(*arguments, **keywords)


def _replacements() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    yield from ((builtins, "open", _open), (io, "open", _open), (os, "open", _os_open))
    yield from ((os, name, _on_path("probe")) for name in ("stat", "lstat", "access"))
    yield from ((os, name, _on_path("write")) for name in ("mkdir", "rmdir", "remove", "unlink"))
    yield from ((os, "rename", _rename), (os, "replace", _rename), (os, "chdir", _chdir), (os, "getcwd", _getcwd))
    yield from ((os, "listdir", _listdir), (os, "scandir", _scandir))
    yield from ((os.path, "realpath", _realpath), (os.path, "expanduser", _expanduser))
    environ = type(os.environ)
    yield environ, "__getitem__", _get_variable
    yield from ((environ, "__setitem__", _set_variable), (environ, "__delitem__", _set_variable))
    yield from (
        (importlib, "import_module", _import_module),
        (importlib.util, "spec_from_file_location", _spec_from_file),
    )
    yield from ((socket.socket, "connect", _connect), (subprocess.Popen, "__init__", _connect))


def install() -> None:
    if not isinstance(os.stat, _StandIn):
        for owner, name, replacement in _replacements():
            original = getattr(owner, name)
            _installed.callback(setattr, owner, name, original)
            setattr(owner, name, _StandIn(original, replacement))


def uninstall() -> None:
    _installed.close()
