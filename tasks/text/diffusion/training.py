"""Training the denoiser on (original, adversarial) pairs, as a cached step."""

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from quintain.core import seeds
from quintain.core.errors import QuintainError
from quintain.core.spec import Number, Spec
from quintain.core.steps import Array, Context, Model, Output, Ref, Step
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.nn.fitting import Stateful, descend, fit, load_weights, saved_weights
from quintain.tasks.nn.seeding import seeded
from quintain.tasks.querying.outcomes import read_samples
from quintain.tasks.text.candidates import SLOTS, blend_of, candidate_codes
from quintain.tasks.text.chinese.lexicon import Lexicon
from quintain.tasks.text.data.corpus import Corpus
from quintain.tasks.text.defense import Preprocessor
from quintain.tasks.text.diffusion.denoiser import Conditioning, Denoiser, embedder, windows
from quintain.tasks.text.diffusion.process import noised, time_at
from quintain.tasks.text.edits import apply, codes_of
from quintain.tasks.text.models.embeddings import character_vectors
from quintain.tasks.text.models.loaded import LoadedModel
from quintain.tasks.text.sample import Sample
from quintain.tasks.text.system import System
from quintain.tasks.text.tasks import TASKS
from quintain.tasks.text.threat import Threat
from quintain.tasks.text.validity import Rule
from quintain.tasks.text.victims.training import successes

_EDITED_WEIGHT = 5
"""Without it the denoiser learns to copy."""
_WITHHELD = 0.2
"""How often the gradient input is dropped, so that one model also serves without it."""
_LEARNT = 4
_UPDATES_PER_EPOCH = 100


class Recipe(Spec):
    width: int = Field(64, ge=4, multiple_of=4)
    layers: int = Field(2, ge=1)
    updates: int = Field(600, ge=1)
    batch: int = Field(16, ge=1)
    """Windows of 64 characters per update."""
    rate: Number = Field(0.003, gt=0)

    @property
    def seconds(self) -> float:
        return self.updates * self.batch * self.layers * (self.width / 64) ** 2 * 7e-4


def denoising_loss(denoiser: Denoiser, conditioning: Conditioning, slots: Tensor, copies: float) -> Tensor:
    """Equation 5, as the error in z_0 plus DiffuSeq's rounding loss.

    A share `copies` = 1 / (1 + λ) of the windows has the original as its target, which is equation 7 in expectation.
    """
    chance = to_device(torch.rand(3, len(slots), 1, 1), slots.device)
    slots = slots * (chance[0, ..., 0] >= copies)
    conditioning = conditioning._replace(gains=conditioning.gains * (chance[1] >= _WITHHELD))
    clean, t = conditioning.mixed(functional.one_hot(slots, SLOTS).float()), time_at(chance[2] ** 2)
    logits = denoiser(noised(clean, t, torch.randn_like(clean)), t, conditioning)
    losses = (conditioning.mixed(logits.softmax(dim=2)) - clean).square().mean(dim=2)
    losses = losses + functional.cross_entropy(logits.mT, slots, reduction="none")
    return (losses * torch.where(slots > 0, _EDITED_WEIGHT, 1) * conditioning.real).sum() / conditioning.real.sum()


