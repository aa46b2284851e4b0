"""Write scikit-learn's 8×8 handwritten digits (Alpaydin and Kaynak, UCI) as Parquet, for the demo."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from sklearn.datasets import load_digits


def write(folder: Path) -> None:
    pixels, labels = load_digits(return_X_y=True)
    images = []
    for row in pixels:
        buffer = io.BytesIO()
        Image.fromarray(np.uint8(row.reshape(8, 8) * 255 / 16)).save(buffer, "PNG")
        images.append({"bytes": buffer.getvalue()})
    table = pa.table({"image": images, "label": labels})
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(table[:1400], folder / "train.parquet")
    pq.write_table(table[1400:], folder / "test.parquet")


if __name__ == "__main__":
    write(Path(__file__).parent / "data")
