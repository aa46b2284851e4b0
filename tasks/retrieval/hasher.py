"""The contract of a hash model."""

from quintain.core.campaign import Planner
from quintain.core.spec import Entry, Spec
from quintain.tasks.images.victims.victim import Deployed, Network
from quintain.tasks.retrieval.data import RetrievalData


class TextSide(Spec):
    network: Network
    size: int
    """The length of a text's vector."""


class Encoder(Deployed):
    """A hash model once planned. Its `network` answers K numbers for each image, whose signs are the code."""

    text: TextSide | None = None


class Hasher(Entry):
    """The victim of a retrieval campaign."""

    kind = "hasher"

    def deploy(self, planner: Planner, data: RetrievalData, seed: int) -> Encoder:
        raise NotImplementedError
