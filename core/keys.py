"""Cache keys: a hash of a spec's settings, its inputs' contents and the code that computes it."""

import ast
import functools
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quintain.core import live
from quintain.core.files import digest, is_files
from quintain.core.spec import Spec
from quintain.core.steps import Step
from quintain.core.usercode import installed

_ACCELERATION = "quintain.tasks.nn.accelerate"
"""Code that only speeds up loaded models. It is in the key of a step that runs one, and so in no key of training."""


def key_of(spec: Spec) -> str:
    parts = list(spec.walk())
    if any(map(live.is_live, parts)):  # No other campaign has this key, so there is no code to tell apart.
        return live.KEY_PREFIX + digest(spec.dump())
    inference = not isinstance(spec, Step) or spec.runs_models
    return digest([without_paths(spec.dump()), sorted({_code_of(cls, inference) for cls in classes_of(parts)})])


def classes_of(specs: Iterable[Spec]) -> set[type[Spec]]:
    """Their classes, with the bases of those."""
    return {cls for kind in set(map(type, specs)) for cls in kind.__mro__ if issubclass(cls, Spec)}


def _code_of(cls: type[Spec], inference: bool) -> str:
    if cls.__bundle__:
        return str(cls.__bundle__.key)
    return installed.digests.get(cls.__module__.partition(".")[0]) or _code_digest(cls.__module__, inference)


def without_paths(value: Any, by_manifest: bool = False) -> Any:
    """A spec's JSON form, with its files reduced to what can matter of them.

    Their manifests, unlike their keys, stay the same while more of their images are shipped.
    """
    if isinstance(value, list):
        return [without_paths(item, by_manifest) for item in value]
    if not isinstance(value, dict):
        return value
    if is_files(value):
        return value["manifest"] if by_manifest else value.get("key") or value["manifest"]
    return {key: without_paths(item, by_manifest) for key, item in value.items()}


@functools.cache
def _code_digest(module: str, inference: bool) -> str:
    """Covers a module and all it imports from its own package, so a new attack retrains no victim."""
    seen: dict[str, str] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in seen and (inference or not name.startswith(_ACCELERATION)):
            seen[name], imports = _read_module(name)
            pending.extend(imports)
    return digest(seen)


@functools.cache
def _read_module(name: str) -> tuple[str, list[str]]:
    """A digest of a module's syntax, blind to comments and docstrings, and its package's modules it imports."""
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError:  # An imported name that is a class or function, not a module.
        spec = None
    if not spec or not spec.origin:
        return "", []
    tree = ast.parse(Path(spec.origin).read_bytes())
    imported: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
        elif isinstance(node, ast.Import):
            imported.extend(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
            imported.extend([base, *(f"{base}.{alias.name}" for alias in node.names)])
    package = name.partition(".")[0]
    return digest(ast.unparse(tree)), [other for other in imported if other.partition(".")[0] == package]
