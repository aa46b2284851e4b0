"""Cache keys: a hash of a spec's settings, its inputs' contents and the code that computes it."""

import ast
import functools
import importlib.util
from pathlib import Path
from typing import Any

from quintain.core import live, registry
from quintain.core.files import Files, digest
from quintain.core.spec import Spec
from quintain.core.steps import Step

_ACCELERATION = "quintain.tasks.nn.accelerate"
"""Code that only speeds up loaded models. It is in the key of a step that runs one, and so in no key of training."""


def key_of(spec: Spec) -> str:
    parts = list(spec.walk())
    if any(map(live.is_live, parts)):  # No other campaign has this key, so there is no code to tell apart.
        return live.KEY_PREFIX + digest(spec.dump())
    kinds = set(map(type, parts))
    modules = {cls.__module__ for kind in kinds for cls in kind.__mro__ if issubclass(cls, Spec)}
    inference = not isinstance(spec, Step) or spec.runs_models
    return digest([_without_paths(spec.dump()), sorted(_code_digest(module, inference) for module in modules)])


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == Files.model_fields.keys():
        return value["manifest"]
    return {key: _without_paths(item) for key, item in value.items()}


@functools.cache
def _code_digest(module: str, inference: bool) -> str:
    """Covers a module and all it imports from its own package, so a new attack retrains no victim."""
    if module.startswith(registry.USER_MODULE):
        return module  # The name is a digest of the file and its neighbours.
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
