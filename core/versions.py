"""What is installed in this process, for provenance and to catch nodes that differ."""

import functools
import hashlib
import importlib.metadata
import platform
from importlib.util import find_spec
from pathlib import Path

_LIBRARIES = ("numpy", "pillow", "pyarrow", "ray", "timm", "torch")


@functools.cache
def quintain() -> str:
    """The release, and a digest of the code that computes and stores results."""
    digest = hashlib.sha256()
    for folder in ("core", "tasks", "cluster", "db", "jobs"):
        spec = find_spec(f"quintain.{folder}")
        assert spec and spec.origin
        for path in sorted(Path(spec.origin).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{importlib.metadata.version('quintain')}+{digest.hexdigest()[:10]}"


@functools.cache
def installed() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"quintain": quintain(), "python": platform.python_version(), **libraries}


def mismatch(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    """A difference that could change results. A CPU and a CUDA build of one torch release count as equal."""
    for name in ("quintain", "torch"):
        if name in ours and name in theirs:
            a, b = (side[name] if name == "quintain" else side[name].partition("+")[0] for side in (ours, theirs))
            if a != b:
                return f"{name} {a} here but {b}"
    return None
