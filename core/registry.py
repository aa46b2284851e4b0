"""The registry of methods. Families and third-party plug-ins enter it the same way."""

import functools
import importlib
import importlib.metadata
import pkgutil
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from quintain.core.errors import QuintainError, suggest

GROUP = "quintain.plugins"
USER_MODULE = "quintain_user_"
"""The prefix of modules that came from a campaign's own files."""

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
def load_plugins() -> None:
    """Import every entry point. One that names a package imports each module in it."""
    for entry in importlib.metadata.entry_points(group=GROUP):
        module = entry.load()
        for child in pkgutil.walk_packages(getattr(module, "__path__", []), f"{module.__name__}."):
            importlib.import_module(child.name)


def visible(kind: str, name: str) -> list[Any]:
    defined = _methods[kind].get(name, {})
    return [cls for module, cls in defined.items() if module in _active or not module.startswith(USER_MODULE)]


def find(kind: str, name: str) -> Any:
    """The class registered under a name."""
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
