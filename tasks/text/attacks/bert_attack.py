"""BERT-Attack."""

from pydantic import Field

from quintain.core.steps import Context
from quintain.tasks.text.attack import Attack, Search, drive
from quintain.tasks.text.attacks.greedy import greedy
from quintain.tasks.text.chinese.words import STOP_WORDS
from quintain.tasks.text.edits import Edit, Edits
from quintain.tasks.text.meter import Meter
from quintain.tasks.text.models.language import MaskedModel
from quintain.tasks.text.models.loaded import boxed
from quintain.tasks.text.models.pretrained import BERT, Pretrained
from quintain.tasks.text.sample import Sample, Span
from quintain.tasks.text.setting import Setting

_MASK = "\U000f0000"
"""A private-use character, which no victim has learnt."""


class BertAttack(Attack, name="bert-attack"):
    """A masked language model's predictions, from one pass over the unmasked text, in the most important words.

    Li et al., "BERT-ATTACK: Adversarial Attack Against BERT Using BERT" (2020). A Chinese token is one character,
    so a word's candidates are its likeliest changes of one character. The campaign's validity rule replaces the
    paper's cap of 40% of the words, and importance is the fall in the margin on masking. A prediction seldom looks or
    sounds like its original, so `threat.similarity` binds first: by default it edits 5% of a text, and others 15%.
    """

    chinese_only = True

    model: Pretrained = Pretrained(model=BERT)
    """The masked language model: its name on the Hub, or `{path: folder}`."""
    candidates: int = Field(48, ge=1)
    """Predictions to take at each position, and to try for each word."""
    predictor: MaskedModel | None = Field(None, repr=False)

    def prepare(self, setting: Setting) -> Attack:
        return self.replace(predictor=MaskedModel(model=self.model.pinned(), top=self.candidates))

    def craft(self, meter: Meter, context: Context) -> dict[int, Edits]:
        assert self.predictor
        predictions = context.forward(self.predictor)(boxed([sample.text for sample in meter.samples]))
        pairs = zip(meter.samples, predictions, strict=True)
        return drive(meter, (self._search(sample, meter.budget, own) for sample, own in pairs))

    def _search(self, sample: Sample, budget: int, predictions: dict[int, dict[str, float]]) -> Search:
        def propose(word: Span) -> list[Edit]:
            places = [at for at in range(*word) if sample.text[at].isalpha() and sample.text[at] not in STOP_WORDS]
            scored = [(-score, at, new) for at in places for new, score in predictions.get(at, {}).items()]
            return [(at, at + 1, new) for _, at, new in sorted(scored) if new not in STOP_WORDS][: self.candidates]

        return greedy(sample, budget, propose, _MASK)
