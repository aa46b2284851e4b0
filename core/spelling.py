"""How the field writes some words in the names of metrics."""

ABBREVIATIONS = {"t map": "T-MAP", "top1": "top-1", **{name: name.upper() for name in ("map", "psnr", "ssim", "f1")}}
