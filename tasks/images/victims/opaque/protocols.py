"""How images travel to a server and its answers come back, in each protocol."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import urllib3
from PIL import Image
from pydantic_core import from_json, to_json

from quintain.core.errors import QuintainError
from quintain.core.services import Refused
from quintain.core.spec import Spec
from quintain.core.steps import Array
from quintain.tasks.images.victims.opaque.connection import Connection, Request
from quintain.tasks.images.victims.opaque.inputs import Input
from quintain.tasks.images.victims.opaque.replies import Replies, joined

Protocol = Literal["open-inference", "mlflow", "upload"]

_MODEL = re.compile(r"(?P<model>(?P<root>.*/v2)/models/[^/]+(/versions/[^/]+)?)(/infer)?/?")
_JSON = {"Content-Type": "application/json"}
_JSON_LENGTH = "Inference-Header-Content-Length"


class Exchange(Spec):
    """All that planning has settled of how to ask a server."""

    protocol: Protocol
    input: Input
    batch: int = 1
    binary: bool = False
    outputs: tuple[str, ...] = ()
    """The outputs to ask for by name, since a server need not give all of them by default."""
    field: str | None = None

    def ask(self, connection: Connection, images: Array) -> Replies:
        send = {"open-inference": self._infer, "mlflow": self._invoke, "upload": self._upload}[self.protocol]
        return joined(connection.map(lambda part: send(connection, part), self.input.split(images, self.batch)))

    def _infer(self, connection: Connection, images: Array) -> Replies:
        values = self.input.tensor(images)
        tensor: dict[str, Any] = {
            "name": self.input.name,
            "shape": values.shape,
            "datatype": self.input.dtype.replace("float", "fp").upper(),
        }
        head: dict[str, Any] = {"outputs": [{"name": name} for name in self.outputs]} if self.outputs else {}
        if self.binary:
            tensor["parameters"] = {"binary_data_size": values.nbytes}
            text = to_json({**head, "inputs": [tensor], "parameters": {"binary_data_output": True}})
            body = text + values.tobytes()
            headers = {"Content-Type": "application/octet-stream", _JSON_LENGTH: str(len(text))}
        else:
            body, headers = to_json({**head, "inputs": [{**tensor, "data": values.ravel().tolist()}]}), _JSON

        def read(reply: urllib3.BaseHTTPResponse) -> Replies:
            if not (rows := self.input.rows(dict(_tensors(reply)), len(images))):
                raise ValueError("no output has a row for each image")
            return rows

        return connection.send(Request(body, headers, f"{_model(connection)['model']}/infer"), read)

    def _invoke(self, connection: Connection, images: Array) -> Replies:
        def read(reply: urllib3.BaseHTTPResponse) -> Replies:
            found = from_json(reply.data)
            found = found["predictions"] if isinstance(found, dict) else found
            if isinstance(found, dict):
                found = [dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)]
            if len(found) != len(images):
                raise ValueError(f"{len(found)} predictions for {len(images)} images")
            return list(found)

        values = self.input.tensor(images).tolist()
        body = to_json({"inputs": {self.input.name: values} if self.input.name else values})
        return connection.send(Request(body, _JSON), read)

    def _upload(self, connection: Connection, images: Array) -> Replies:
        pixels, file = self.input.tensor(images), io.BytesIO()  # (H, W, C)
        Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).save(file, "PNG", compress_level=1)
        body, kind = file.getvalue(), "image/png"
        if self.field:
            body, kind = urllib3.encode_multipart_formdata({self.field: ("image.png", body, kind)})
        return [connection.send(Request(body, {"Content-Type": kind}), _json_or_word)]


def protocol_of(connection: Connection) -> Protocol:
    path = connection.url.path
    return "open-inference" if _MODEL.fullmatch(path) else "mlflow" if re.search("/invocations/?$", path) else "upload"


def metadata(connection: Connection, of: Literal["model", "root"]) -> dict[str, Any]:
    """What a server of the Open Inference Protocol says of the model or of itself, if anything."""
    with contextlib.suppress(Refused):
        request = Request(path=_model(connection)[of])
        return connection.map(lambda each: connection.send(each, lambda got: {**from_json(got.data)}), [request])[0]
    return {}


def takes_binary(connection: Connection) -> bool:
    return "binary_tensor_data" in (metadata(connection, "root").get("extensions") or ())


def dtype_of(datatype: str) -> str:
    return datatype.lower().replace("fp", "float")


def _model(connection: Connection) -> re.Match[str]:
    if not (match := _MODEL.fullmatch(connection.url.path)):
        raise QuintainError("Under the Open Inference Protocol, `url` ends in /v2/models/NAME.")
    return match


def _tensors(reply: urllib3.BaseHTTPResponse) -> Iterator[tuple[str, Array]]:
    """Binary tensors follow the JSON, in its order."""
    body = io.BytesIO(reply.data)
    for output in from_json(body.read(int(reply.headers.get(_JSON_LENGTH, -1))))["outputs"]:
        text, size = output["datatype"] == "BYTES", (output.get("parameters") or {}).get("binary_data_size")
        if size is None:
            values = np.array(output["data"], object if text else dtype_of(output["datatype"]))
        elif text:
            words, data = [], io.BytesIO(body.read(size))
            while length := data.read(4):
                words.append(data.read(int.from_bytes(length, "little")).decode())
            values = np.array(words, object)
        else:
            values = np.frombuffer(body.read(size), dtype_of(output["datatype"]))
        yield output["name"], values.reshape(output["shape"])


def _json_or_word(reply: urllib3.BaseHTTPResponse) -> Any:
    """The simplest servers answer with a bare label, as plain text."""
    try:
        return from_json(reply.data)
    except ValueError:
        if reply.headers.get("Content-Type", "").startswith("text/plain") and reply.data.strip():
            return reply.data.decode().strip()
        raise
