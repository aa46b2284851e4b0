"""Environment variables: which of the submitter's apply and count, and keeping their values out of all records."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Mapping

from quintain.core.errors import QuintainError

_OF_THE_WORKER = re.compile(r"_?RAY_.*|.*_VISIBLE_DEVICES|.*_NUM_THREADS|MLFLOW_DISABLE_.*|DO_NOT_TRACK")
_OF_THE_SHELL = re.compile(r"HOME|PWD|OLDPWD|PATH|PYTHONPATH|TMPDIR|SHLVL|_")
_OF_COMPILED_LIBRARIES = re.compile(r"(PYARROW|ARROW|NUMPY|NPY|PANDAS|SCIPY|SKLEARN)_.*")
"""Compiled code has no frames, so what it reads would pass for its caller's."""
_SHORTEST_MASKED = 4

_names_by_value: dict[str, str] = {}


def is_keyed(name: str) -> bool:
    """Whether a variable is a setting, as against a description of the machine or of a library."""
    return not any(names.fullmatch(name) for names in (_OF_THE_WORKER, _OF_THE_SHELL, _OF_COMPILED_LIBRARIES))


@functools.lru_cache(maxsize=1024)
def slow_digest(name: str, value: bytes) -> str:
    """A digest that makes guessing a short secret from it costly."""
    return hashlib.pbkdf2_hmac("sha256", value, os.fsencode(name), 20_000).hex()


def digest_of(name: str) -> str | None:
    value = read(name)
    return None if value is None else slow_digest(name, os.fsencode(value))


def read(name: str) -> str | None:
    """A variable's value, which `masked` hides from then on."""
    value = os.environ.get(name)
    if value and len(value) >= _SHORTEST_MASKED:
        _names_by_value[value] = name
    return value


def secret(name: str) -> str:
    """A variable that must be set, and that enters no key."""
    if not (value := read(name)):
        raise QuintainError(f"The environment variable {name} is not set. On a remote cluster, set it on every node.")
    return value


def masked(text: str, names: Mapping[str, object] | None = None, form: str = "${{{}}}") -> str:
    """The text with the name of each variable that was read, or of each in `names`, in place of its value."""
    known = {value: name for value, name in _names_by_value.items() if value in text}
    if names is not None:
        known = {value: name for name in names if (value := os.environ.get(name, "")) in known}
    pattern = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    return re.sub(pattern, lambda found: form.format(known[found[0]]), text) if known else text


def adopt(submitted: Mapping[str, str]) -> None:
    """Give a worker process the submitter's variables and PYTHONPATH, but for those that Ray set for it."""
    before, after = (each.get("PYTHONPATH", "").split(os.pathsep) for each in (os.environ, submitted))
    if before != after:
        sys.path[:] = [*filter(None, after), *(entry for entry in sys.path if entry not in {*before, *after})]
    for name in {*os.environ, *submitted}:
        if os.environ.get(name) != submitted.get(name) and not _OF_THE_WORKER.fullmatch(name):
            assign(name, submitted.get(name))


def assign(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
