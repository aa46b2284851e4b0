"""Install Quintain into a new environment outside the checkout, and use it as a new user would.

python tests/installed.py            # from a wheel, without extras
python tests/installed.py --git      # from git+file://, which takes the last commit
python tests/installed.py --borrow   # from a wheel, with this environment's libraries
"""

import argparse
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.error
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def install(folder, from_git, borrow):
    venv.create(folder / "env", with_pip=True)
    pip = [folder / "env/bin/pip", "--quiet", "--disable-pip-version-check"]
    target = f"git+{ROOT.as_uri()}"
    if not from_git:
        # A copy, so that no stale file under build/ can stand in for one that the wheel lacks.
        shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, folder / "source"], check=True)
        shutil.rmtree(folder / "source")
        [target] = folder.glob("*.whl")
    subprocess.run([*pip, "install", *["--no-deps"] * borrow, target], check=True)
    if borrow:  # A folder named in a .pth file has its own .pth files ignored, so the editable install stays out.
        [site] = folder.glob("env/lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))


def page(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(300):
        with contextlib.suppress(ConnectionError, urllib.error.URLError):
            return opener.open(url).read().decode()
        time.sleep(0.2)
    raise TimeoutError(f"{url} does not answer")


def use(folder, borrow):
    inherited = {
        key: value for key, value in os.environ.items() if not key.startswith(("QUINTAIN", "MLFLOW", "PYTHON"))
    }
    options = {"cwd": folder, "env": {**inherited, "QUINTAIN_HOME": str(folder / "home")}, "text": True}
    command = folder / "env/bin/quintain"

    def quintain(*words):
        return subprocess.check_output([command, *words], **options)

    where = [folder / "env/bin/python", "-c", "import quintain.core; print(quintain.core.__file__)"]
    assert Path(subprocess.check_output(where, **options).strip()).is_relative_to(folder)
    quintain("db", "upgrade")
    quintain("init")
    rows = json.loads(quintain("run", "campaign.yaml", "--json"))
    success = {(row["attack"], row["defense"]): row for row in rows if row["metric"] == "success_rate"}
    assert success["square", "sat"]["high"] < success["auto", "sat"]["low"]
    quintain("report", rows[0]["campaign"], "-o", "report.html")
    assert "worst-case" in (folder / "report.html").read_text()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([command, "dashboard", "--port", str(port)], **options) as server:
        try:
            assert "sat-on-digits" in page(f"http://127.0.0.1:{port}/")
        finally:
            server.terminate()

    for family in () if borrow else ("retrieval", "stego", "text"):
        quintain("init", f"{family}.yaml", "--family", family)
        refused = subprocess.run([command, "plan", f"{family}.yaml"], capture_output=True, **options)
        assert f"[{family}]" in refused.stderr, refused.stderr


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--git", action="store_true")
    parser.add_argument("--borrow", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        install(Path(scratch).resolve(), given.git, given.borrow)
        use(Path(scratch).resolve(), given.borrow)
    print("The installed copy works.", file=sys.stderr)
