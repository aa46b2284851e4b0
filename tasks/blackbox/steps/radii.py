"""What a minimum-norm attack's rows say of every radius at once."""

import numpy as np
import pyarrow as pa

from quintain.core import metrics
from quintain.core.summary import Curve, Metric

_POINTS = 100


def by_radius(table: pa.Table) -> tuple[Metric, Curve]:
    """The median of the least distances, and robust accuracy against the radius.

    An image for which no example was found stands at every radius, and is left out of the median.
    """
    table = table.filter(pa.array(table["outcome"].to_numpy() != "error"))
    correct = table["clean_correct"].to_numpy().astype(bool)
    least = np.where(correct, table["distance"].fill_null(np.inf).to_numpy(), 0)
    found = least[correct & np.isfinite(least)]
    radii = np.linspace(0, found.max(), _POINTS + 1) if len(found) else np.empty(0)
    standing = (len(least) - np.searchsorted(np.sort(least), radii, side="right")) / max(1, len(least))
    curve = Curve(name="robust_accuracy_by_radius", x_label="radius", x=radii.tolist(), y=standing.tolist())
    return metrics.median("median_distance", found.tolist(), (0, found.max(initial=0)), "higher"), curve
