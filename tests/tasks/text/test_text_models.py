"""Victims, the diffusion model and the language models, without the engine."""

import numpy as np
import pytest
import torch

from quintain.tasks.text.attack import Answer
from quintain.tasks.text.attacks.controls import RandomSubstitution
from quintain.tasks.text.attacks.cwa import WordAttacker
from quintain.tasks.text.attacks.diffuadv import DiffuAdv
from quintain.tasks.text.attacks.ga import Genetic
from quintain.tasks.text.candidates import blend_of, candidate_codes
from quintain.tasks.text.defense import Preprocessor
from quintain.tasks.text.defenses.normalise import Normalise
from quintain.tasks.text.diffusion import process
from quintain.tasks.text.diffusion.denoiser import Conditioning, Denoiser, embedder
from quintain.tasks.text.diffusion.refinement import Refiner
from quintain.tasks.text.diffusion.sampling import Sampler
from quintain.tasks.text.diffusion.training import denoising_loss
from quintain.tasks.text.meter import Meter
from quintain.tasks.text.models.embeddings import character_vectors
from quintain.tasks.text.models.language import ALPHABET, Trigrams
from quintain.tasks.text.setting import Setting
from quintain.tasks.text.system import System
from quintain.tasks.text.tasks import TASKS
from quintain.tasks.text.threat import Threat
from quintain.tasks.text.victims.reader import Blend
from quintain.tasks.text.victims.victim import PlanContext, Victim


def system_of(sandbox, name, task, epochs=1):
    victim, planning = Victim.parse({"name": name, "epochs": epochs}), PlanContext(sandbox, sandbox.corpus(task), None)
    setting = Setting(planning, sandbox.files, sandbox.compiled, Threat(budget=60), victim)
    documents = list(planning.contents.parts["test"].values())[:12]
    return System(sandbox, setting.plain.network, TASKS[task], Preprocessor()), documents, setting


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", ["char-cnn", "bilstm", "transformer", "mean-embedding"])
def test_a_victim_ignores_padding_and_its_gradient_is_that_of_its_margin(sandbox, name, task):
    system, documents, _ = system_of(sandbox, name, task)
    text, longer = documents[0].text, documents[1].text + "\n房间"
    with torch.no_grad():
        reader = sandbox.load(system.network).reader
        alone, padded = reader([text]), reader([text, longer + text])
    assert len(alone) == TASKS[task].choices(text) and torch.allclose(alone, padded[: len(alone)], atol=1e-4)

    blend = blend_of(candidate_codes(sandbox.sample(text)))
    (gain,), (margin,) = system.gains(documents[:1], [blend])
    assert margin == pytest.approx(system.grade(documents[:1], [()])[0][0], abs=1e-4)
    step = 1e-3 * gain / gain.norm()
    (moved,) = system.gains(documents[:1], [Blend(blend.codes, blend.weights + step)])[1]
    assert margin - moved == pytest.approx(float((gain * step).sum()), rel=0.2)


def test_the_posterior_leads_to_the_forward_marginal():
    torch.manual_seed(0)
    clean, t, s = torch.full((200_000,), 2.0), torch.tensor(800.0), torch.tensor(300.0)
    mean, sigma = process.posterior(process.noised(clean, t, torch.randn_like(clean)), clean, t, s)
    z, kept = mean + sigma * torch.randn_like(clean), float(process.signal(s))
    assert (float(z.mean()), float(z.var())) == pytest.approx((2 * kept**0.5, 1 - kept), abs=0.01)


@pytest.fixture
def conditioning(sandbox):
    torch.manual_seed(0)
    return Conditioning.of(candidate_codes(sandbox.sample("房间干净")), None).embedded(
        embedder(character_vectors(sandbox, None), "cpu")
    )


def test_rounding_a_clean_embedding_returns_its_character(conditioning):
    slots = (torch.rand(conditioning.allowed.shape) + conditioning.allowed).argmax(dim=2)
    clean = conditioning.mixed(torch.nn.functional.one_hot(slots, 16).float())
    assert slots.any() and Denoiser(16, 1)(clean, torch.tensor(1.0), conditioning).argmax(dim=2).equal(slots)


def test_with_no_weight_on_them_the_adversarial_targets_give_no_gradient(conditioning):
    denoiser, edited = Denoiser(16, 1), conditioning.allowed[..., 2] * 2

    def gradient(slots, weight):
        torch.manual_seed(0)
        return torch.autograd.grad(
            denoising_loss(denoiser, conditioning, slots, DiffuAdv(weight=weight).copy_share()), denoiser.prior
        )[0]

    assert gradient(edited, 0).equal(gradient(0 * edited, 0)) and not gradient(edited, 1e6).equal(
        gradient(0 * edited, 1e6)
    )


class Spy(Meter):
    """Records the soft margins, and lets no sample finish."""

    def gradient(self, owners, blends):
        gains, margins = super().gradient(owners, blends)
        self.margins = [*getattr(self, "margins", []), margins]
        return gains, margins + 1e6

    def ask(self, owners, candidates):
        self.asked = [*getattr(self, "asked", []), *candidates]
        margins, fooled = super().ask(owners, candidates)
        self.answers = [*getattr(self, "answers", []), *zip(owners, margins, candidates, strict=True)]
        return margins, fooled


