"""DiffuAdv, and DiffuSeq, on which it builds."""

from typing import Annotated, ClassVar, cast

from pydantic import Field

from quintain.core.campaign import OneOrMore
from quintain.core.spec import Number
from quintain.core.steps import Context, Needs, Ref
from quintain.tasks.text.attack import Attack
from quintain.tasks.text.diffusion.sampling import Sampler
from quintain.tasks.text.diffusion.training import Generator, LoadedGenerator, Recipe, TrainDenoiser
from quintain.tasks.text.edits import Edits
from quintain.tasks.text.meter import Meter
from quintain.tasks.text.scheduling import PAIRS, training_pairs
from quintain.tasks.text.setting import Setting
from quintain.tasks.text.victims.victim import Victim


class DiffusionAttack(Attack):
    """Trains a denoiser on (original, adversarial) pairs, and samples it until the victim errs."""

    loads_model = chinese_only = True
    conditioned: ClassVar[bool]
    """Whether the denoiser learns from the victim's gradient."""

    teachers: Annotated[tuple[Attack, ...], OneOrMore] = ()
    """The attacks that make the pairs. By default whd, pgas and, given gradients, greedy-gradient."""
    pairs: int = Field(PAIRS, ge=1)
    """Training texts to attack, each with one teacher. The successes become pairs."""
    pairs_from: Victim | None = None
    """Make the pairs on this cheaper victim. Sampling still asks the campaign's."""
    training: Recipe = Recipe()
    """The denoiser's `width`, `layers`, `updates`, `batch` and `rate`."""
    steps: int = Field(8, ge=1, le=1000)
    """Denoising steps per draw, of the 1,000 that the model is trained for."""
    draws: int = Field(8, ge=1)
    """Texts to sample for one original before giving up."""
    generator: Generator | None = Field(None, repr=False)

    @property
    def preparation(self) -> Ref | None:
        return self.generator.weights if self.generator else None

    def copy_share(self) -> float:
        """The share of the training loss that is on original→original."""
        return 0

    def prepare(self, setting: Setting) -> Attack:
        source = setting.of_own(self.pairs_from) if self.pairs_from else setting
        planning, recipe = setting.planning, self.training
        step = TrainDenoiser(
            recipe=recipe,
            copies=self.copy_share(),
            pairs=training_pairs(source, self.teachers, self.pairs),
            network=source.plain.network if self.conditioned and source.gradients else None,
            threat=setting.threat.replace(encoder=None),
            lexicon=setting.lexicon,
            embeddings=planning.embeddings,
            corpus=planning.corpus,
        )
        needs = Needs(seconds=recipe.seconds, resident=True)
        weights = planning.planner.add(step, f"train {self.name}'s denoiser for {source.victim.title}", needs)
        return self.replace(generator=Generator(recipe=recipe, weights=weights, embeddings=step.embeddings))

    def loaded(self, context: Context) -> LoadedGenerator:
        assert self.generator
        return cast(LoadedGenerator, context.load(self.generator))


class DiffuAdv(DiffusionAttack, name="diffuadv"):
    """A diffusion model over character embeddings, sampled with the victim's gradient as guidance.

    基于攻击引导扩散的中文对抗样本生成方法, equations 3 to 7. The paper states
    no architecture, η, λ or rounding. Here the text keeps its length; each position chooses among 16 look-alikes,
    homophones and learnt substitutes; the denoiser predicts the clean embedding, and its gradient input is taken at
    the original. The rounded text is tried at each step where the latest gradient expects it to succeed. So the
    gradient is used in three ways, and a setting turns off each.

    The paper has no `refinements`. After each draw they keep the text with the lowest margin so far, and redraw its
    least useful edits in one step of the denoiser, guided by a regression on the margins in place of the gradient.
    """

    conditioned = True

    guidance: Number = Field(0.3, ge=0)
    """η of equation 6, in units of σ_t, for a gradient of unit RMS. 0 turns off that term alone."""
    gradient_input: bool | None = None
    """Show the denoiser the gradient at the original, as in equation 5. By default, wherever there are gradients."""
    early_queries: bool | None = None
    """Try the rounded text before the last step, which the paper does not. By default likewise."""
    refinements: int = Field(24, ge=0)
    """Variations on the best text so far to try after each draw, at one query each. With 0 no draw knows of another."""
    weight: Number = Field(4, ge=0)
    """λ of equation 7: the weight of the loss on original→adversarial beside that on original→original."""

    @property
    def gradients(self) -> bool:
        return bool(self.guidance or self.gradient_input or self.early_queries)

    def prepare(self, setting: Setting) -> Attack:
        unset = [key for key in ("gradient_input", "early_queries") if getattr(self, key) is None]
        return super().prepare(setting).replace(**dict.fromkeys(unset, setting.gradients))

    def copy_share(self) -> float:
        return 1 / (1 + self.weight)

    def craft(self, meter: Meter, context: Context) -> dict[int, Edits]:
        uses = self.guidance, bool(self.gradient_input), bool(self.early_queries)
        return Sampler(self.loaded(context), self.steps, self.draws, *uses, self.refinements).attack(meter)


class DiffuSeq(DiffusionAttack, name="diffuseq"):
    """A diffusion model from an original to its adversarial form, sampled without the victim.

    Gong et al., "DiffuSeq: Sequence to Sequence Text Generation with Diffusion Models" (2023). It has DiffuAdv's
    small denoiser here: the source is added at each position, not concatenated; the embeddings are frozen; the text
    keeps its length; and rounding chooses among each position's candidates.
    """

    conditioned = False

    snap: bool = False
    """Move each prediction to its likeliest candidate's embedding, the paper's clamping trick. It lowers success."""

    def craft(self, meter: Meter, context: Context) -> dict[int, Edits]:
        return Sampler(self.loaded(context), self.steps, self.draws, snap=self.snap).attack(meter)
