"""From an image file to its pixels, with every bit of a 16-bit image kept."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageFile, ImageOps

from qtool.data import limits
from qtool.data.folders import suffix_of
from qtool.data.media.items import Item
from qtool.errors import QtoolError, brief
from qtool.signature import Array

_FORMATS = {
    **dict.fromkeys((".jpg", ".jpeg", ".jfif"), "JPEG"),
    **dict.fromkeys((".ppm", ".pgm"), "PPM"),
    **dict.fromkeys((".tif", ".tiff"), "TIFF"),
    **{f".{name.lower()}": name for name in ("PNG", "BMP", "GIF", "WEBP")},
}
IMAGE_SUFFIXES = frozenset(_FORMATS)

_DEEP_FORMATS = ("PNG", "TIFF", "PPM")
_TIFF_BITS_TAG, _TIFF_PLANAR_TAG = 258, 284
_USUAL_DEPTHS = (8, 10, 12, 14, 16)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow turns colour to grey
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def decode(item: Item, channels: int, bit_depth: int | None) -> list[Image.Image]:
    """One image of 8-bit pixels, or one of floats from 0 to 255 for each channel."""
    with _opened(item) as stored:
        if not _is_deep(stored):
            with _pillow(item):
                image = _upright(stored)
                image = image.convert("RGBA") if image.mode == "P" else image
                return [image.convert("RGB" if channels == 3 else "L")]
    values, white = _deep_values(item), (1 << (bit_depth or 16)) - 1
    if values.max() > white:
        raise QtoolError(
            f"{item.where} has the value {values.max()}, which {bit_depth} bits cannot hold. "
            "Raise --bit-depth."
        )
    pixels = values.astype(np.float32) * np.float32(255 / white)
    if pixels.ndim == 3 and channels == 3:
        return [Image.fromarray(pixels[..., channel].copy()) for channel in range(3)]
    return [Image.fromarray(pixels @ _LUMA if pixels.ndim == 3 else pixels)] * channels


def clear_bit_depth(items: Iterable[Item]) -> int | None:
    """16 if some image needs that many bits, and None if no image has more than 8."""
    highest, example = -1, None
    for item in items:
        if _FORMATS.get(suffix_of(item.name), "PNG") not in _DEEP_FORMATS:
            continue
        with _opened(item) as stored:
            if not _is_deep(stored):
                continue
        highest, example = max(highest, int(_deep_values(item).max())), example or item.where
        if highest >> _USUAL_DEPTHS[-2]:
            return 16
    if example is None:
        return None
    depth = next(bits for bits in _USUAL_DEPTHS if not highest >> bits)
    raise QtoolError(
        f"The 16-bit images, such as {example}, have no value above {highest}. They may be "
        f"{depth}-bit pixels, or dark ones of more bits. Say how many bits stand for white, "
        f"such as --bit-depth {depth} or --bit-depth 16."
    )


@contextmanager
def _opened(item: Item) -> Iterator[ImageFile.ImageFile]:
    with _pillow(item):
        # Naming the formats keeps out those that Pillow hands to other programs.
        stored = Image.open(item.source(), formats=list(dict.fromkeys(_FORMATS.values())))
    with stored:
        limits.check_pixels(item.where, (stored.height, stored.width))
        if stored.mode == "F":
            raise _unreadable(item, "its pixels are floats, with no set range.")
        if [(tile[0], tile[3]) for tile in stored.tile] == [("ppm", ("RGB", 65535))]:
            stored.tile = [stored.tile[0]._replace(codec_name="raw", args="RGB;16B")]
        yield stored


def _is_deep(stored: ImageFile.ImageFile) -> bool:
    is_deep_tiff = 16 in getattr(stored, "tag_v2", {}).get(_TIFF_BITS_TAG, ())
    return stored.mode.startswith("I") or is_deep_tiff or _byte_order(stored) is not None


def _byte_order(stored: ImageFile.ImageFile) -> re.Match[str] | None:
    """Of 16-bit samples, from the name that Pillow gives to their layout, such as RGB;16B."""
    layout = stored.tile[0].args if stored.tile else None
    return re.fullmatch("(.+);16([BLN])", str(layout[0] if isinstance(layout, tuple) else layout))


def _deep_values(item: Item) -> Array:
    """[height, width] for grey, or [height, width, 3]."""
    with _opened(item) as stored:
        is_grey, order = stored.mode.startswith("I"), _byte_order(stored)
        if not is_grey and getattr(stored, "tag_v2", {}).get(_TIFF_PLANAR_TAG) == 2:
            raise _unreadable(item, "its 16-bit colours are stored in separate planes.")
        with _pillow(item):
            values = np.asarray(_upright(stored))
    if is_grey:
        if values.min() < 0 or values.max() > 65535:
            raise _unreadable(item, "it has values outside 0 to 65535, with no set range.")
        return values
    # Pillow keeps only the high byte of a 16-bit colour. Told the other order, it keeps the low.
    kind, byte_order = order.groups() if order else ("", "")
    if kind == "LA":
        layout, channels = "ARGB", np.s_[..., :1]
    elif kind in ("RGB", "RGBA", "RGBX"):
        layout, channels = f"{kind};16{_OTHER_BYTE[byte_order]}", np.s_[..., :3]
    else:
        raise _unreadable(item, "its 16-bit pixels are neither grey nor plain RGB.")
    with _opened(item) as stored:
        stored.tile = [
            tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
            for tile in stored.tile
        ]
        with _pillow(item):
            low = np.asarray(_upright(stored))
    whole: Array = values[channels].astype(np.uint16) << 8 | low[channels]
    return whole[..., 0] if kind == "LA" else whole


def _upright(stored: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(stored) or stored


@contextmanager
def _pillow(item: Item) -> Iterator[None]:
    """For calls of Pillow alone, whose decoders each have their own errors."""
    try:
        yield
    except (MemoryError, QtoolError):
        raise
    except Exception as error:
        raise _unreadable(item, brief(error, 200)) from error


def _unreadable(item: Item, why: str) -> QtoolError:
    return QtoolError(f"Cannot read the image {item.where}: {why} Replace or remove it.")