@pytest.fixture
def draw(sandbox):
    system, documents, setting = system_of(sandbox, "char-cnn", "sentiment", 6)
    recipe = {"updates": 30, "width": 16, "layers": 1, "batch": 8}
    generator = sandbox.load(DiffuAdv(pairs=40, teachers="whd", training=recipe).prepare(setting).generator)

    def run(guidance, uses=True, refinements=0):
        meter = Spy(system, [sandbox.sample(each.text, each.gold) for each in documents], 100, uses)
        Sampler(generator, 4, 1, guidance, uses, uses, refinements).attack(meter)
        return meter

    return run


@pytest.mark.slow
def test_a_guided_step_lowers_the_soft_margin(draw):
    idle, guided = draw(1e-9).margins, draw(0.1).margins
    assert np.array_equal(idle[1], guided[1]) and guided[2].mean() < idle[2].mean() - 0.1


def test_no_guidance_changes_nothing_but_equation_6(draw):
    vanishing, off, blind = draw(1e-9), draw(0), draw(0, uses=False)
    assert off.asked == vanishing.asked != [] and np.array_equal(off.gradient_calls, vanishing.gradient_calls)
    assert blind.asked and off.gradient_calls.all() and not blind.gradient_calls.any()


def test_a_refinement_is_one_new_query_that_keeps_part_of_the_best_text_so_far(draw):
    plain, refined = draw(0.3), draw(0.3, refinements=10)
    assert refined.answers[: len(plain.answers)] == plain.answers and len(refined.found) > len(plain.found)
    assert np.array_equal(refined.gradient_calls, plain.gradient_calls) and max(refined.queries - plain.queries) <= 10
    for at, (owner, _, edits) in enumerate(refined.answers[len(plain.answers) :], len(plain.answers)):
        earlier = {each: margin for other, margin, each in refined.answers[:at] if other == owner}
        best = min(earlier, key=earlier.get, default=())
        assert edits not in earlier and len({*best} & {*edits}) >= len(best) // 2


def test_refinement_finds_the_edits_that_matter_from_margins_alone(sandbox):
    """Four of 29 characters matter, the cap is four, and the prior knows nothing. A blind draw is right once in 10⁴."""
    sample = sandbox.sample("这家酒店的房间和早餐都很干净，前台的态度也热情，位置在商场")
    codes, matter = candidate_codes(sample), {2, 6, 16, 25}
    refiner, best = Refiner(sample, codes), set()
    for _ in range(100):
        edits = refiner.propose(np.zeros(codes.shape))
        assert edits and not sample.rule.objection(edits)
        hit = {at for at, _, _ in edits} & matter
        refiner.record(edits, 4 - len(hit))
        best = max(best, hit, key=len)
    assert best == matter == set(np.argsort(-refiner.gains().mean(axis=1))[:4].tolist())


def test_the_random_control_may_call_as_often_as_diffuadv():
    attack = DiffuAdv()
    assert RandomSubstitution().draws == 1 + attack.draws * (2 * attack.steps + 1 + attack.refinements)


def test_the_genetic_search_climbs(sandbox):
    sample = sandbox.sample("这家酒店的房间和早餐都很干净，前台的态度也热情，位置就在商场附近" * 2)
    search, means = Genetic().search(sample, 500), []
    block = next(search)
    for _ in range(6):
        assert not any(map(sample.rule.objection, block))
        margins = -np.array([len(edits) for edits in block], float)
        means.append(margins.mean())
        block = search.send(Answer(margins, margins > 0, 500))
    assert means[0] == -1 and means[-1] < -3


def test_cwa_has_all_five_kinds_of_edit(sandbox):
    found = set(WordAttacker().propose(sandbox.sample("房间"), (0, 2)))
    assert {(0, 2, "客房"), (0, 2, "间房"), (1, 2, "間"), (0, 1, "fang"), (1, 1, "*")} <= found


def test_normalising_mends_only_what_makes_no_sense(sandbox):
    clean = Normalise().preprocessor(sandbox, sandbox.corpus("sentiment"), sandbox.lexicon)
    assert clean("房問很千净，方\uf965") == "房問很干净，方便".translate({ord("問"): "间"})
    assert clean("早餐很差，朋友也来了") == "早餐很差，朋友也来了"


def test_trigrams():
    assert np.exp(-Trigrams([])(["房间很好"])[0] / 4) == pytest.approx(ALPHABET)
    model = Trigrams(["房间很好", "房间很大", "很好"])
    following = {each: np.exp(np.subtract(*model(["房间很" + each, "房间很"]))) for each in "房间很好大鑫"}
    unseen = following.pop("鑫")
    assert sum(following.values()) + unseen * (ALPHABET - 5) == pytest.approx(1)
    assert following["好"] > following["大"] > following["房"] > unseen
