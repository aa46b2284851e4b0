"""The contract of a text defense."""

from typing import ClassVar

from quintain.core.spec import Entry
from quintain.core.steps import Context
from quintain.tasks.text.chinese.lexicon import Lexicon
from quintain.tasks.text.data.corpus import Corpus
from quintain.tasks.text.setting import Setting
from quintain.tasks.text.victims.victim import Deployed


class Preprocessor:
    """Rewrites a text before the victim reads it, one character for one, so that offsets still hold."""

    def __call__(self, text: str) -> str:
        return text

    def singly(self, characters: str) -> str:
        """What it makes of each character out of context. A gradient attack sees the preprocessor as this."""
        return characters


class Defense(Entry):
    kind = "text-defense"
    in_gradient: ClassVar[bool] = False
    """Whether a gradient attack takes it into account, which marks that attack's cell adaptive."""

    def deploy(self, setting: Setting) -> tuple[Deployed, "Defense"]:
        """The model to attack, and the defense whose preprocessor stands before it."""
        return setting.plain, self

    def preprocessor(self, context: Context, corpus: Corpus, lexicon: Lexicon) -> Preprocessor:
        return Preprocessor()


class Undefended(Defense, name="none"):
    """The victim as it is."""
