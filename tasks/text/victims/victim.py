"""The contract of a text victim."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

from quintain.core.campaign import Planner
from quintain.core.errors import QuintainError, SettingError
from quintain.core.spec import Entry, Number, Spec
from quintain.core.steps import Model, Needs, Ref
from quintain.tasks.text.data.corpus import Contents, Corpus
from quintain.tasks.text.models.embeddings import Embed
from quintain.tasks.text.models.pretrained import Pretrained


@dataclass(frozen=True)
class PlanContext:
    """What every victim of a campaign stands on."""

    planner: Planner
    corpus: Corpus
    pretrained: Pretrained | None

    @property
    def contents(self) -> Contents:
        return self.corpus.read(self.planner)

    @functools.cached_property
    def embeddings(self) -> Ref | None:
        if not self.pretrained:
            return None
        try:
            step = Embed(model=self.pretrained.pinned())
        except QuintainError as error:
            raise SettingError(
                "embeddings", f"{error} With `embeddings: null` no pretrained ones are needed."
            ) from error
        return self.planner.add(step, "whiten the embeddings", Needs(seconds=6))


class Hardening(Spec):
    """Adversarial texts to train on, beside their originals."""

    shards: tuple[Ref, ...]
    weight: Number


class Deployed(Spec):
    """A victim once the planner has scheduled whatever it takes to make it."""

    network: Model
    seconds: float
    """A rough time per character on one CPU core."""


class Victim(Entry):
    kind = "text-victim"
    differentiable: ClassVar[bool] = True

    @classmethod
    def parse(cls, value: Any, context: Any = None) -> Any:
        """Also reads `huggingface/owner/model` as `{name: huggingface, model: owner/model}`."""
        entry = {"name": value} if isinstance(value, str) else value
        if isinstance(entry, dict) and str(entry.get("name")).startswith("huggingface/"):
            entry = {**entry, "name": "huggingface", "model": entry["name"].partition("/")[2]}
        return super().parse(entry, context)

    def deploy(self, planning: PlanContext) -> Deployed:
        raise NotImplementedError

    def harden(self, planning: PlanContext, hardening: Hardening) -> Deployed:
        raise QuintainError(f"{self.title} is not trained here, so it cannot be trained adversarially.")
