"""Install Quintain into a new environment outside the checkout, and follow the README and the tutorial there.

python tests/installed.py            # from a wheel, without extras
python tests/installed.py --git      # from git+file://, which takes the last commit
python tests/installed.py --borrow   # from a wheel, with this environment's libraries; only the README
"""

import argparse
import contextlib
import json
import os
import re
import shlex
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
UNSET = ("QUINTAIN", "MLFLOW", "PYTHON")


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


def blocks(page, *languages):
    """The language and the text of a page's code blocks, in order."""
    return re.findall(rf"```({'|'.join(languages)})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


class User:
    """Someone with the new environment on their path, and an empty folder and workspace."""

    def __init__(self, root, name):
        self.folder = root / name
        self.folder.mkdir()
        own = {"QUINTAIN_HOME": str(self.folder / "home"), "PATH": f"{root / 'env/bin'}:{os.environ['PATH']}"}
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(UNSET)}
        self.options = {"cwd": self.folder, "env": inherited | own, "text": True}

    def run(self, line):
        print(f"$ {line}", file=sys.stderr)
        words = shlex.split(line, comments=True)
        if words == ["quintain", "dashboard"]:
            return self._dashboard(words)
        return subprocess.check_output(words, **self.options)

    def _dashboard(self, words):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with subprocess.Popen([*words, "--port", str(port)], **self.options) as server:
            try:
                return page(f"http://127.0.0.1:{port}/")
            finally:
                server.terminate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run("quintain cluster down")


def follow_the_readme(user):
    [commands] = (text for _, text in blocks("README.md", "sh") if text.startswith("quintain"))
    said = {line.split()[1]: user.run(line) for line in commands.splitlines()}
    assert "The robust accuracy of small-cnn behind sat" in said["run"]
    assert "auto" in said["history"] and "sat-on-digits" in said["dashboard"]
    rows = json.loads(user.run(f"quintain wait {said['submit']} --json"))
    success = {(row["attack"], row["defense"]): row for row in rows if row["metric"] == "success_rate"}
    assert success["square", "sat"]["high"] < success["auto", "sat"]["low"]
    user.run("quintain report sat-on-digits -o report.html")
    assert "worst-case" in (user.folder / "report.html").read_text()


def follow_the_tutorial(user):
    """Its Python is one program, which stops for each shell command as a reader would."""
    steps = [
        text if language == "python" else f"for line in {text.splitlines()}:\n    shell(line)\n"
        for language, text in blocks("docs/tutorial.md", "python", "sh")
    ]
    shell = "import os\ndef shell(line):\n    assert line == 'quintain dashboard' or not os.system(line)\n"
    (user.folder / "tutorial.py").write_text("\n".join([shell, *steps]))
    print(user.run("python tutorial.py"))
    assert "campaign" in user.run("quintain dashboard")


def miss_the_extras(user):
    for family in ("retrieval", "stego", "text"):
        user.run(f"quintain init {family}.yaml --family {family}")
        refused = subprocess.run(["quintain", "plan", f"{family}.yaml"], capture_output=True, **user.options)
        assert f"[{family}]" in refused.stderr, refused.stderr


def use(root, borrow):
    with User(root, "readme") as user:
        assert Path(user.run("python -c 'import quintain.core; print(quintain.core.__file__)'")).is_relative_to(root)
        follow_the_readme(user)
    if not borrow:  # The test suite runs the tutorial too, and a borrowed environment has every extra.
        with User(root, "tutorial") as user:
            follow_the_tutorial(user)
            miss_the_extras(user)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--git", action="store_true")
    parser.add_argument("--borrow", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        install(Path(scratch).resolve(), given.git, given.borrow)
        use(Path(scratch).resolve(), given.borrow)
    print("The installed copy works.", file=sys.stderr)
