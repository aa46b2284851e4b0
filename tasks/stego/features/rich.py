"""Co-occurrence features that sealwatch computes."""

import numpy as np

from quintain.core.errors import require
from quintain.core.steps import Array
from quintain.tasks.stego.extractor import Extractor
from quintain.tasks.stego.planes import Plane


class Spam(Extractor, name="spam"):
    """686 frequencies of three neighbouring pixel differences.

    Pevný, Bas and Fridrich, "Steganalysis by Subtractive Pixel Adjacency Matrix", 2010.
    """

    frequencies = True
    seconds = 0.04

    def features(self, plane: Plane) -> Array:
        sealwatch = require("sealwatch", "stego")
        with sealwatch.BACKEND_RUST:
            return np.asarray(sealwatch.tools.flatten(sealwatch.spam.extract(plane.pixels())))


class Srmq1(Extractor, name="srmq1"):
    """The spatial rich model with one quantisation step: 12,753 features.

    Fridrich and Kodovský, "Rich Models for Steganalysis of Digital Images", 2012.
    """

    frequencies = True
    seconds = 24

    def features(self, plane: Plane) -> Array:
        sealwatch = require("sealwatch", "stego")
        return np.asarray(sealwatch.tools.flatten(sealwatch.srmq1.extract(plane.pixels())))


class Jrm(Extractor, name="jrm"):
    """The JPEG rich model: 11,255 co-occurrences of coefficients.

    Kodovský and Fridrich, "Steganalysis of JPEG Images Using Rich Models", 2012.
    """

    jpeg_only = True
    frequencies = True
    seconds = 5

    def features(self, plane: Plane) -> Array:
        sealwatch = require("sealwatch", "stego")
        return np.asarray(sealwatch.tools.flatten(sealwatch.jrm.extract(plane.values)))
