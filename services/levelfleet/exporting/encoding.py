"""Pictures into MP4 and GIF files."""

from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from typing import Any, BinaryIO

import av
import numpy as np
from PIL import Image, ImageChops

FORMATS = (".mp4", ".gif")
_VISIBLE_ERROR, _TOLERATED_SHARE = 48, 2e-4


def encode(pictures: Iterable[np.ndarray], rate: float, file: BinaryIO, extension: str) -> None:
    """Pictures are RGB and of one size, which H.264 needs to be even."""
    first, is_gif = next(rest := iter(pictures)), extension == ".gif"
    with av.open(file, "w", extension[1:]) as container:
        codec, pixels = ("gif", "pal8") if is_gif else ("libx264", "yuv420p")
        options = {} if is_gif else {"crf": "20", "preset": "veryfast"}
        stream: Any = container.add_stream(codec, Fraction(rate).limit_denominator(100), options)
        stream.height, stream.width, stream.pix_fmt = *first.shape[:2], pixels
        palette = _own_colours(Image.fromarray(first))
        for picture in chain([first], rest):
            if is_gif:
                frame = _paletted(Image.fromarray(picture), palette)
            else:
                frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _own_colours(image: Image.Image) -> Image.Image:
    return image.quantize(255, Image.Quantize.FASTOCTREE)


def _paletted(image: Image.Image, first: Image.Image) -> av.VideoFrame:
    """In the first picture's colours where they will do, as then only changes are stored."""
    indexed = image.quantize(palette=first, dither=Image.Dither.NONE)
    errors = np.asarray(ImageChops.difference(indexed.convert("RGB"), image))
    if (errors > _VISIBLE_ERROR).mean() > _TOLERATED_SHARE:
        indexed = _own_colours(image)
    colours = np.array(indexed.getpalette(), np.uint8).reshape(-1, 3)
    palette = np.full((256, 4), 255, np.uint8)  # alpha comes first
    palette[: len(colours), 1:] = colours
    return av.VideoFrame.from_ndarray((np.asarray(indexed), palette), "pal8")  # type: ignore[arg-type]
