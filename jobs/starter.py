"""`quintain init`: a file to start from, any data that it needs, and the schema with which an editor completes it."""

import json
from pathlib import Path

from quintain.core.errors import QuintainError, suggest
from quintain.jobs import starter_data
from quintain.jobs.schema import schema

SCHEMA = "quintain.schema.json"

_STARTERS = Path(__file__).with_name("starters")
_DATA = {
    "stego": ("generated-covers", starter_data.write_covers),
    "text": ("generated-reviews.csv", starter_data.write_reviews),
}


def write(kind: str, path: Path | None) -> Path:
    """`kind` is a family, or `search`, which comes with the campaign that it searches."""
    known = {file.stem: file for file in _STARTERS.glob("*.yaml")}
    if kind not in known:
        raise QuintainError(f"There is no starter for '{kind}'. {suggest(kind, known)}")
    path = path or Path("search.yaml" if kind == "search" else "campaign.yaml")
    if path.exists():
        raise QuintainError(f"{path} is there already. Give another file name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "search" and not path.with_name("campaign.yaml").exists() and path.name != "campaign.yaml":
        write("blackbox", path.with_name("campaign.yaml"))
    if kind in _DATA:
        name, generate = _DATA[kind]
        if not path.with_name(name).exists():
            generate(path.with_name(name))
    path.with_name(SCHEMA).write_text(json.dumps(schema()))
    path.write_bytes(f"# yaml-language-server: $schema={SCHEMA}\n".encode() + known[kind].read_bytes())
    return path
