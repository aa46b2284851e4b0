"""Each attack's success against each defense, with the mean over all attacks and over those that read scores.

    quintain results CAMPAIGN control.parquet --samples
    python examples/sat/means.py control.parquet [MORE ...]

A mean's 95% interval resamples the images, which all attacks share. It leaves out the luck of training.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from scipy import stats

from quintain.core.metrics import rate

LABEL_ONLY = ("hopskipjump", "rays")
Outcomes = dict[int, bool]
"""Whether each correctly classified image was broken."""


def read(files: list[Path]) -> dict[str, dict[str, Outcomes]]:
    """By defense, then by attack."""
    found: dict[str, dict[str, Outcomes]] = defaultdict(lambda: defaultdict(dict))
    for row in (row for file in files for row in pq.read_table(file).to_pylist()):
        if row["outcome"] in ("success", "failure"):
            outcomes = found[row["defense"]][row["attack"]]
            broken = row["outcome"] == "success"
            if outcomes.setdefault(row["sample"], broken) != broken:
                raise SystemExit(
                    f"{row['attack']} against {row['defense']} has two results. Give files of one setting."
                )
    return found


def success(outcomes: Outcomes) -> str:
    found = rate("success_rate", sum(outcomes.values()), len(outcomes))
    return f"{100 * found.value:.0f} ({100 * found.low:.0f}–{100 * found.high:.0f})"


def mean(attacks: list[Outcomes]) -> str:
    """Over the images on which every attack finished."""
    images = sorted(set.intersection(*map(set, attacks)))
    shares = 100 * np.mean([[outcomes[image] for image in images] for outcomes in attacks], axis=0)
    low, high = stats.bootstrap([shares], np.mean, method="percentile", rng=0).confidence_interval
    return f"**{shares.mean():.1f}** ({low:.0f}–{high:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="per-sample rows, of one victim and one data set")
    results = read(parser.parse_args().files)
    attacks = list(dict.fromkeys(attack for own in results.values() for attack in own))
    if missing := [
        f"{name} against {defense}" for defense, own in results.items() for name in attacks if not own[name]
    ]:
        raise SystemExit(f"There is no result for {', '.join(missing)}, so the means could not be compared.")
    reading = [name for name in attacks if not name.startswith(LABEL_ONLY)]
    rows = [["Attack", *results], ["---"] * (1 + len(results))]
    rows += [[name, *(success(own[name]) for own in results.values())] for name in attacks]
    for title, names in ((f"Mean of all {len(attacks)}", attacks), (f"Mean of the {len(reading)} on scores", reading)):
        if names:
            rows.append([title, *(mean([own[name] for name in names]) for own in results.values())])
    print(*("| " + " | ".join(row) + " |" for row in rows), sep="\n")


if __name__ == "__main__":
    main()
