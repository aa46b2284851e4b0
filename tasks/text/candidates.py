"""The characters that may stand at each position, from which DiffuAdv, DiffuSeq and the controls choose."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.nn import functional

from quintain.core.steps import Array
from quintain.tasks.text.chinese.lexicon import Lexicon
from quintain.tasks.text.edits import Edits, codes_of
from quintain.tasks.text.palette import HOMOPHONES
from quintain.tasks.text.sample import Sample
from quintain.tasks.text.victims.reader import Blend

SLOTS = 16


@functools.lru_cache(maxsize=2**14)
def _slots(lexicon: Lexicon, character: str) -> str:
    """The character, its compatibility twin, homophones, then look-alikes. An empty slot repeats the character."""
    sounds = lexicon.homophones.get(character, "")[:HOMOPHONES]
    shapes = lexicon.traditional.get(character, "") + lexicon.lookalikes.get(character, "")
    slots = character + lexicon.twins.get(character, character) + sounds.ljust(HOMOPHONES, character)
    return (slots + "".join(each for each in shapes if each not in slots)).ljust(SLOTS, character)[:SLOTS]


def candidate_codes(sample: Sample, learnt: Mapping[str, str] | None = None) -> Array:
    """(L, SLOTS) code points, each valid as the only edit. `learnt` substitutes take the last slots."""
    rows = []
    for at, own in enumerate(sample.text):
        slots = _slots(sample.lexicon, own)
        allowed = sample.rule.substitutes(at, slots.replace(own, ""))
        if learnt and own in learnt:
            options = ((at, at + 1, new) for new in learnt[own] if new not in slots)
            extra = "".join(edits[0][2] for edits in sample.rule.extensions((), options))
            slots, allowed = slots[: SLOTS - len(extra)] + extra, allowed + extra
        rows += [each if each in allowed else own for each in slots]
    return codes_of("".join(rows)).reshape(-1, SLOTS)


def blend_of(codes: Array, slots: Array | None = None) -> Blend:
    """The blend that is wholly the given slot of each position; by default, the original text."""
    chosen = torch.zeros(len(codes), dtype=torch.int64) if slots is None else torch.from_numpy(slots)
    return Blend(codes, functional.one_hot(chosen, SLOTS).float())


def first_valid(sample: Sample, codes: Array, positions: Sequence[int], slots: Array) -> Edits:
    """Substitutions at as many of the positions, in their order of preference, as the rule allows together."""
    rule = sample.rule
    wanted = [(at, at + 1, chr(codes[at, slots[at]])) for at in positions]
    edits = tuple(sorted(wanted[: rule.cap]))
    if not rule.objection(edits):
        return edits
    edits = ()
    for edit in wanted[: 2 * rule.cap]:
        edits = next(rule.extensions(edits, [edit]), edits)
    return edits


def substitutes(codes: Array) -> Array:
    """Which slots hold another character than the original."""
    return np.not_equal(codes, codes[:, :1])
