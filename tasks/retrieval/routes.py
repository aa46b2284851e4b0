"""A query's way to the hash model, through a purifier's draws and votes."""

from dataclasses import dataclass

import numpy as np
import torch

from quintain.core.spec import Spec
from quintain.core.steps import Array, Context
from quintain.tasks.images.diffusion.filters import ssim
from quintain.tasks.retrieval.hasher import Encoder
from quintain.tasks.retrieval.shards import Queries


@dataclass(frozen=True)
class Arrival:
    """One query at the hash model."""

    sent: Array
    undefended: Array
    """The model's output for the image as it was sent."""
    purified: Array | None
    """The first of its purified images."""
    outputs: Array
    """(draws, bits): the numbers whose signs are searched for."""
    measures: dict[str, float | None]
    error: str | None


class Route(Spec):
    """A shard's way."""

    sent: Queries
    """Attacked, if the cell has an attack."""
    purified: tuple[tuple[Queries, ...], ...] = ()
    """Those purified, by draw and vote, if it has a purifier."""

    def follow(self, context: Context, encoder: Encoder) -> list[Arrival]:
        forward = context.forward(encoder.network)
        clean, sent = self.sent.replace(step=None).images(context), self.sent.images(context)

        def read(queries: Queries) -> tuple[Array, Array, Array, Array]:
            images = queries.images(context)
            return (
                forward(np.nan_to_num(images), output="raw"),
                np.square(images - clean).mean(axis=(1, 2, 3)),
                ssim(torch.tensor(images), torch.tensor(clean)).numpy(),
                np.isfinite(images).all(axis=(1, 2, 3)),
            )

        bare, passes = read(self.sent), [each for votes in self.purified for each in votes]
        readings = [read(each) for each in passes] or [bare]
        outputs, squares, likeness, finite = (np.stack(column, axis=1) for column in zip(*readings, strict=True))
        draws, first = len(self.purified) or 1, passes[0].images(context) if passes else None
        times = [context.table(each.step, "examples", ["seconds"])[0].to_numpy() for each in passes if each.step]
        return [
            Arrival(
                sent=sent[i],
                undefended=bare[0][i],
                purified=None if first is None else first[i],
                outputs=np.tanh(outputs[i]).reshape(draws, -1, outputs.shape[2]).mean(axis=1),
                measures={
                    "psnr": float(-10 * np.log10(squares[i].mean())) if squares[i].any() else None,
                    "ssim": float(likeness[i].mean()) if squares[i].any() else None,
                    "purify_ms": 1000 * sum(seconds[i] for seconds in times) / draws if passes else None,
                },
                error=_fault(finite[i], outputs[i]),
            )
            for i in range(len(sent))
        ]


def _fault(finite_images: Array, outputs: Array) -> str | None:
    if not finite_images.all():
        return "the purified image is not finite"
    return None if np.isfinite(outputs).all() else "the hash model's output is not finite"
