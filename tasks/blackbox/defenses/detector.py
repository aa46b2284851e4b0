"""A user's own detector."""

from typing import Any, ClassVar, Self

from pydantic import Field
from torch import Tensor

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError
from quintain.tasks.blackbox.detection import DetectionDefense, Load
from quintain.tasks.images.data.section import ImageData
from quintain.tasks.images.defense import Differentiable
from quintain.tasks.images.victims.resized import taking
from quintain.tasks.images.victims.training import Trainable
from quintain.tasks.images.victims.victim import Deployed, Network, Victim


class ModelDetector(DetectionDefense, name="detector"):
    """Rejects the images to which a model of your own gives a high score."""

    model: Victim
    """Written as a victim is. It returns one score for each image, or two, of which the second means adversarial."""
    network: Network | None = Field(None, repr=False)

    def prepare(self, planner: Planner, data: ImageData, victim: Deployed, seed: int) -> Self:
        if isinstance(self.model, Trainable) and not self.model.checkpoint:
            raise QuintainError(f"The detector {self.model.title} needs its weights, as a `checkpoint`.")
        deployed = self.model.deploy(planner, _WithoutClasses(**vars(data)), seed)
        return self.replace(network=taking(victim.frame, deployed).network)

    def scorer(self, victim: Differentiable, load: Load) -> Differentiable:
        assert self.network
        model = load(self.network)

        def score(x: Tensor) -> Tensor:
            outputs = model(x)
            if outputs.shape[1] > 2:
                raise QuintainError(f"A detector returns one or two scores for each image, not {outputs.shape[1]}.")
            return outputs[:, 0] if outputs.shape[1] == 1 else outputs[:, 1] - outputs[:, 0]

        return score


class _WithoutClasses(ImageData):
    """The data, for a model whose outputs are not its classes."""

    multi_label: ClassVar[bool] = True

    def classes_of(self, *_: Any, **__: Any) -> None:
        return None
