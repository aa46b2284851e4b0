"""The system under attack: a text victim behind its defense."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from quintain.core.errors import QuintainError
from quintain.core.steps import Array, Context, Model
from quintain.tasks.nn.devices import to_device
from quintain.tasks.querying.faults import NOT_FINITE, bisect_faults
from quintain.tasks.text.defense import Preprocessor
from quintain.tasks.text.edits import Edits, apply, codes_of, text_of
from quintain.tasks.text.models.loaded import boxed, by_length
from quintain.tasks.text.tasks import LabelledText, Task
from quintain.tasks.text.victims.reader import Blend


class System:
    """Its measure of safety is the margin, −log Σ exp(logit − right logit) over every wrong option of every choice.

    With one choice that is the log-odds of the right answer, so lowering it raises the cross-entropy, and it
    does not round to zero where the victim is sure.
    """

    def __init__(self, context: Context, network: Model, task: Task, defense: Preprocessor) -> None:
        self.context, self.network, self.task, self.defense = context, network, task, defense
        self._forward = context.forward(network)

    def logits(self, texts: Sequence[str]) -> tuple[list[Array], dict[int, str]]:
        """Each text's (K, C) logits, and why any rows have none. Those rows hold an empty array."""

        def answer(rows: slice) -> list[Array]:
            return self._forward(boxed([self._filtered(text) for text in texts[rows]])).tolist()  # type: ignore[no-any-return]

        parts, faults = bisect_faults(answer, [np.empty(0)], len(texts))
        answers = [logits for part in parts for logits in part]
        if faults or not _finite(np.concatenate(answers)):
            faults |= {row: NOT_FINITE for row, logits in enumerate(answers) if len(logits) and not _finite(logits)}
        return answers, faults

    def grade(
        self, documents: Sequence[LabelledText], candidates: Sequence[Edits]
    ) -> tuple[Array, Array, dict[int, str]]:
        """The margin of each edited text, whether it is answered wrongly, and why any rows have neither."""
        task, texts = self.task, list(map(apply, (document.text for document in documents), candidates))
        answers, faults = self.logits(texts)
        margins, fooled = np.full(len(texts), np.inf), np.zeros(len(texts), bool)
        rows = [row for row in range(len(texts)) if row not in faults]
        if not rows:
            return margins, fooled, faults
        golds = [task.gold(documents[row], candidates[row]) for row in rows]
        targets = [task.encode(texts[row], gold) for row, gold in zip(rows, golds, strict=True)]
        starts = np.cumsum([0, *map(len, targets)])
        logits = np.concatenate([answers[row] for row in rows], dtype=np.float64).clip(min=-1e30)
        right, chosen = (np.arange(len(logits)), np.concatenate(targets)), logits.argmax(axis=1)
        rivals = np.exp((logits - logits[right][:, None]).clip(-700, 600))
        rivals[right] = 0
        margins[rows] = -np.log(np.add.reduceat(rivals.sum(axis=1), starts[:-1]))
        for at in np.flatnonzero(np.logical_or.reduceat(chosen != right[1], starts[:-1])).tolist():
            fooled[rows[at]] = task.decode(chosen[starts[at] : starts[at + 1]]) != golds[at]
        return margins, fooled, faults

    def gains(self, documents: Sequence[LabelledText], blends: Sequence[Blend]) -> tuple[list[torch.Tensor], Array]:
        """How fast each blend's margin falls with the weight of each candidate, on the CPU, and the margins."""
        reader, device = self.context.load(self.network).reader, self.context.device
        found: list[Any] = [None] * len(blends)
        margins = np.empty(len(blends))
        for rows in by_length([len(document.text) for document in documents], reader.tokens_per_batch):
            texts = [self._filtered(documents[row].text) for row in rows]
            codes = [self._filtered_codes(text, blends[row]) for text, row in zip(texts, rows, strict=True)]
            sizes = [len(each) for each in codes]
            weights = to_device(torch.cat([blends[row].weights.detach() for row in rows]), device).requires_grad_()
            targets = [self.task.encode(documents[row].text, documents[row].gold) for row in rows]
            right = to_device(np.concatenate(targets), device)[:, None]
            with torch.enable_grad():
                logits = reader(texts, list(map(Blend, codes, weights.split(sizes))))
                rivals = (logits - logits.gather(1, right)).scatter(1, right, -torch.inf).logsumexp(dim=1)
                losses = torch.stack([part.logsumexp(dim=0) for part in rivals.split([len(t) for t in targets])])
                (gains,) = torch.autograd.grad(losses.sum(), weights)
            margins[rows] = -losses.detach().cpu().numpy()
            for row, gain in zip(rows, gains.cpu().split(sizes), strict=True):
                found[row] = gain
        return found, margins

    def knows(self, replacements: Sequence[str]) -> list[bool | None]:
        """Whether the victim has a token for every character of each string; None if it does not say."""
        strings = boxed([self.defense.singly(each) for each in replacements])
        return self._forward(strings, known=True).tolist() if replacements else []

    def _filtered(self, text: str) -> str:
        filtered = self.defense(text)
        if len(filtered) != len(text):
            raise QuintainError("A defense's preprocessor must replace one character by one.")
        return filtered

    def _filtered_codes(self, text: str, blend: Blend) -> Array:
        codes = codes_of(self.defense.singly(text_of(blend.codes))).reshape(blend.codes.shape)
        return np.where(blend.codes == blend.codes[:, :1], codes_of(text)[:, None], codes)


def _finite(logits: Array) -> bool:
    return bool(np.isfinite(logits.max(axis=1)).all())  # −inf alone is a masked option, not a fault.
