"""Models behind a URL."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import nn

from quintain.core import session
from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.core.keys import without_paths
from quintain.core.services import Refused, Service
from quintain.core.spec import Spec
from quintain.core.steps import Array, Context
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.data.split import Frame, Split
from quintain.tasks.images.victims.layers import normalised
from quintain.tasks.images.victims.opaque import protocols
from quintain.tasks.images.victims.opaque.connection import Connection, Server
from quintain.tasks.images.victims.opaque.inputs import Dtype, Input
from quintain.tasks.images.victims.opaque.protocols import Exchange
from quintain.tasks.images.victims.opaque.replies import Reading, Replies
from quintain.tasks.images.victims.opaque.victim import PROBES, Answering, Opaque
from quintain.tasks.images.victims.victim import Deployed, Network

_BATCH, _BATCH_VALUES = 64, 2**20
_JITTER, _REDEPLOYED = 1e-3, 0.02
"""As shares of the largest score: what a GPU's arithmetic may move them by, and what only another model does."""

_probed: OrderedDict[str, tuple[Exchange, Replies, Replies]] = OrderedDict()
"""A victim is deployed for each defense and each point of a sweep, and its server is probed only the first time."""


class Http(Opaque, Server, name="http"):
    """A model behind a URL: the Open Inference Protocol, MLflow's `/invocations`, or an upload of PNG files."""

    protocol: protocols.Protocol | None = None
    """By default `open-inference` for /v2/models/NAME, `mlflow` for /invocations, and otherwise `upload`."""
    field: str | None = Field(None, min_length=1)
    """The form field that takes an uploaded file. By default the file is the request's whole body."""
    input: str | None = None
    """The name of the input tensor, where the server needs one and does not tell."""
    dtype: Dtype | None = None
    """Its type. By default what the server declares, or else `float32`. Integers are pixels in 0..255."""
    binary: bool | None = None
    """Whether to send binary tensors. By default, if the server lists that extension."""
    batch_size: int | None = Field(None, ge=1, le=4096)
    """The most images in a request. By default up to 64, halved until the server accepts it."""
    random: bool | None = None
    """Whether one image can get different answers. By default, if any of eight does when asked twice."""

    def deploy(self, planner: Planner, data: ImageData, seed: int) -> Deployed:
        counter = session.current().inputs.counter(self.service)
        images = without_paths(data.model_dump(mode="json", exclude={"limit", "part"}), by_manifest=True)
        key = f"{counter.submission} {self.model_dump_json()} {images}"
        if key not in _probed:
            _probed[key] = self._probe(planner, data, Connection(self, counter, None))
            if len(_probed) > 64:
                _probed.popitem(last=False)
        exchange, replies, repeated = _probed[key]
        reading, found = self.learn(planner, data, exchange.input, replies)
        first, second = reading.scores(replies), reading.scores(repeated)
        random = self.random if self.random is not None else _differ(first, second, _JITTER)
        known = None
        if not random and found["access"] != "label" and np.isfinite(first[0]).all():
            columns = np.argsort(-first[0], kind="stable")[: min(10, found.get("top_k") or 10)]
            split = Split(source=data.source("test"), frame=exchange.input.frame).only(planner, [0])
            known = KnownAnswer(split=split, columns=columns.tolist(), scores=first[0, columns].tolist())
        network = HttpNetwork(
            server=Server(**{key: getattr(self, key) for key in Server.model_fields}),
            submission=counter.submission,
            exchange=exchange,
            reading=reading,
            known=known,
            varies=random,
            mean=self.mean,
            std=self.std,
            optimize=False,
        )
        return Deployed(network=network, weights=0, **found)

    def _probe(self, planner: Planner, data: ImageData, connection: Connection) -> tuple[Exchange, Replies, Replies]:
        """The first way of asking that the server accepts, and its replies to the same images, asked twice."""
        refusals = []
        for exchange in self._exchanges(connection, data.frame(planner, "test")):
            images = self.probes(planner, data, exchange.input)
            try:
                exchange.ask(connection, images[:1])
            except Refused as refusal:
                refusals.append(f"To the shape {list(exchange.input.tensor(images[:1]).shape)}, {refusal}")
                continue
            while True:
                try:
                    replies = exchange.ask(connection, images[np.arange(max(PROBES, exchange.batch)) % PROBES])
                    break
                except Refused:
                    if exchange.batch == 1 or exchange.input.fixed is not None:
                        raise
                    exchange = exchange.replace(batch=exchange.batch // 2)
            first = replies[:PROBES] if isinstance(replies, list) else {k: v[:PROBES] for k, v in replies.items()}
            return exchange, first, exchange.ask(connection, images)
        keys = "`field` and `protocol`" if exchange.protocol == "upload" else "`dtype`, `input` and `data.size`"
        raise QuintainError("\n".join([f"The server takes no image. See {keys}.", *refusals]))

    def _exchanges(self, connection: Connection, frame: Frame) -> Iterator[Exchange]:
        protocol = self.protocol or protocols.protocol_of(connection)
        if protocol == "upload":
            png = Input.declared("", "uint8", [frame.height, frame.width, frame.channels], frame, "nhwc")
            yield Exchange(protocol=protocol, input=png, field=self.field)
            return
        described: list[dict[str, Any]] = []
        binary, outputs = False, []
        if protocol == "open-inference":
            described = protocols.metadata(connection, "model").get("inputs") or []
            binary = self.binary or (self.binary is None and protocols.takes_binary(connection))
            outputs = [path.strip('"') for path in (self.labels, self.scores) if path]
        if described[1:]:
            raise QuintainError(f"The model must have one input, the images, but has {len(described)}.")
        if described:
            sizes = [size if size > 0 else None for size in described[0]["shape"]]
            dtype = self.dtype or protocols.dtype_of(described[0]["datatype"])
            inputs = [Input.declared(described[0]["name"], dtype, sizes, frame, self.layout)]
        else:
            name = self.input or ("input" if protocol == "open-inference" else "")
            inputs = list(Input.possible(name, self.dtype or "float32", frame, self.layout))
        for each in inputs:
            batch = self.batch_size or min(_BATCH, max(1, _BATCH_VALUES // math.prod(each.shape)))
            yield Exchange(protocol=protocol, input=each, batch=batch, binary=binary, outputs=outputs)


class KnownAnswer(Spec):
    """The highest scores that the first test image got at planning."""

    split: Split
    columns: tuple[int, ...]
    scores: tuple[float, ...]


class HttpNetwork(Network, name="http"):
    server: Server
    submission: str
    """Nothing shows that a URL still leads to the same model, so no other submission shares these steps' keys."""
    exchange: Exchange
    reading: Reading
    known: KnownAnswer | None
    varies: bool
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None

    @property
    def random(self) -> bool:
        return self.varies

    @property
    def service(self) -> Service:
        server = self.server
        return Service(name=server.service, cap=server.max_requests, retries=server.retries)

    def build(self, context: Context) -> nn.Module:
        connection = Connection(self.server, session.current().inputs.counter(self.server.service), context.progress)
        answering = Answering(lambda x: self.exchange.ask(connection, x), self.reading)
        module = normalised(answering, self.mean, self.std)
        if known := self.known:
            scores = module(torch.from_numpy(known.split.load(context, [0])[0])).numpy()
            if _differ(np.array([known.scores]), scores[:, known.columns], _REDEPLOYED):
                raise QuintainError(
                    f"{self.server.service} no longer answers as it did when the campaign was submitted. If it was "
                    "redeployed, submit again. If its answers are random, set `random: true`."
                )
        return module


def _differ(first: Array, second: Array, share: float) -> bool:
    largest = np.abs(first[np.isfinite(first)]).max(initial=1)
    return not np.allclose(first, second, rtol=0, atol=share * largest, equal_nan=True)