class TrainDenoiser(Step, name="text.train-denoiser"):
    recipe: Recipe
    copies: Number
    pairs: tuple[Ref, ...]
    network: Model | None
    """The victim whose gradient is an input."""
    threat: Threat
    lexicon: Ref
    embeddings: Ref | None
    corpus: Corpus

    def run(self, context: Context) -> Output:
        recipe, seed = self.recipe, self.corpus.seed
        pairs = self._pairs(context)
        learnt = _learnt(pairs)
        all_codes = []
        for sample, _ in pairs:
            context.progress(0)
            all_codes.append(candidate_codes(sample, learnt))
        gains: Sequence[Tensor | None] = [None] * len(pairs)
        if self.network:
            system = System(context, self.network, TASKS[self.corpus.task], Preprocessor())
            gains = system.gains([sample.document for sample, _ in pairs], list(map(blend_of, all_codes)))[0]
        embed = embedder(character_vectors(context, self.embeddings), context.device)
        conditioning = Conditioning.joined(
            [Conditioning.of(codes, gain) for codes, gain in zip(all_codes, gains, strict=True)]
        )
        chosen = [_slots(codes, target) for codes, (_, target) in zip(all_codes, pairs, strict=True)]
        slots = torch.cat([windows(each) for each in chosen])

        with seeded(seeds.derive(seed, "denoiser")):
            denoiser = Denoiser(recipe.width, recipe.layers).to(context.device)
        optimiser = torch.optim.AdamW(denoiser.parameters(), recipe.rate, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, recipe.rate, max(20, recipe.updates), pct_start=0.1)

        def batches(epoch: int) -> Sequence[Tensor]:
            count = min(_UPDATES_PER_EPOCH, recipe.updates - epoch * _UPDATES_PER_EPOCH)
            return torch.randint(len(slots), (count, recipe.batch)).unbind()

        @sized_by("training.batch")
        def update(rows: Tensor) -> Tensor:
            batch = Conditioning(*(part[rows] for part in conditioning)).embedded(embed)
            loss = denoising_loss(denoiser, batch, to_device(slots[rows], context.device), self.copies)
            return descend(loss, optimiser, schedule)

        parts: dict[str, Stateful] = {"denoiser": denoiser, "optimiser": optimiser, "schedule": schedule}
        fit(context, parts, -(-recipe.updates // _UPDATES_PER_EPOCH), seed, batches, update)
        queries = sum(read_samples(context, self.pairs)["queries"].to_pylist()) + len(pairs) * bool(self.network)
        return {
            "weights": saved_weights(denoiser),
            "learnt": json.dumps(learnt).encode(),
            "queries": str(queries).encode(),
        }

    def _pairs(self, context: Context) -> list[tuple[Sample, str]]:
        """Each original, and its adversarial form without the edits that change its length."""
        documents, lexicon = self.corpus.read(context).parts["train"], Lexicon.read(context, self.lexicon)
        pairs = []
        for row, edits in successes(context, self.pairs):
            document = documents[row]
            target = apply(document.text, (edit for edit in edits if len(edit[2]) == edit[1] - edit[0]))
            if target != document.text:
                rule = Rule(document, TASKS[self.corpus.task], self.threat, lexicon)
                pairs.append((Sample(document, rule, lexicon, np.random.default_rng(0)), target))
        if not pairs:
            raise QuintainError("Its teachers broke no training text, so it has nothing to learn. Raise `pairs`.")
        return pairs


def _learnt(pairs: list[tuple[Sample, str]]) -> dict[str, str]:
    """The commonest substitutes of each character."""
    seen: dict[str, Counter[str]] = defaultdict(Counter)
    for sample, target in pairs:
        for old, new in zip(sample.text, target, strict=True):
            if old != new:
                seen[old][new] += 1
    return {old: "".join(new for new, _ in counts.most_common(_LEARNT)) for old, counts in seen.items()}


def _slots(codes: Array, target: str) -> Tensor:
    """Where among the candidates each character of the target is; the first slot if it is not there."""
    return torch.from_numpy((codes == codes_of(target)[:, None]).argmax(axis=1))


class Generator(Model, name="text.generator"):
    recipe: Recipe
    weights: Ref
    embeddings: Ref | None

    def load(self, context: Context) -> "LoadedGenerator":
        return LoadedGenerator(self, context)


class LoadedGenerator(LoadedModel):
    def __init__(self, model: Generator, context: Context) -> None:
        with seeded(0):
            self.denoiser = Denoiser(model.recipe.width, model.recipe.layers)
        load_weights(self.denoiser, context, model.weights)
        super().__init__(self.denoiser, context.device)
        self.embed = embedder(character_vectors(context, model.embeddings), context.device)
        self.candidate_codes = functools.partial(
            candidate_codes, learnt=json.loads(context.data(model.weights, "learnt"))
        )

    def __call__(self, inputs: Array, seeds: Array | None = None, **arguments: object) -> Array:
        raise NotImplementedError("A generator is sampled beside its victim, not queried.")
