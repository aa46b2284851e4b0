"""The campaign files of docs/remote.md, made small."""

import re
from pathlib import Path

from quintain.jobs.planning.document import read_yaml


def jobs_on(victim, toy):
    blocks = re.findall(r"```yaml\n(.*?)```", (Path(__file__).parents[1] / "docs/remote.md").read_text(), re.S)
    assert max(block.count("\n") for block in blocks) <= 10
    jobs = [job for block in blocks if (job := read_yaml(block, "remote.md"))["victims"][0]["name"] == victim]
    for job in jobs:
        job["data"] = {"test": str(toy / "test.parquet"), "limit": 8}
        job["threat"]["budget"] = 20
    return jobs
