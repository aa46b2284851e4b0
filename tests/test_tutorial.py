import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from quintain import Client

ROOT = Path(__file__).parents[1]


@pytest.mark.cluster
def test_the_tutorial_runs_as_written(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    (tmp_path / "tutorial.py").write_text("\n".join(blocks))
    client = Client(home=tmp_path / "home")
    try:
        environment = {**os.environ, "QUINTAIN_HOME": str(tmp_path / "home")}
        subprocess.run([sys.executable, "tutorial.py"], cwd=tmp_path, env=environment, check=True)
    finally:
        client.cluster.down()
    assert {"rounded", "rnd"} <= set(client.history()["defense"].to_pylist())


def test_every_link_of_the_manual_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
