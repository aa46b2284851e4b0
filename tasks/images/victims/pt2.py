"""Opening a `torch.export` archive. torch's own loader unpickles, evaluates and links whatever it finds in one."""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from quintain.core.errors import QuintainError

_PLAIN = re.compile(
    r"archive_format|archive_version|byteorder|version|\.data/\w+|data/weights/weight_\d+|data/constants/tensor_\d+"
)
_GRAPH, _INPUTS = "models/model.json", "data/sample_inputs/model.pt"
_CONFIGS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|higher_order)\.(?!from_file|save|_print)[\w.]+|torch\.sym_\w+|math\.[a-z]+"
    r"|_operator\.(getitem|add|sub|mul|floordiv|truediv|mod|pow|neg|pos|eq|ne|le|lt|ge|gt|and_|or_)"
)
# Sizes are SymPy expressions, which torch evaluates: constructors, symbols such as 's0', and numbers.
_SIZE = re.compile(r"(?:[A-Z][A-Za-z]*\(|'[a-z]+\d+'|[a-z]+=(?:True|False)|[a-z]{1,2}\d+|true|false|[\d\s,()*+-])*")
_NAME = re.compile(r"[\w.-]*")


def load_program(path: Path) -> Any:
    """The program in a copy of the archive that holds only its graph and its raw tensors."""
    copy = io.BytesIO()
    try:
        with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as clean:
            entries = {name.partition("/")[2]: name for name in archive.namelist()}
            graph = json.loads(archive.read(entries[_GRAPH]), object_hook=_vet)
            clean.writestr(f"model/{_GRAPH}", json.dumps({**graph, "guards_code": []}))
            clean.writestr(f"model/{_INPUTS}", b"")
            for name in _CONFIGS:
                clean.writestr(f"model/{name}", json.dumps(json.loads(archive.read(entries[name]), object_hook=_vet)))
            for name in filter(_PLAIN.fullmatch, entries):
                clean.writestr(f"model/{name}", archive.read(entries[name]))
        copy.seek(0)
        return torch.export.load(copy)
    except QuintainError:
        raise
    except Exception as error:  # A damaged file can raise anything.
        raise QuintainError(
            f"{path.name} is not a file that `torch.export.save` wrote with a torch like this one "
            f"({torch.__version__}): {type(error).__name__}: {str(error)[:100]}"
        ) from error


def _vet(part: dict[str, Any]) -> dict[str, Any]:
    if part.get("use_pickle") or not _PLAIN.fullmatch(_stored_at(part)):
        raise QuintainError("The exported model holds pickled objects, which could run code. Use a factory for it.")
    rules = {"target": _OPERATOR, "as_operator": _OPERATOR, "expr_str": _SIZE}
    for key, value in part.items():
        rule = _NAME if key.endswith("name") and key != "path_name" else rules.get(key)
        if rule and isinstance(value, str) and not rule.fullmatch(value):
            raise QuintainError(f"The exported model uses {value[:80]!r}, which is no plain tensor operation.")
    return part


def _stored_at(part: dict[str, Any]) -> str:
    name = part.get("path_name", "weight_0")
    return f"data/{'weights' if name.startswith('weight') else 'constants'}/{name}"
