"""Characters that look alike, found by a convolutional autoencoder of a font's glyphs as in CWordCheater."""

import functools
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn
from torch.nn import functional

from quintain.core.errors import QuintainError
from quintain.core.files import Files
from quintain.core.steps import Context, Output, Step
from quintain.tasks.nn.fitting import Stateful, descend, fit, shuffled
from quintain.tasks.nn.seeding import seeded

NEIGHBOURS = 10
_SIDE, _CODE, _EPOCHS = 32, 64, 6
_LEAST_COSINE = 0.65


@functools.cache
def common_characters() -> str:
    """The 6,763 characters of GB 2312, the commoner 3,755 first."""
    cells = (bytes([row, cell]) for row in range(0xB0, 0xF8) for cell in range(0xA1, 0xFF))
    return "".join(cell.decode("gb2312", "ignore") for cell in cells)


def _simplified_face(path: Path) -> ImageFont.FreeTypeFont:
    """A collection has a face for each region, and they draw one character differently."""
    faces = []
    for index in range(16):
        try:
            faces.append(ImageFont.truetype(path, _SIDE - 2, index, layout_engine=ImageFont.Layout.BASIC))
        except OSError:
            break
    if not faces:
        raise QuintainError(f"{path.name} is not a font.")
    return next((face for face in faces if "SC" in str(face.getname()[0]).split()), faces[0])


def render(path: Path, characters: str) -> tuple[str, Tensor]:
    """The characters that the font has, and their (N, 1, 32, 32) glyphs."""
    face = _simplified_face(path)

    def draw(character: str) -> bytes:
        image = Image.new("L", (_SIDE, _SIDE))
        ImageDraw.Draw(image).text((_SIDE / 2, _SIDE / 2), character, 255, face, "mm")
        return image.tobytes()

    missing = draw("\U0010ffff")
    glyphs = {character: glyph for character in characters if (glyph := draw(character)) != missing}
    if len(glyphs) <= NEIGHBOURS:
        raise QuintainError(f"{path.name} has no Chinese characters.")
    pixels = np.frombuffer(b"".join(glyphs.values()), np.uint8).reshape(-1, 1, _SIDE, _SIDE)
    return "".join(glyphs), torch.from_numpy(pixels / np.float32(255))


class Glyphs(Step, name="text.glyphs"):
    font: Files
    characters: str | None = None
    """By default GB 2312."""

    def run(self, context: Context) -> Output:
        characters, glyphs = render(context.fetch(self.font), self.characters or common_characters())
        glyphs = glyphs.to(context.device)
        with seeded(0):
            encoder = nn.Sequential(
                *(nn.Conv2d(1, 16, 4, 2, 1), nn.ELU(), nn.Conv2d(16, 16, 4, 2, 1), nn.ELU()),
                *(nn.Flatten(), nn.Linear(16 * 8 * 8, _CODE)),
            )
            decoder = nn.Sequential(
                *(nn.Linear(_CODE, 16 * 8 * 8), nn.ELU(), nn.Unflatten(1, (16, 8, 8))),
                *(nn.Conv2d(16, 16, 3, padding=1), nn.PixelShuffle(4)),
            )
        model = nn.Sequential(encoder, decoder).to(context.device)
        optimiser = torch.optim.Adam(model.parameters(), 0.002, fused=True)
        centred = glyphs - glyphs.mean(dim=0)

        def update(rows: Tensor) -> Tensor:
            return descend(functional.mse_loss(model(centred[rows]), centred[rows]), optimiser)

        parts: dict[str, Stateful] = {"model": model, "optimiser": optimiser}
        fit(context, parts, _EPOCHS, 0, lambda _: shuffled(len(glyphs), 64), update)
        with torch.no_grad():
            codes = torch.cat([encoder(batch) for batch in centred.split(256)])
        codes = functional.normalize(codes - codes.mean(dim=0), dim=1)
        cosines, nearest = (codes @ codes.T).fill_diagonal_(-1).topk(NEIGHBOURS)
        alike = {
            character: "".join(characters[at] for at, cosine in zip(*row, strict=True) if cosine >= _LEAST_COSINE)
            for character, *row in zip(characters, nearest.tolist(), cosines.tolist(), strict=True)
        }
        return {"lookalikes": json.dumps(alike, ensure_ascii=False).encode()}
