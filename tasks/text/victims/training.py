"""Victims that are trained on the campaign's texts, as a cached step."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.spec import Number
from quintain.core.steps import Array, Context, Model, Needs, Output, Ref, Step
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.nn.fitting import Stateful, batch_count, descend, fit
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.querying.outcomes import read_samples
from quintain.tasks.text.data.corpus import Corpus
from quintain.tasks.text.edits import Edits, apply, load_edits
from quintain.tasks.text.tasks import TASKS, LabelledText, TaskName
from quintain.tasks.text.victims.reader import LoadedReader, Reader
from quintain.tasks.text.victims.victim import Deployed, Hardening, PlanContext, Victim


class Trainable(Victim):
    """An architecture, trained with AdamW under a one-cycle schedule."""

    default_epochs: ClassVar[dict[TaskName, int]] = {"sentiment": 4, "causal": 14, "emotion-cause": 12}

    epochs: int | None = Field(None, ge=1)
    """Passes over the training texts. By default 4 for sentiment, 14 for causal and 12 for emotion-cause."""
    batch: int = Field(32, ge=2)
    """Texts per update."""
    rate: Number = Field(0.005, gt=0)
    """The peak learning rate."""
    threads: int = Field(1, ge=1)
    """CPU threads for training. The weights' last bits depend on it."""

    def build(self, context: Context, corpus: Corpus, embeddings: Ref | None) -> Reader:
        """The untrained model. Only the weights that require a gradient are trained and stored."""
        raise NotImplementedError

    def rate_of(self, weight: str) -> float:
        """The peak learning rate of a weight, by its name."""
        return self.rate

    def seconds(self, planning: PlanContext) -> float:
        raise NotImplementedError

    def embeddings(self, planning: PlanContext) -> Ref | None:
        return planning.embeddings

    def pinned(self) -> "Trainable":
        """With any name on the Hub resolved to a commit."""
        return self

    def deploy(self, planning: PlanContext) -> Deployed:
        return self._schedule(planning, None)

    def harden(self, planning: PlanContext, hardening: Hardening) -> Deployed:
        return self._schedule(planning, hardening)

    def _schedule(self, planning: PlanContext, hardening: Hardening | None) -> Deployed:
        corpus, documents = planning.corpus, planning.contents.parts["train"].values()
        if len({document.gold for document in documents}) < 2:
            raise QuintainError(f"Training {self.title} needs training texts with at least two different answers.")
        epochs, seconds = self.epochs or self.default_epochs[corpus.task], self.seconds(planning)
        recipe = self.pinned().replace(epochs=epochs)
        step = Train(victim=recipe, corpus=corpus, embeddings=self.embeddings(planning), hardening=hardening)
        work = 4 * epochs * seconds * sum(len(document.text) for document in documents)
        title = f"train {self.title}{' adversarially' * bool(hardening)}"
        ref = planning.planner.add(step, title, Needs(seconds=work, resident=True, threads=self.threads))
        return Deployed(network=Trained(victim=recipe, corpus=corpus, weights=ref), seconds=seconds)


class Trained(Model, name="text.trained"):
    victim: Trainable
    corpus: Corpus
    weights: Ref

    def load(self, context: Context) -> LoadedReader:
        with seeded(0):
            reader = self.victim.build(context, self.corpus, None)
        reader.load_state_dict(safetensors.torch.load(context.data(self.weights, "weights")), strict=False)
        return LoadedReader(reader, context.device)


def successes(context: Context, shards: tuple[Ref, ...]) -> list[tuple[int, Edits]]:
    """The row and the edits of each text that some shards broke."""
    rows = read_samples(context, shards).select(["sample", "outcome", "edits"]).to_pylist()
    return [(row["sample"], load_edits(row["edits"])) for row in rows if row["outcome"] == "success"]


class Train(Step, name="text.train"):
    """Minimises L(x, y) + λ·L(x_adv, y), equation 7 of DiffuAdv; without `hardening`, its first term."""

    victim: Trainable
    corpus: Corpus
    embeddings: Ref | None
    hardening: Hardening | None

    def run(self, context: Context) -> Output:
        recipe, seed, device = self.victim, self.corpus.seed, context.device
        assert recipe.epochs
        texts, targets, weights = zip(*self._examples(context), strict=True)
        with seeded(seeds.derive(seed, "weights")):
            reader = recipe.build(context, self.corpus, self.embeddings).to(device).train()
        reader.precompute(texts, lambda: context.progress(0))
        learnt = {name: weight for name, weight in reader.named_parameters() if weight.requires_grad}
        rates = sorted(set(map(recipe.rate_of, learnt)))
        groups = [{"params": [learnt[name] for name in learnt if recipe.rate_of(name) == rate]} for rate in rates]
        count = batch_count(len(texts), recipe.batch)
        optimiser = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rates, max(20, recipe.epochs * count), pct_start=0.15)
        lengths = torch.tensor([len(text) for text in texts])

        def batches(epoch: int) -> Sequence[Tensor]:
            """Texts of about one length, which need little padding."""
            alike = (lengths * (1 + 0.3 * torch.rand(len(texts)))).argsort().tensor_split(count)
            return [alike[index] for index in torch.randperm(count)]

        @sized_by("batch")
        def update(batch: Tensor) -> Tensor:
            rows = batch.tolist()
            gold = to_device(np.concatenate([targets[row] for row in rows]), device)
            weight = to_device(torch.cat([torch.full((len(targets[row]),), weights[row]) for row in rows]), device)
            losses = functional.cross_entropy(reader([texts[row] for row in rows]), gold, reduction="none")
            return descend(losses @ weight / len(rows), optimiser, schedule)

        trained = torch.nn.ParameterList(learnt.values())
        parts: dict[str, Stateful] = {"weights": trained, "optimiser": optimiser, "schedule": schedule}
        seconds = fit(context, parts, recipe.epochs, seed, batches, update)
        state = {name: each.detach().cpu() for name, each in learnt.items()}
        return {"weights": safetensors.torch.save(state), "seconds": repr(seconds).encode()}

    def _examples(self, context: Context) -> list[tuple[str, Array, float]]:
        task, documents = TASKS[self.corpus.task], self.corpus.read(context).parts["train"]

        def example(document: LabelledText, edits: Edits, weight: float) -> tuple[str, Array, float]:
            text = apply(document.text, edits)
            return text, task.encode(text, task.gold(document, edits)), weight

        found = [example(document, (), 1.0) for document in documents.values()]
        if hardening := self.hardening:
            found += [
                example(documents[row], edits, hardening.weight) for row, edits in successes(context, hardening.shards)
            ]
        return found
