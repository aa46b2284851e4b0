"""Where published weights come from."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from quintain.core import session
from quintain.core.files import Files

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[0-9a-f]{40})?")


def _place(value: Any) -> str:
    named = isinstance(value, str) and _HUB_NAME.fullmatch(value)
    return "name" if named and not value.endswith((".safetensors", ".pt", ".pth")) else "path"


Pretrained = Annotated[Annotated[str, Tag("name")] | Annotated[Files, Tag("path")], Discriminator(_place)]
"""`owner/model` on the Hugging Face Hub, or a path. A folder that reads like such a name is written `./a/b`."""


def pinned(source: str | Files) -> str | Files:
    """A name with the commit that it stands for now, so that new weights under an old name get a new key."""

    def with_commit(name: str) -> str:
        from huggingface_hub import snapshot_download

        try:
            return f"{name}@{Path(snapshot_download(name, allow_patterns='*.json')).name}"
        except (OSError, ValueError):  # A host may reach what the planner does not, or will say what is wrong.
            return name

    if isinstance(source, Files) or "@" in source:
        return source
    return session.current().once(f"commit of {source}", lambda: with_commit(source))


def name_and_commit(source: str) -> tuple[str, str | None]:
    """For loading what `pinned` returned."""
    name, _, commit = source.partition("@")
    if not commit:
        session.current().usage.warnings.append(f"Planning could not tell which weights {name} stands for.")
    return name, commit or None
