"""`served_model` behind a URL on loopback, in each protocol, with a count of its own."""

import email.parser
import io
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image
from scipy import special
from served_model import WEIGHT

NAMES = ["ant", "bee", "cat", "dog"]
JSON_LENGTH = "Inference-Header-Content-Length"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.owner.sockets.append(self.connection)

    def do_POST(self):
        owner, body = self.server.owner, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with owner.lock:
            owner.arrivals.append(time.monotonic())
            number = len(owner.arrivals)
        try:
            status, headers, reply = owner.fault(number, self) or owner.answer(self.path, self.headers, body)
        except (ValueError, KeyError, OSError) as error:
            status, headers, reply = 400, {}, {"error": repr(error)}
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(reply), **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Quiet(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        """A client that timed out has gone."""


class ModelServer:
    def __init__(self, shape=(-1, 3, 8, 8), declared=True, binary=False, most=64, reply=None):
        """`reply` makes an image's answer, to an upload or to MLflow's protocol, from its probabilities."""
        self.shape, self.declared, self.binary, self.most = shape, declared, binary, most
        self.reply = reply or (lambda probabilities: probabilities.tolist())
        self.weight, self.fault = WEIGHT, lambda number, request: None
        self.arrivals, self.images, self.sockets, self.lock, self.port = [], [], [], threading.Lock(), 0
        self.start()

    def start(self):
        self.server = Quiet(("127.0.0.1", self.port), Handler)
        self.server.owner, self.port = self, self.server.server_address[1]
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()
        while self.sockets:
            if (connection := self.sockets.pop()).fileno() >= 0:
                connection.shutdown(socket.SHUT_RDWR)

    def victim(self, path="/v2/models/toy", **keys):
        return {"name": "http", "url": f"http://127.0.0.1:{self.port}{path}", **keys}

    def logits(self, x):
        if x.shape[1:] != self.shape[1:] or len(x) > self.most:
            raise ValueError(f"unexpected shape {x.shape}")
        x = x.transpose(0, 3, 1, 2) if x.shape[-1] == 3 else x
        self.images.extend(x)
        return (x.reshape(len(x), -1).astype(np.float32) - 0.5) @ self.weight.T

    def answer(self, path, headers, body):
        if path == "/v2":
            return 200, {}, {"name": "toy", "extensions": ["binary_tensor_data"] * self.binary}
        if path == "/v2/models/toy":
            return 200, {}, {"inputs": [{"name": "pixels", "datatype": "FP32", "shape": self.shape}] * self.declared}
        if path == "/v2/models/toy/infer":
            return self._infer(headers, body)
        if path == "/invocations":
            scores = special.softmax(self.logits(np.array(json.loads(body)["inputs"])).astype(float), 1)
            return 200, {}, {"predictions": list(map(self.reply, scores))}
        if path == "/form":
            form = email.parser.BytesParser().parsebytes(f"Content-Type: {headers['Content-Type']}\n\n".encode() + body)
            parts = form.get_payload() if form.is_multipart() else ()
            body = {
                part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True) for part in parts
            }
            body = body["photo"]
        pixels = np.asarray(Image.open(io.BytesIO(body))).transpose(2, 0, 1)[None] / np.float32(255)
        return 200, {}, self.reply(special.softmax(self.logits(pixels)[0].astype(float)))

    def _infer(self, headers, body):
        assert (JSON_LENGTH in headers) == self.binary
        length = int(headers.get(JSON_LENGTH, len(body)))
        [tensor] = json.loads(body[:length])["inputs"]
        assert tensor["datatype"] == "FP32" and (tensor["name"] == "pixels" or not self.declared)
        values = np.frombuffer(body[length:], "<f4") if self.binary else np.array(tensor["data"])
        logits = self.logits(values.reshape(tensor["shape"]))
        output = {"name": "out__0", "datatype": "FP32", "shape": logits.shape}
        if not self.binary:
            return 200, {}, {"outputs": [{**output, "data": logits.ravel().tolist()}]}
        head = json.dumps({"outputs": [{**output, "parameters": {"binary_data_size": logits.nbytes}}]}).encode()
        return 200, {JSON_LENGTH: len(head)}, head + logits.tobytes()
