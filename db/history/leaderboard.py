"""Defenders ranked across campaigns, like with like."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from quintain.core.campaign import NOTHING
from quintain.core.doubts import NO_ADAPTIVE_ATTACK
from quintain.core.work import Json
from quintain.db.history import formatting
from quintain.db.history.records import Record
from quintain.db.history.verdicts import Verdict, differing_keys, identity, tested_on, verdicts


class Standing:
    """One defender's lowest figure in any campaign."""

    def __init__(self, found: list[tuple[Verdict, Record]]) -> None:
        """From each of its verdicts, with that verdict's lead."""
        self.verdict, self.lead = min(found, key=lambda pair: pair[1].merit)
        self.campaigns = {lead.head["id"] for _, lead in found}
        self.attacks = [cell for verdict, _ in found for cell in verdict.attacks if cell.score]
        adapted = any(NO_ADAPTIVE_ATTACK not in verdict.doubts for verdict, _ in found)
        self.doubts = [doubt for doubt in self.verdict.doubts if not (adapted and doubt == NO_ADAPTIVE_ATTACK)]
        self.missed: list[Record] = []
        """The attacks that it must still meet to be ranked."""
        self.rank: int | None = None
        """Ties share one. It has none if it is in doubt, or has missed an attack."""

    def has_met(self, attack: Record) -> bool:
        """The same method with the same settings, but for those that adapt it to a defense."""
        wanted = _settings(attack)
        return any(
            own == wanted or (own["name"] == wanted["name"] and "adaptive" in (cell.knowledge, attack.knowledge))
            for cell in self.attacks
            for own in [_settings(cell)]
        )


@dataclass
class Board:
    """Defenders that met the same test data and threat."""

    family: str
    headline: str
    protocol: Json
    conditions: Json
    """The part of the protocol that is among the cells' coordinates."""
    standings: list[Standing]
    """The ranked ones, best first, and then the others."""
    attacks: list[Record]
    """What every ranked defender has met."""
    distinction: str = ""
    """The settings in which it differs from other boards that would have the same title."""

    @property
    def title(self) -> str:
        top = self.standings[0].lead
        conditions = formatting.place({key: own for key, own in self.conditions.items() if key in top.other_conditions})
        return " · ".join(filter(None, (top.data, self.protocol.get("task"), top.threat, conditions, self.distinction)))


def leaderboard(found: Iterable[Record]) -> list[Board]:
    """The most recently used board first."""
    boards: dict[Hashable, tuple[Json, Json, dict[Hashable, list[tuple[Verdict, Record]]]]] = {}
    for verdict in verdicts(found):
        lead = verdict.lead
        if lead is None or lead.attacker == NOTHING or lead.is_control:
            continue
        head, threat = lead.head, lead.params.get("threat") or {}
        # A swept setting is the defender's own affair, unless it is part of the protocol already.
        conditions = {
            key: value
            for key, value in lead.conditions.items()
            if key not in threat and key.partition(".")[0] not in head["settings"]
        }
        protocol = tested_on(lead) | conditions
        key = (head["family"], head["headline"], frozenset(protocol.items()))
        defenders = boards.setdefault(key, (protocol, conditions, {}))[2]
        defenders.setdefault(frozenset(identity(lead).items()), []).append((verdict, lead))
    made = [
        _board(protocol, conditions, [*map(Standing, each.values())]) for protocol, conditions, each in boards.values()
    ]
    _tell_apart(made)
    return made


def _tell_apart(boards: list[Board]) -> None:
    alike = defaultdict(list)
    for board in boards:
        alike[board.family, board.title].append(board)
    for group in alike.values():
        differing = differing_keys([board.protocol for board in group])
        for board in group:
            board.distinction = formatting.place({key: own for key, own in board.protocol.items() if key in differing})


def _board(protocol: Json, conditions: Json, standings: list[Standing]) -> Board:
    standings.sort(key=lambda each: -each.lead.merit)
    sound = [each for each in standings if not each.doubts]
    required = _required(sound)
    for standing in standings:
        standing.missed = [attack for attack in required if not standing.has_met(attack)]
    places: dict[float, int] = {}
    for place, standing in enumerate((each for each in sound if not each.missed), 1):
        standing.rank = places.setdefault(standing.lead.merit, place)
    standings.sort(key=lambda each: each.rank is None)
    head = standings[0].lead.head
    return Board(head["family"], head["headline"], protocol, conditions, standings, required)


def _required(sound: list[Standing]) -> list[Record]:
    """The attack behind the lowest figure, and each that beat another method, as long as some defender has met all."""
    required: list[Record] = []
    for standing in reversed(sound):
        strongest = min(standing.attacks, key=lambda cell: cell.merit, default=None)
        if strongest is None or any(_settings(strongest)["name"] == _settings(each)["name"] for each in required):
            continue
        contested = len({_settings(cell)["name"] for cell in standing.attacks}) > 1
        if not required or (contested and any(all(map(each.has_met, [*required, strongest])) for each in sound)):
            required.append(strongest)
    return required


def _settings(attack: Record) -> Json:
    return attack.params.get(attack.roles.attack) or {"name": attack.attacker}
