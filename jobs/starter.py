"""`quintain init`: a file to start from, and the schema with which an editor completes it."""

import json
from pathlib import Path

from quintain.core.errors import QuintainError, suggest

SCHEMA = "quintain.schema.json"

_STARTERS = Path(__file__).with_name("starters")


def write(kind: str, path: Path | None) -> Path:
    """`kind` is a family, or `search`."""
    from quintain.jobs.schema import schema

    known = {file.stem: file for file in _STARTERS.glob("*.yaml")}
    if kind not in known:
        raise QuintainError(f"There is no starter for '{kind}'. {suggest(kind, known)}")
    path = path or Path("search.yaml" if kind == "search" else "campaign.yaml")
    if path.exists():
        raise QuintainError(f"{path} is there already. Give another file name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name(SCHEMA).write_text(json.dumps(schema()))
    path.write_bytes(f"# yaml-language-server: $schema={SCHEMA}\n".encode() + known[kind].read_bytes())
    return path
