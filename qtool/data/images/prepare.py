"""From an image file to one sample of the model's input."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from qtool.data import limits
from qtool.data.images.decode import decode
from qtool.data.images.steps import Recipe
from qtool.data.media.items import Item
from qtool.data.options import Size
from qtool.errors import QtoolError
from qtool.signature import Array, TensorSpec

LETTERBOX_GREY = 114


@dataclass(frozen=True)
class ImagePosition:
    """Where the resized image lies on the model's input. Sizes are (height, width)."""

    original: tuple[int, int]
    resized: tuple[int, int]
    canvas: tuple[int, int]
    top: int
    left: int


class Preparer:
    def __init__(self, spec: TensorSpec, recipe: Recipe) -> None:
        self._spec = spec
        self._channel_axis, self._channels, self._fixed = _layout(spec)
        self._takes_bytes = spec.dtype is not None and spec.dtype.kind in "iu"
        self.recipe = recipe
        for name, values in (("mean", self.recipe.mean), ("std", self.recipe.std)):
            if len(values) not in (1, self._channels):
                raise QtoolError(
                    f"The {name} has {len(values)} values, but the model takes {spec}. "
                    f"Give --{name} one value, or one for each channel."
                )

    def __call__(self, item: Item, bit_depth: int | None) -> tuple[Array, ImagePosition]:
        planes, at = self._planes(item, bit_depth)
        if planes.dtype.kind == "f":
            planes = planes.clip(0, 255)  # some filters overshoot
            if self._takes_bytes:
                white = (1 << (bit_depth or 16)) - 1 if self._spec.dtype == np.uint16 else 255
                planes = np.rint(planes * (white / 255)).astype(np.uint16)
        if self.recipe.channel_order == "bgr":
            planes = planes[::-1]
        if not self._takes_bytes:
            planes = planes / np.float32(255 / self.recipe.pixel_range)
            planes -= np.array(self.recipe.mean, np.float32)[:, None, None]
            planes /= np.array(self.recipe.std, np.float32)[:, None, None]
        if self._channel_axis is None:
            return planes[0], at
        return np.moveaxis(planes, 0, self._channel_axis), at

    def visible(self, item: Item, bit_depth: int | None) -> Array:
        """What the model is shown, as [height, width, 3] bytes."""
        planes = self._planes(item, bit_depth)[0].clip(0, 255).astype(np.uint8)
        return np.moveaxis(planes.repeat(3 // len(planes), 0), 0, -1)

    def _planes(self, item: Item, bit_depth: int | None) -> tuple[Array, ImagePosition]:
        images = decode(item, self._channels, bit_depth)
        at = self._place((images[0].height, images[0].width), item.where)
        bands = [band for image in images for band in self._placed(image, at).split()]
        return np.stack([np.asarray(band) for band in bands]), at

    def _placed(self, image: Image.Image, at: ImagePosition) -> Image.Image:
        image = image.resize(at.resized[::-1], Image.Resampling[self.recipe.interpolation.upper()])
        grey = (LETTERBOX_GREY,) * 3 if image.mode == "RGB" else LETTERBOX_GREY
        canvas = Image.new(image.mode, at.canvas[::-1], grey)
        canvas.paste(image, (at.left, at.top))
        return canvas

    def _place(self, size: tuple[int, int], where: str) -> ImagePosition:
        recipe = self.recipe
        target = self._fixed or _pair(recipe.usual_size)
        if recipe.letterbox:
            canvas = _pair(recipe.resize) or target
            if canvas is None:
                raise QtoolError("The model takes any image size: give --letterbox a --resize.")
            scale = min(canvas[0] / size[0], canvas[1] / size[1])
            resized = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
        else:
            canvas = _pair(recipe.crop)
            if isinstance(recipe.resize, int):
                resized, canvas = _covering(size, (recipe.resize,) * 2), canvas or target
            elif recipe.resize:
                resized, canvas = recipe.resize, canvas or self._fixed
            elif recipe.crop_fraction and (canvas := canvas or target):
                height, width = (int(side / recipe.crop_fraction) for side in canvas)
                resized = _covering(size, (height, width))
            else:
                resized = size if canvas else target or size
            canvas = canvas or resized
        if self._fixed not in (None, canvas):
            raise QtoolError(
                f"The preprocessing gives {_words(canvas)} images, but the model takes "
                f"{self._spec}. Change --resize or --crop."
            )
        limits.check_pixels(where, max(resized, canvas, key=math.prod))
        top, left = (abs(a - b) // 2 for a, b in zip(canvas, resized, strict=True))
        if recipe.letterbox:
            return ImagePosition(size, resized, canvas, top, left)
        if resized[0] < canvas[0] or resized[1] < canvas[1]:
            raise QtoolError(
                f"{where} is {_words(resized)} where it is cropped to {_words(canvas)}. "
                f"Add a --resize of at least {max(canvas)}."
            )
        return ImagePosition(size, resized, canvas, -top, -left)


def _layout(spec: TensorSpec) -> tuple[int | None, int, tuple[int, int] | None]:
    """A sample's channel axis, its number of channels, and its height and width if fixed."""
    sizes = list(spec.shape[1:]) if spec.shape is not None else [None] * 3
    axis: int | None = None
    if len(sizes) == 3:
        named_last = isinstance(sizes[2], str) and sizes[2].lower().startswith("c")
        axis = 2 if sizes[0] not in (1, 3) and (sizes[2] in (1, 3) or named_last) else 0
    channels = 1 if axis is None else sizes.pop(axis)
    if len(sizes) != 2 or 0 in sizes or (isinstance(channels, int) and channels not in (1, 3)):
        raise QtoolError(
            f"The model's input {spec} is not a batch of grey or colour images. "
            "Give it an .npz, or read the images with --loader."
        )
    height, width = sizes
    fixed = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    return axis, 1 if channels == 1 else 3, fixed


def _covering(size: tuple[int, int], least: tuple[int, int]) -> tuple[int, int]:
    """The smallest size of the same proportions that covers `least`."""
    if size[0] * least[1] <= size[1] * least[0]:
        return least[0], least[0] * size[1] // size[0]
    return least[1] * size[0] // size[1], least[1]


def _pair(size: Size | None) -> tuple[int, int] | None:
    return (size, size) if isinstance(size, int) else size


def _words(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"
