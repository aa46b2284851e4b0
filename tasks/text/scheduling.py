"""Adding the steps that attack texts to a plan."""

import dataclasses
from collections.abc import Sequence

from quintain.core.errors import QuintainError
from quintain.core.steps import Needs, Ref
from quintain.tasks.querying.cells import Rows, add_shards, shard_rows
from quintain.tasks.text.attack import Attack
from quintain.tasks.text.chinese.words import is_chinese
from quintain.tasks.text.data.corpus import PartName
from quintain.tasks.text.defense import Defense, Undefended
from quintain.tasks.text.models.language import SentenceModel
from quintain.tasks.text.setting import Setting
from quintain.tasks.text.shard import Shard
from quintain.tasks.text.victims.victim import Deployed

PAIRS = 900
_LONGEST_PAIR = 160
_LARGE_SECONDS = 5e-5


def training_pairs(setting: Setting, attacks: Sequence[Attack], count: int) -> tuple[Ref, ...]:
    """Shards that attack `count` training texts, each with one of the attacks, on the undefended victim."""
    attacks = attacks or [Attack.parse(name) for name in ("whd", "pgas", *["greedy-gradient"] * setting.gradients)]
    documents = setting.planning.contents.parts["train"].values()
    if not documents:
        raise QuintainError("It learns from attacks on training texts, and `data` has none.")
    # Long texts cost the most to attack, and a model of 64-character windows learns no more from them.
    rows = [each.row for each in sorted(documents, key=lambda each: len(each.text) > _LONGEST_PAIR)][:count]
    plain = dataclasses.replace(setting, threat=setting.threat.replace(encoder=None), shard=None)
    return tuple(
        ref
        for index, attack in enumerate(attacks)
        for ref in attack_shards(
            plain,
            attack,
            setting.plain,
            Undefended(),
            "train",
            rows[index :: len(attacks)],
            f"training pairs by {attack.title} on {setting.victim.title}",
        )[1]
    )


def attack_shards(
    setting: Setting,
    attack: Attack,
    target: Deployed,
    defense: Defense,
    part: PartName,
    rows: Sequence[int],
    title: str,
) -> tuple[Attack, tuple[Ref, ...]]:
    """The attack as prepared, and the steps that run it. More rows move no boundary between them."""
    own = setting.of_own(attack.surrogate) if attack.surrogate else setting
    if attack.gradients and not own.gradients:
        cause = f"{own.victim.title} gives none" if own.threat.access == "gradients" else "the threat denies them"
        raise QuintainError(f"{attack.name} needs gradients, but {cause}. Give it a `surrogate`, such as char-cnn.")
    documents = setting.planning.contents.parts[part]
    editable = sum(any(map(is_chinese, documents[row].text)) for row in rows)
    if attack.chinese_only and not setting.files.has_substitutes and 2 * editable < len(rows):
        raise QuintainError(
            f"{attack.name} edits only Chinese, and {len(rows) - editable} of the {len(rows)} texts hold none, so they "
            "would all seem robust. Check `data.text`, or give substitutes for their language under `lexicon`."
        )
    prepared, threat = attack.prepare(own), setting.threat
    queried = own.plain if attack.surrogate else target
    large = queried.seconds > _LARGE_SECONDS
    size = setting.shard or (5 if large and not setting.planning.planner.gpu else 50)

    def shard(rows: Rows) -> tuple[Shard, Needs]:
        step = Shard(
            network=target.network,
            surrogate=queried.network if attack.surrogate else None,
            encoder=threat.encoder and SentenceModel(model=threat.encoder),
            defense=defense,
            attack=prepared,
            threat=threat,
            lexicon=setting.lexicon,
            corpus=setting.planning.corpus,
            part=part,
            rows=rows,
        )
        seconds = sum(len(documents[row].text) for row in step.rows) * queried.seconds * threat.budget / 2
        return step, Needs(seconds=seconds, large=large, resident=prepared.gradients or attack.loads_model)

    return prepared, add_shards(setting.planning.planner, shard_rows(rows, size, size), f"{title}, texts", shard)
