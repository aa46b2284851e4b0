"""The registry of methods. Families and third-party plug-ins enter it the same way."""

import functools
import importlib
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from quintain.core.errors import QuintainError, suggest
from quintain.core.usercode import installed, libraries
from quintain.core.usercode.bundle import Bundle

_DECLARATION = re.compile(rb'\nclass [^:]*?\b(?:name|family)="([^"]+)"')

# kind → name → defining module → class. The methods of a campaign's plug-in files stay with their bundles.
_methods: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
_active: list[Bundle] = []


def add(kind: str, name: str, method: Any) -> None:
    if method.__bundle__:
        method.__bundle__.methods[kind, name] = method
    else:
        _methods[kind].setdefault(name, {})[method.__module__] = method


def remove(kind: str, name: str) -> None:
    _methods[kind].pop(name, None)


def activate(plugins: Iterable[Bundle]) -> None:
    """Show the methods of these plug-in files, and hide those of any others loaded before."""
    _active[:] = plugins


@functools.cache
def _packages() -> list[ModuleType]:
    """Every entry point, imported. Those of other distributions are imported whole, since they may define anything."""
    for stale in installed.forget_changed():
        for defined in (each for names in _methods.values() for each in names.values()):
            defined.pop(stale, None)
    packages = [entry.load() for entry in libraries.entry_points()]
    for package in packages:
        if not package.__name__.startswith("quintain."):
            _import_children(package)
    return packages


def reload_plugins() -> None:
    """Catch up with the plug-ins that were installed, edited or removed since this process imported them."""
    _packages.cache_clear()
    _packages()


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
    shipped = [bundle.methods[kind, name] for bundle in reversed(_active) if (kind, name) in bundle.methods]
    # Two plug-in files may each import the one helper that defines it.
    distinct = {(cls.__bundle__.file_of(cls.__module__), cls.__qualname__): cls for cls in shipped}
    return [*_methods[kind].get(name, {}).values(), *distinct.values()]


def find(kind: str, name: str) -> Any:
    """The class registered under a name. Of the built-in methods, only those that are asked for are imported."""
    for module in _declared().get(name, ()):
        if not any(cls.__module__.startswith("quintain.") for cls in visible(kind, name)):
            importlib.import_module(module)
    if not visible(kind, name):
        load_plugins()
    found = visible(kind, name)
    if not found:
        known = [cls.registered for cls in everything(kind)]
        raise ValueError(f"unknown {kind} '{name}'. {suggest(name, known)}")
    if len(found) > 1:
        raise QuintainError(f"Two plug-ins define the {kind} '{name}'. Rename one of them.")
    return found[0]


def everything(kind: str | None = None) -> list[Any]:
    """All registered classes, or those of one kind, in order of kind and name."""
    load_plugins()
    own = ((each, name) for each, defined in _methods.items() for name in defined)
    names = sorted({*own, *(each for bundle in _active for each in bundle.methods)})
    return [cls for each, name in names if kind in (None, each) for cls in visible(each, name)]
