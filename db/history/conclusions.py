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
    change: Json | None
    """The headline behind the defense less that without any, where the campaign has both."""

    @property
    def against_none(self) -> str | None:
        """Whether the defense differs from none. A figure in doubt is never called better."""
        if not self.change:
            return None
        sign = differences.clear_sign(self.change) * (-1 if self.change["better"] == "lower" else 1)
        if sign > 0:
            return "in doubt" if self.verdict.doubts else "better"
        return "in doubt" if sign and self.change["doubted"] else "worse" if sign else "unclear"

    @property
    def sentence(self) -> str:
        lead, clean, roles = self.lead, self.verdict.clean, self.lead.roles
        assert lead.score
        subject = formatting.text(lead.coordinates.get(roles.victim, lead.head["name"]))
        if roles.defense in lead.coordinates:
            subject += f" behind {lead.coordinates[roles.defense]}" if lead.defended else " without a defense"
        metric = formatting.words(lead.head["headline"])
        text = f"The {metric} of {subject} is {formatting.figure(lead.score)} (n = {lead.score['n']:,})"
        if lead.is_worst_case or lead.is_attack:
            text += f" {self.verdict.attacked_by}" if lead.attacker else ""
            setting = ", ".join(filter(None, (lead.threat.replace(" ·", ","), formatting.place(lead.other_conditions))))
            text += f" ({setting})" if setting else ""
            text += f", against {formatting.number(clean['unit'], clean['value'])} unattacked" if clean else ""
        else:
            text += " with no attack"
        if self.change and self.against_none != "in doubt":
            said = "not clearly different from" if self.against_none == "unclear" else f"{self.against_none} than"
            text += f"; that is {said} no defense, at {formatting.figure(self.change, signed=True)}"
        if self.verdict.doubts:
            text += f"{', but' if self.change and self.against_none != 'in doubt' else ';'} the figure is in doubt"
        return f"{text}."


def conclude(database: Database, artifacts: Artifacts, found: Sequence[Verdict]) -> dict[Verdict, Conclusion]:
    """For those of one campaign's verdicts that have a figure."""
    leads = {verdict: lead for verdict in found if (lead := verdict.lead)}

    def place(lead: Record) -> tuple[object, ...]:
        return lead.coordinates.get(lead.roles.victim), lead.own_threat, *lead.conditions.items()

    undefended = {place(lead): verdict for verdict, lead in leads.items() if not lead.defended}
    pairs = {
        each: undefended[place(lead)] for each, lead in leads.items() if lead.defended and place(lead) in undefended
    }
    keys = {leads[verdict].summary_key for pair in pairs.items() for verdict in pair}
    scores = results.scores(database, artifacts, found[0].cells[0].head["id"], keys) if keys else {}

    def change(verdict: Verdict) -> Json:
        a, b = leads[pairs[verdict]], leads[verdict]
        assert a.score and b.score
        own = (scores.get(cell.summary_key, {}).get(b.score["metric"], {}) for cell in (a, b))
        return b.score | differences.between(a.score, b.score, *own) | {"doubted": bool(pairs[verdict].doubts)}

    return {each: Conclusion(each, lead, change(each) if each in pairs else None) for each, lead in leads.items()}
