"""An ONNX file, with the files of weights that it names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from quintain.core.errors import QuintainError, require
from quintain.core.files import Files


class OnnxFile(Files):
    """An ONNX file. Its external data travels with it."""

    role: ClassVar[str] = "onnx"


def external_data(path: Path) -> dict[str, Path]:
    """The files that a model's tensors are kept in, by the names that it knows them by."""
    onnx, protobuf = require("onnx", "onnx"), require("google.protobuf.message", "onnx")
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except (protobuf.DecodeError, IsADirectoryError, FileNotFoundError):
        raise QuintainError(f"{path} is not an ONNX file.") from None
    found = {name: path.parent / name for name in _locations(model)}
    for name, file in found.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise QuintainError(f"{path.name} keeps weights in {name}, which is outside its folder.")
        if not file.is_file():
            raise QuintainError(f"{path.name} keeps weights in {name}, which is not beside it.")
    return found


def _locations(message: Any) -> Iterator[str]:
    """Tensors lie among the initialisers, in the attributes of nodes and in subgraphs."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(inner)
