"""Files that are small, and vast or unusable once read, are refused at once."""

import contextlib
import resource
import signal
import subprocess
import sys

import psutil
import pytest
from PIL import Image

from quintain.core.errors import QuintainError

MERGES = "a0: &a0 {k: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(12))
ALIASES = f"a: &a {'x' * 500_000}\ntags: [{'*a, ' * 20_000}]"
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
from quintain.core.errors import QuintainError
from quintain.jobs.planning.document import JobFile
try:
    JobFile.load(sys.argv[1])
except QuintainError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MERGES, "more than 100,000 values"),
        (ALIASES, "more than 4,194,304 characters"),
        ("a: &a [*a]", "more than 32 levels"),
        ('tags: ["a\\0b"]', "the character '\\x00' in 'a\\x00b'"),
        ('data: {test: "images\\0"}', "the character '\\x00' in 'images\\x00'"),
        ('data: {test: "\\ud800"}', "the character '\\ud800'"),
        ("a: 1\n[[b], {c: d}]: 2", "line 2 is not valid YAML: a key is a list"),
    ],
    ids=["merges", "aliases", "loop", "nul", "nul-in-path", "surrogate", "list-key"],
)
def test_a_campaign_file_under_caps_on_memory_and_time(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    done = subprocess.run([sys.executable, "-c", CAPPED, tmp_path / "a.yaml"], capture_output=True, text=True)
    assert message in done.stdout, done.stderr


@contextlib.contextmanager
def capped(memory=2**29, cpu_seconds=10):
    """Limits on what this process takes from now on, for code that needs torch, whose import would pass them."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"It took more than {cpu_seconds} CPU s."))
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + memory, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGPROF, handler)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the size of the data segment")
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("side", "message"), [(13_000, "more than 134,217,728 pixels"), (4_200, "Set `data.size`")])
def test_a_vast_image_under_caps_on_memory_and_time(client, campaign, tmp_path, side, message):
    for label in "01":
        (tmp_path / label).mkdir()
        Image.new("1", (side, side)).save(tmp_path / label / "a.png")
    client.plan(campaign())
    with capped(), pytest.raises(QuintainError, match=message):
        client.plan(campaign(data={"test": str(tmp_path)}))
