"""A pretrained encoder, trained here under the head of any task."""

from typing import Any, ClassVar

from pydantic import Field
from torch import nn

from quintain.core.spec import Number
from quintain.core.steps import Context, Ref
from quintain.tasks.text.data.corpus import Corpus
from quintain.tasks.text.models.pretrained import BERT, Pretrained
from quintain.tasks.text.tasks import TaskName
from quintain.tasks.text.victims.extractor import Extractor
from quintain.tasks.text.victims.huggingface import CLASSIFIER, TokenReader, seconds_per_character
from quintain.tasks.text.victims.reader import Reader
from quintain.tasks.text.victims.training import Trainable
from quintain.tasks.text.victims.victim import PlanContext


class Bert(Trainable, name="bert"):
    """A pretrained encoder, fine-tuned here as a classifier or an extractor.

    Devlin et al., "BERT: Pre-training of Deep Bidirectional Transformers for Language Understanding" (2019). For
    extraction each character is a token, and a BiLSTM over the mean of the last four layers feeds the task's head.
    """

    default_epochs: ClassVar[dict[TaskName, int]] = {"sentiment": 2, "causal": 14, "emotion-cause": 12}

    model: Pretrained = Pretrained(model=BERT)
    """Its name on the Hub, or `{path: folder}`."""
    tuned_layers: int | None = Field(None, ge=0)
    """Train only this many of the top layers, which is up to three times as fast. By default everything. With 0,
    extraction encodes each training text once, not once an epoch."""
    length: int = Field(256, ge=3)
    """For sentiment, read this many tokens of a text. Extraction reads a longer text in pieces of at most this many."""
    epochs: int | None = Field(None, ge=1)
    """Passes over the training texts. By default 2 for sentiment, 14 for causal and 12 for emotion-cause."""
    batch: int = Field(16, ge=2)
    """Texts per update."""
    rate: Number = Field(5e-5, gt=0)
    """The peak learning rate."""
    head_rate: Number = Field(0.005, gt=0)
    """In extraction, that of the layers above the encoder."""

    def pinned(self) -> "Bert":
        return self.replace(model=self.model.pinned())

    def rate_of(self, weight: str) -> float:
        return self.rate if weight.startswith("model.") else self.head_rate

    def seconds(self, planning: PlanContext) -> float:
        return seconds_per_character(self.model.read("AutoConfig", planning.planner))

    def embeddings(self, planning: PlanContext) -> None:
        return None

    def build(self, context: Context, corpus: Corpus, embeddings: Ref | None) -> Reader:
        tokenizer = self.model.read("AutoTokenizer", context)
        if corpus.task != "sentiment":
            return Extractor(
                self._frozen(self.model.weights("AutoModel", context)), tokenizer, self.length, corpus.task
            )
        classes = len(corpus.read(context).classes)
        model = self.model.weights(CLASSIFIER, context, num_labels=classes, ignore_mismatched_sizes=True)
        return TokenReader(self._frozen(model), tokenizer, self.length)

    def _frozen(self, model: Any) -> Any:
        """The model with all that lies below its `tuned_layers` frozen."""
        if self.tuned_layers is not None:
            layers = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
            model.get_input_embeddings().requires_grad_(False)
            getattr(model.base_model, "embeddings", nn.Identity()).requires_grad_(False)
            layers[: max(0, len(layers) - self.tuned_layers)].requires_grad_(False)
        return model
