"""`quintain rank`: run a stego campaign's detector on real users, and print its rows."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from quintain.core.errors import QuintainError
from quintain.jobs.cli.options import AsJson, Inline, Sets, connect, overrides_of
from quintain.jobs.output import display

app = typer.Typer()

_ENGINE_COLUMNS = ["campaign", "sample", "outcome", "queries", "distance"]


@app.command()
def rank(
    file: Annotated[Path, typer.Argument(help="A stego campaign file. It says how the detector is trained.")],
    folder: Annotated[Path, typer.Argument(help="It holds a folder of images for each user.")],
    detector: Annotated[str | None, typer.Option(help="One of the file's detectors; by default the first.")] = None,
    sets: Sets = None,
    inline: Inline = False,
    as_json: AsJson = False,
) -> None:
    """Say of each real user whether their images are suspect of steganography, and rank those who can be judged."""
    from quintain.jobs.planning.document import JobFile

    if not folder.is_dir():
        raise QuintainError(f"{folder} is not a folder. Give one that holds a folder of images for each user.")
    overrides = overrides_of(sets, {"suspects.folder": str(folder.absolute()), "suspects.detector": detector})
    content = JobFile.load(file, overrides).content
    if content.get("family") != "stego":
        raise QuintainError(f"{file} is not a campaign of the family `stego`.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    client = connect(inline)
    with display.watching() as watch:
        handle = client.run(file, {**overrides, "name": f"{content['name'][:195]}-rank"}, watch)
    cells = client.cells(handle.id)
    if handle.status()["state"] != "done":
        raise QuintainError(next((cell["error"] for cell in cells if cell["error"]), f"{handle.id} was cancelled."))

    rows = handle.results(samples=True).drop_columns(_ENGINE_COLUMNS).to_pylist()
    (display.as_json if as_json else display.table)(rows)
    users = {each.name for each in folder.iterdir() if each.is_dir() and not each.name.startswith(".")}
    if unranked := sorted(users - {row["user"] for row in rows}):
        display.say(f"Not ranked, since no usable image was read from them: {', '.join(unranked)}.", "yellow")
    for warning in dict.fromkeys(warning for cell in cells for warning in cell["warnings"]):
        display.say(warning, "yellow")
