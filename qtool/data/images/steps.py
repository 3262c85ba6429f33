"""The steps that prepare an image, and the usual choices of them."""

from dataclasses import dataclass

from qtool.data.options import ChannelOrder, Interpolation, Preset, Size


@dataclass(frozen=True)
class Recipe:
    resize: Size | None = None
    """The shorter side, or height and width."""
    crop: Size | None = None
    crop_fraction: float | None = None
    """With no `resize`: the share of the resized image's shorter side that the crop keeps."""
    letterbox: bool = False
    interpolation: Interpolation = "bilinear"
    pixel_range: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channel_order: ChannelOrder = "rgb"
    usual_size: Size | None = None
    """For a model that takes any size."""


PRESETS: dict[Preset, Recipe] = {
    "imagenet": Recipe(
        crop_fraction=0.875, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), usual_size=224
    ),
    "inception": Recipe(mean=(0.5,), std=(0.5,), usual_size=224),
    "clip": Recipe(
        crop_fraction=1.0,
        interpolation="bicubic",
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
        usual_size=224,
    ),
    "yolo": Recipe(letterbox=True, usual_size=640),
    "caffe": Recipe(
        crop_fraction=0.875,
        pixel_range=255.0,
        mean=(103.939, 116.779, 123.68),
        channel_order="bgr",
        usual_size=224,
    ),
}
