"""How the field writes some words in the names of metrics."""

_CAPITALS = ("map", "psnr", "ssim", "f1", "png", "auc", "unk")
ABBREVIATIONS = {"t map": "T-MAP", "top1": "top-1", **{name: name.upper() for name in _CAPITALS}}
