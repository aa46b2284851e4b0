"""What travels with a campaign from the client that submitted it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Submission:
    """One submission of a campaign, or of a search with all its trials."""

    id: str = ""
    """A local cluster keeps the submitter's environment under it."""
    fresh: bool = False
    """It takes no result and no loaded model from any other."""
    installed: dict[str, str] = field(default_factory=dict)
    """A digest of each installed plug-in, as the planner had it."""
