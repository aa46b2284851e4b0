"""A campaign's verdicts, each set against no defense and said in one plain sentence."""

from collections.abc import Sequence
from dataclasses import dataclass

from quintain.core.work import Json
from quintain.db import results
from quintain.db.artifacts import Artifacts
from quintain.db.database import Database
from quintain.db.history import differences, formatting
from quintain.db.history.records import Record
from quintain.db.history.verdicts import Verdict


@dataclass
class Conclusion:
    verdict: Verdict
    lead: Record
    change: Json | None = None
    """The headline behind the defense less that without any, where the campaign has both."""
    none_in_doubt: bool = False
    rests_on: Sequence[str] = ()
    """The attacks in doubt without which a gain over no defense is not clear."""

    @property
    def against_none(self) -> str | None:
        """Whether the defense differs from none. A figure in doubt is never called better."""
        if not self.change:
            return None
        sign = differences.clear_sign(self.change) * (-1 if self.change["better"] == "lower" else 1)
        if sign > 0:
            return "in doubt" if self.verdict.doubts or self.rests_on else "better"
        return "in doubt" if sign and self.none_in_doubt else "worse" if sign else "unclear"

    @property
    def sentence(self) -> str:
        lead, roles = self.lead, self.lead.roles
        assert lead.score
        subject = formatting.text(lead.coordinates.get(roles.victim, lead.head["name"]))
        if roles.defense in lead.coordinates:
            subject += f" behind {lead.coordinates[roles.defense]}" if lead.defended else " without a defense"
        metric = formatting.words(lead.head["headline"])
        text = f"The {metric} of {subject} is {formatting.figure(lead.score)} (n = {lead.score['n']:,})"
        text += self._circumstances + self._comparison
        if self.verdict.doubts:
            text += f"{', but' if self._comparison else ';'} the figure is in doubt"
        return f"{text}."

    @property
    def _circumstances(self) -> str:
        lead, clean = self.lead, self.verdict.clean
        if not (lead.is_worst_case or lead.is_attack):
            return " with no attack"
        text = " in a control" if lead.is_control else f" {self.verdict.attacked_by}" if lead.attacker else ""
        if setting := " · ".join(filter(None, (lead.threat, formatting.place(lead.other_conditions)))):
            text += f" ({setting.replace(' ·', ',')})"
        if lead.is_control:
            return f"{text}, where the attacker does nothing"
        return text + (f", against {formatting.number(clean['unit'], clean['value'])} unattacked" if clean else "")

    @property
    def _comparison(self) -> str:
        if not self.change:
            return ""
        change = formatting.figure(self.change, signed=True)
        if self.against_none != "in doubt":
            said = "not clearly different from" if self.against_none == "unclear" else f"{self.against_none} than"
            return f"; that is {said} no defense, at {change}"
        if self.rests_on and not self.verdict.doubts:
            cause = f"{' and '.join(self.rests_on)}, which {'are' if self.rests_on[1:] else 'is'} in doubt"
            return f"; that is not shown to be better than no defense, since the gain of {change} rests on {cause}"
        return ""


def conclude(database: Database, artifacts: Artifacts, found: Sequence[Verdict]) -> dict[Verdict, Conclusion]:
    """For those of one campaign's verdicts that have a figure."""
    leads = {verdict: lead for verdict in found if (lead := verdict.lead)}

    def place(lead: Record) -> tuple[object, ...]:
        return lead.coordinates.get(lead.roles.victim), lead.own_threat, *lead.conditions.items()

    undefended = {place(lead): verdict for verdict, lead in leads.items() if not lead.defended}
    pairs = {
        each: undefended[place(lead)] for each, lead in leads.items() if lead.defended and place(lead) in undefended
    }
    keys = {cell.summary_key for defended, bare in pairs.items() for cell in (leads[defended], *bare.cells)}
    scores = results.scores(database, artifacts, found[0].cells[0].head["id"], keys) if keys else {}

    def compared(verdict: Verdict, bare: Verdict) -> Conclusion:
        a, b = leads[bare], leads[verdict]
        assert a.score and b.score
        before, after = (scores.get(cell.summary_key, {}).get(b.score["metric"], {}) for cell in (a, b))
        change = b.score | differences.between(a.score, b.score, before, after)
        rests_on = differences.gain_rests_on(bare, verdict, scores, after) if b.merit > a.merit else ()
        return Conclusion(verdict, b, change, bool(bare.doubts), rests_on)

    return {
        each: compared(each, pairs[each]) if each in pairs else Conclusion(each, lead) for each, lead in leads.items()
    }
