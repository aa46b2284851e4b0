"""The reverse process with attack guidance, equations 4 and 6, and the rounding back to text."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from quintain.core.steps import Array
from quintain.tasks.nn.devices import sized_by, to_device
from quintain.tasks.text.candidates import SLOTS, blend_of, first_valid, substitutes
from quintain.tasks.text.diffusion.denoiser import WINDOW, Conditioning, windows
from quintain.tasks.text.diffusion.process import posterior, time_at
from quintain.tasks.text.diffusion.refinement import Refiner
from quintain.tasks.text.diffusion.training import LoadedGenerator
from quintain.tasks.text.edits import Edits, apply, codes_of
from quintain.tasks.text.meter import Meter
from quintain.tasks.text.models.embeddings import WIDTH
from quintain.tasks.text.sample import Sample
from quintain.tasks.text.victims.reader import Blend

_WINDOWS_PER_BATCH = 96


@dataclass(eq=False)
class _Chain:
    """One text on its way from noise. All that it holds and takes is on the CPU."""

    owner: int
    sample: Sample
    codes: Array
    gains: Tensor | None = None
    tangent: tuple[float, Array] | None = None
    """The margin to first order, from the latest gradient: a constant, less the gain of each chosen candidate."""
    asked: set[Edits] = field(default_factory=lambda: {()})

    @functools.cached_property
    def refiner(self) -> Refiner:
        return Refiner(self.sample, self.codes)

    @property
    def windows(self) -> int:
        return -(-len(self.codes) // WINDOW)

    def noise(self) -> Tensor:
        return torch.from_numpy(self.sample.rng.standard_normal((self.windows, WINDOW, WIDTH), np.float32))

    def unfolded(self, cut: Tensor) -> Tensor:
        return cut.flatten(0, 1)[: len(self.codes)]

    def learn(self, blend: Blend, gains: Tensor, margin: float) -> None:
        self.tangent = margin + float((blend.weights * gains).sum()), gains.numpy()

    def promising(self, edits: Edits) -> bool:
        """Whether the tangent expects these edits to fool the victim."""
        if not self.tangent:
            return False
        constant, gains = self.tangent
        chosen = codes_of(apply(self.sample.text, edits))[:, None] == self.codes
        return bool(constant < np.take_along_axis(gains, chosen.argmax(axis=1)[:, None], axis=1).sum())

    def rounded(self, logits: Tensor) -> Edits:
        """The surest substitutions, up to the cap."""
        scores = self.unfolded(logits).numpy()
        lead = scores.max(axis=1) - scores[:, 0]
        positions = np.argsort(-lead, kind="stable")[: np.count_nonzero(lead)]
        return first_valid(self.sample, self.codes, positions.tolist(), scores.argmax(axis=1))


@dataclass(frozen=True)
class Sampler:
    generator: LoadedGenerator
    steps: int
    draws: int
    guidance: float = 0
    gradient_input: bool = False
    early_queries: bool = False
    refinements: int = 0
    snap: bool = False

    @sized_by("shard")
    def attack(self, meter: Meter) -> dict[int, Edits]:
        chains = [
            _Chain(owner, sample, self.generator.candidate_codes(sample)) for owner, sample in enumerate(meter.samples)
        ]
        chains = [chain for chain in chains if substitutes(chain.codes).any()]
        if (self.gradient_input or self.early_queries) and meter.budget > 1:
            originals = _differentiate(meter, chains, [blend_of(chain.codes) for chain in chains])
            for chain, gains in zip(chains, originals, strict=True):
                chain.gains = gains if self.gradient_input else None
        for _ in range(self.draws):
            for batch in _batches(meter, chains):
                self._draw(meter, batch)
            if self.refinements:
                self._refine(meter, chains)
        return meter.found

    @torch.no_grad()
    def _refine(self, meter: Meter, chains: list[_Chain]) -> None:
        """Draws of one step and one query, from the denoiser's prediction on pure noise and without a gradient."""
        priors: dict[_Chain, Array] = {}
        for batch in _batches(meter, chains):
            parts = [Conditioning.of(chain.codes, None) for chain in batch]
            conditioning = Conditioning.joined(parts).embedded(self.generator.embed)
            z = torch.zeros_like(conditioning.candidates[..., 0, :])
            logits = self.generator.denoiser(z, time_at(z.new_zeros(())), conditioning)
            priors |= {chain: chain.unfolded(own).numpy() for chain, own in _split(batch, logits)}
        for _ in range(self.refinements):
            going = [chain for chain in priors if meter.going(chain.owner)]
            _query(meter, [(chain, chain.refiner.propose(priors[chain])) for chain in going])

    def _draw(self, meter: Meter, chains: list[_Chain]) -> None:
        device = self.generator.device
        parts = [Conditioning.of(chain.codes, chain.gains) for chain in chains]
        conditioning = Conditioning.joined(parts).embedded(self.generator.embed)
        z = _noise(chains, device)
        times = time_at(torch.linspace(0, 1, self.steps + 1, device=device))
        for t, s in itertools.pairwise(times):
            with torch.set_grad_enabled(self.guidance > 0):
                logits = self.generator.denoiser(z.requires_grad_(self.guidance > 0), t, conditioning)
                weights = logits.softmax(dim=2)
            if self.early_queries:
                _ask(meter, chains, logits, promising_only=True)
            # Early queries are chosen by the latest gradient, so they take it at every step as guidance does.
            gains = _gains(meter, chains, weights) if self.guidance or self.early_queries else None
            direction = _direction(chains, z, weights, gains) if self.guidance and gains is not None else 0
            weights = functional.one_hot(weights.argmax(dim=2), SLOTS).float() if self.snap else weights.detach()
            mean, sigma = posterior(z.detach(), conditioning.mixed(weights), t, s)
            z = mean + sigma * (_noise(chains, device) + self.guidance * direction)
            if not all(going := [meter.going(chain.owner) for chain in chains]):
                rows = to_device(np.repeat(going, [chain.windows for chain in chains]).nonzero()[0], device)
                chains = [chain for chain, goes in zip(chains, going, strict=True) if goes]
                z, conditioning = z[rows], Conditioning(*(part[rows] for part in conditioning))
                if not chains:
                    return
        with torch.no_grad():
            logits = self.generator.denoiser(z, times[-1], conditioning)
        _ask(meter, chains, logits, promising_only=False)


