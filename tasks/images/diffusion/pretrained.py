"""Where published weights come from."""

import re
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from quintain.core.files import Files

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _place(value: Any) -> str:
    named = isinstance(value, str) and _HUB_NAME.fullmatch(value)
    return "name" if named and not value.endswith((".safetensors", ".pt", ".pth")) else "path"


Pretrained = Annotated[Annotated[str, Tag("name")] | Annotated[Files, Tag("path")], Discriminator(_place)]
"""`owner/model` on the Hugging Face Hub, or a path. A folder that reads like such a name is written `./a/b`."""
