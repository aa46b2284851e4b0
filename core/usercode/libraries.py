"""Telling a user's code from installed libraries, which are neither shipped nor keyed, and finding its modules."""

import functools
import importlib.metadata
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable
from importlib.machinery import EXTENSION_SUFFIXES, BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from quintain.core.errors import QuintainError

GROUP = "quintain.plugins"

_NEVER_COPIED = ("quintain", "numpy", "PIL", "pyarrow", "pydantic", "ray", "scipy", "torch", "torchvision")
"""Libraries even where they are checkouts, since their objects pass between a user's code and ours."""
_SYSTEM = (
    "/proc",
    "/sys",
    "/dev",
    "/etc",
    "/run/secrets",
    "/run/user",
    "/usr/lib",
    "/usr/lib64",
    "/usr/share",
    "/usr/bin",
)
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")

_imported: dict[ModuleType, tuple[int, int]] = {}


def is_under(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


@functools.cache
def _roots() -> tuple[str, ...]:
    roots = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")]
    ours = (f"quintain.{folder}" for folder in ("core", "tasks", "cluster", "db", "jobs", "dashboards"))
    for spec in filter(None, map(importlib.util.find_spec, (*_NEVER_COPIED, *ours))):
        roots += spec.submodule_search_locations or ()
    return tuple(roots)


def is_library(path: str) -> bool:
    return "/site-packages/" in f"{path}/" or "/dist-packages/" in f"{path}/" or is_under(path, _roots())


def is_of_the_machine(path: str) -> bool:
    """The system's files, and the folders into which libraries download."""
    return is_under(path, [*_SYSTEM, *filter(None, map(os.environ.get, _CACHES))]) and not is_under(path, ["/dev/shm"])


def search_path() -> list[str]:
    """Where this process finds the user's modules: PYTHONPATH, a script's folder and editable installs."""
    return [entry for entry in map(os.path.abspath, sys.path) if os.path.isdir(entry) and not is_library(entry)]


def library_path() -> list[str]:
    return [entry for entry in map(str, sys.path) if is_library(entry)]


def entry_points() -> tuple[importlib.metadata.EntryPoint, ...]:
    folders = {entry: os.stat(entry).st_mtime_ns for entry in sys.path if os.path.isdir(entry)}
    return _entry_points(tuple(folders.items()))


@functools.lru_cache(maxsize=1)
def _entry_points(folders: object) -> tuple[importlib.metadata.EntryPoint, ...]:
    return tuple(importlib.metadata.entry_points(group=GROUP))


@functools.lru_cache(maxsize=256)
def _installed_in(folder: str) -> set[str]:
    """The packages that an installer put into a folder, as `pip install --target` does."""
    names = set()
    for found in importlib.metadata.distributions(path=[folder]):
        names |= {line.partition("/")[0].partition(".")[0] for line in (found.read_text("RECORD") or "").splitlines()}
    return names


def editable_roots(name: str) -> list[str]:
    """The folder of a package that `pip install -e` serves through a finder of its own."""
    spec = spec_on_disk(name, sys.meta_path[sys.meta_path.index(PathFinder) + 1 :])
    if not spec or not spec.origin or is_library(spec.origin):
        return []
    return [os.path.dirname(spec.origin.removesuffix("/__init__.py"))]


def spec_on_disk(name: str, finders: Iterable[Any]) -> ModuleSpec | None:
    """Where a top-level module is now, whether or not it has been imported."""
    return next(filter(None, (each.find_spec(name, None) for each in finders if hasattr(each, "find_spec"))), None)


def check_not_reinstalled(name: str) -> None:
    """Refuse a library that has been replaced since this process imported it, for it would run as its old self."""
    module = sys.modules.get(name)
    file = getattr(module, "__dict__", {}).get("__file__")
    if module and file and is_library(file) and os.path.exists(file):
        found = os.stat(file)
        if _imported.setdefault(module, (found.st_ino, found.st_mtime_ns)) != (found.st_ino, found.st_mtime_ns):
            raise QuintainError(
                f"{name} has been installed again since it was imported. Restart this program or, for a cluster, "
                "run `quintain cluster down` and `quintain cluster up`."
            )


def locate(
    name: str,
    folders: Iterable[str],
    is_file: Callable[[str], bool] = os.path.isfile,
    is_folder: Callable[[str], bool] = os.path.isdir,
) -> str | list[str]:
    """A user's module as Python would find it: its file, or a namespace package's folders. None are a library's."""
    last, portions = name.rpartition(".")[2], []
    if last == name and (name in _NEVER_COPIED or BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name)):
        return []
    for folder in folders:
        stem = os.path.join(folder, last)
        if is_library(stem) or (last == name and name in _installed_in(folder)):
            if last == name and PathFinder.find_spec(name, [folder]):
                return []
            continue
        endings = ("/__init__.py", *EXTENSION_SUFFIXES, ".py")
        if file := next((stem + ending for ending in endings if is_file(stem + ending)), None):
            return [] if name in {entry.module.partition(".")[0] for entry in entry_points()} else file
        if is_folder(stem):
            portions.append(stem)
    return portions
