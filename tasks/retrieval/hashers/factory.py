"""A user's own hash model."""

from typing import Any, Literal

from pydantic import Field

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.tasks.images.victims.factory import Call, Factory
from quintain.tasks.nn.identity import weights_digest
from quintain.tasks.retrieval.hasher import Encoder, Hasher, TextSide
from quintain.tasks.retrieval.words import text_size


class FactoryHasher(Hasher, Factory, name="factory"):
    """Your own encoder: a function that returns an `nn.Module` from NCHW floats in [0, 1] to one number per bit.

    A bit is its number's sign. Return the numbers before any `sign`, which has no gradient for an attack to follow.
    """

    kind = "hasher"

    output: Literal["logits"] = Field("logits", repr=False)
    text: Call | None = None
    """A function that returns the encoder of texts, which `data` holds as vectors. It gets `arguments` and `files`."""

    def deploy(self, planner: Planner, data: Any, seed: int) -> Encoder:
        image = Factory(**{key: getattr(self, key) for key in Factory.model_fields})
        encoder = Encoder(**vars(image.deploy(planner, data, seed)))
        if not self.text:
            return encoder
        size = text_size(data, planner, "database", 0)
        if not size:
            raise QuintainError("Your own text encoder needs a column of vectors in `data.database`, not of strings.")
        text = image.replace(call=self.text, checkpoint=None, mean=None, std=None, optimize=False)
        module = text.make(planner)
        return encoder.replace(text=TextSide(network=text.network(module, weights_digest(module), (size,)), size=size))
