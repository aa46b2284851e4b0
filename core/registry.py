"""The registry of methods. Families and third-party plug-ins enter it the same way."""

import functools
import importlib
import importlib.metadata
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from quintain.core.errors import QuintainError, suggest

GROUP = "quintain.plugins"
USER_MODULE = "quintain_user_"
"""The prefix of modules that came from a campaign's own files."""

_DECLARATION = re.compile(rb'\nclass [^:]*?\b(?:name|family)="([^"]+)"')

# kind → name → defining module → class. Two campaigns' plug-in files may use one name.
_methods: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
_active: set[str] = set()


def add(kind: str, name: str, method: type) -> None:
    _methods[kind].setdefault(name, {})[method.__module__] = method


def remove(kind: str, name: str) -> None:
    _methods[kind].pop(name, None)


def activate(modules: Iterable[str]) -> None:
    """Show the methods of these plug-in files, and hide those of any others loaded before."""
    _active.clear()
    _active.update(modules)


@functools.cache
def _packages() -> list[ModuleType]:
    """Every entry point, imported. Those of other distributions are imported whole, since they may define anything."""
    packages = [entry.load() for entry in importlib.metadata.entry_points(group=GROUP)]
    for package in packages:
        if not package.__name__.startswith("quintain."):
            _import_children(package)
    return packages


def _import_children(package: ModuleType) -> None:
    for child in pkgutil.walk_packages(getattr(package, "__path__", []), f"{package.__name__}."):
        importlib.import_module(child.name)


@functools.cache
def _declared() -> dict[str, list[str]]:
    """For each name, the built-in modules that declare it. Reading them all takes a hundredth of importing them."""
    found = defaultdict(list)
    for package in (each for each in _packages() if each.__name__.startswith("quintain.")):
        folder = Path(package.__path__[0])
        for path in sorted(folder.rglob("[!_]*.py")):
            for name in _DECLARATION.findall(path.read_bytes()):
                found[name.decode()].append(
                    ".".join((package.__name__, *path.relative_to(folder).with_suffix("").parts))
                )
    return found


@functools.cache
def load_plugins() -> None:
    """Import every entry point. One that names a package imports each module in it."""
    for package in _packages():
        _import_children(package)


def visible(kind: str, name: str) -> list[Any]:
    defined = _methods[kind].get(name, {})
    return [cls for module, cls in defined.items() if module in _active or not module.startswith(USER_MODULE)]


def find(kind: str, name: str) -> Any:
    """The class registered under a name. Of the built-in methods, only those that are asked for are imported."""
    for module in _declared().get(name, ()):
        if not any(cls.__module__.startswith("quintain.") for cls in visible(kind, name)):
            importlib.import_module(module)
    if not visible(kind, name):
        load_plugins()
    found = visible(kind, name)
    if not found:
        known = [other for other in _methods[kind] if visible(kind, other)]
        raise ValueError(f"unknown {kind} '{name}'. {suggest(name, known)}")
    if len(found) > 1:
        raise QuintainError(f"Two plug-ins define the {kind} '{name}'. Rename one of them.")
    return found[0]


def everything(kind: str | None = None) -> list[Any]:
    """All registered classes, or those of one kind, in order of kind and name."""
    load_plugins()
    kinds = [kind] if kind else sorted(_methods)
    return [cls for each in kinds for name in sorted(_methods[each]) for cls in visible(each, name)]