def _batches(meter: Meter, chains: list[_Chain]) -> Iterator[list[_Chain]]:
    """The chains that are still going, as many at a time as the denoiser takes."""
    batch: list[_Chain] = []
    for chain in (chain for chain in chains if meter.going(chain.owner)):
        batch.append(chain)
        if sum(each.windows for each in batch) >= _WINDOWS_PER_BATCH:
            yield batch
            batch = []
    if batch:
        yield batch


def _split(chains: list[_Chain], rows: Tensor) -> Iterator[tuple[_Chain, Tensor]]:
    """Each chain with its own windows, on the CPU."""
    return zip(chains, rows.detach().cpu().split([chain.windows for chain in chains]), strict=True)


def _gains(meter: Meter, chains: list[_Chain], weights: Tensor) -> Tensor:
    """The gradient of the victim's loss at the prediction, along the weight of each candidate."""
    own = dict(_split(chains, weights))
    # The last call is kept for the finished text.
    guided = [chain for chain in chains if meter.going(chain.owner) and meter.left(chain.owner) > 1]
    gains = _differentiate(meter, guided, [Blend(chain.codes, chain.unfolded(own[chain])) for chain in guided])
    found = dict(zip(guided, map(windows, gains), strict=True))
    return torch.cat([found.get(chain, torch.zeros_like(own[chain])) for chain in chains])


def _direction(chains: list[_Chain], z: Tensor, weights: Tensor, gains: Tensor) -> Tensor:
    """That gradient with respect to z_t, at unit RMS for each text."""
    (gradient,) = torch.autograd.grad(weights, z, to_device(gains, z.device))
    parts = zip(chains, gradient.split([chain.windows for chain in chains]), strict=True)
    return torch.cat([part * (len(c.codes) * WIDTH) ** 0.5 / part.norm().clamp(min=1e-20) for c, part in parts])


def _noise(chains: list[_Chain], device: str) -> Tensor:
    return to_device(torch.cat([chain.noise() for chain in chains]), device)


def _differentiate(meter: Meter, chains: list[_Chain], blends: list[Blend]) -> list[Tensor]:
    gains, margins = meter.gradient([chain.owner for chain in chains], blends)
    for chain, blend, gain, margin in zip(chains, blends, gains, margins.tolist(), strict=True):
        chain.learn(blend, gain, margin)
    return gains


def _ask(meter: Meter, chains: list[_Chain], logits: Tensor, promising_only: bool) -> None:
    """Round each prediction and have the victim read the string."""
    texts = [(chain, chain.rounded(own)) for chain, own in _split(chains, logits) if meter.going(chain.owner)]
    _query(meter, [(chain, edits) for chain, edits in texts if not promising_only or chain.promising(edits)])


def _query(meter: Meter, texts: list[tuple[_Chain, Edits]]) -> None:
    """No text is read twice."""
    texts = [(chain, edits) for chain, edits in texts if edits not in chain.asked]
    margins, _ = meter.ask([chain.owner for chain, _ in texts], [edits for _, edits in texts])
    for (chain, edits), margin in zip(texts, margins.tolist(), strict=True):
        chain.asked.add(edits)
        chain.refiner.record(edits, margin)
