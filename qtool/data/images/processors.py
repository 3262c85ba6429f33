"""Recipes from the files of a Hugging Face folder: an image processor's, or timm's config."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from qtool.data.images.steps import Recipe
from qtool.data.media.preprocessor import read_preprocessor, validated
from qtool.data.options import Interpolation, Size
from qtool.errors import QtoolError

_Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
_CropFraction = Annotated[float, pydantic.Field(ge=0.1, le=1)]
_PILLOW_FILTERS: dict[int, Interpolation] = {
    0: "nearest",
    1: "lanczos",
    2: "bilinear",
    3: "bicubic",
}
# A processor's code may take steps that its file does not show. These take none.
_KNOWN_PROCESSORS = frozenset(
    "beit bit blip clip convnext deit dpt efficientformer flava mobilenetv1 mobilenetv2 mobilevit "  # noqa: SIM905
    "owlvit poolformer pvt rtdetr segformer siglip vit vithybrid".split()
)


class _Preprocessor(pydantic.BaseModel):
    """The fields of Hugging Face's image processors that decide the pixels."""

    do_resize: bool = True
    size: pydantic.PositiveInt | dict[str, pydantic.PositiveInt | None] | None = None
    resample: Annotated[int, pydantic.Field(ge=0, le=3)] = 2
    do_center_crop: bool = False
    crop_size: pydantic.PositiveInt | dict[str, pydantic.PositiveInt | None] | None = None
    crop_pct: _CropFraction | None = None
    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    do_normalize: bool | None = None
    image_mean: pydantic.FiniteFloat | list[pydantic.FiniteFloat] | None = None
    image_std: _Positive | list[_Positive] | None = None
    do_flip_channel_order: bool = False
    image_processor_type: str = ""
    feature_extractor_type: str = ""
    # These change the pixels in ways that a recipe cannot.
    do_pad: bool | None = None
    keep_aspect_ratio: bool = False
    rescale_offset: bool = False
    include_top: bool = False
    ensure_multiple_of: int = 1


class _Timm(pydantic.BaseModel):
    input_size: tuple[pydantic.PositiveInt, pydantic.PositiveInt, pydantic.PositiveInt]
    interpolation: Interpolation = "bicubic"
    crop_pct: _CropFraction = 0.875
    crop_mode: Literal["center", "squash"] = "center"
    mean: tuple[pydantic.FiniteFloat, ...]
    std: tuple[_Positive, ...]


def from_timm(settings: object, path: Path) -> Recipe:
    config = validated(settings, _Timm, path)
    _, height, width = config.input_size
    recipe = Recipe(
        crop=(height, width), interpolation=config.interpolation, mean=config.mean, std=config.std
    )
    if config.crop_mode == "center":
        return replace(recipe, crop_fraction=config.crop_pct)
    return replace(recipe, resize=(int(height / config.crop_pct), int(width / config.crop_pct)))


def from_preprocessor(path: Path) -> Recipe:
    config = read_preprocessor(path, _Preprocessor)
    name = config.image_processor_type or config.feature_extractor_type
    kind = re.sub("(imageprocessor|featureextractor).*", "", name.lower())
    if kind and kind not in _KNOWN_PROCESSORS:
        raise QtoolError(
            f"{path} is for {name}, and qtool does not know the steps that it takes. Give them "
            "with --resize, --crop, --mean and --std, or use --loader."
        )
    if config.ensure_multiple_of != 1:
        raise _unsupported(path, "ensure_multiple_of")
    for key in ("do_pad", "keep_aspect_ratio", "rescale_offset", "include_top"):
        if getattr(config, key):
            raise _unsupported(path, key)
    mean, std = config.image_mean, config.image_std
    if config.do_normalize is False or (config.do_normalize, mean, std) == (None, None, None):
        mean, std = 0.0, 1.0
    if mean is None or std is None or mean == [] or std == []:
        raise QtoolError(f"{path} normalises images but lacks image_mean or image_std. Add both.")
    if config.do_resize and config.size is None:
        raise QtoolError(f"{path} has no size. Is it an image model's preprocessor_config.json?")
    recipe = Recipe(
        resize=_size(config.size, path) if config.do_resize else None,
        crop=_size(config.crop_size, path) if config.do_center_crop else None,
        interpolation=_PILLOW_FILTERS[config.resample],
        pixel_range=round(255 * config.rescale_factor, 9) if config.do_rescale else 255.0,
        mean=tuple(mean) if isinstance(mean, list) else (mean,),
        std=tuple(std) if isinstance(std, list) else (std,),
        channel_order="bgr" if config.do_flip_channel_order else "rgb",
    )
    if not isinstance(side := recipe.resize, int):
        return recipe
    # ConvNeXt's processor, which ResNet shares, crops only below this size.
    if config.crop_pct and not (kind == "convnext" and side >= 384):
        return replace(recipe, resize=None, crop=side, crop_fraction=config.crop_pct)
    # In older files a bare number is a square, except for processors that then crop.
    is_square = isinstance(config.size, int) and (not recipe.crop or kind in ("beit", "deit"))
    return replace(recipe, resize=(side, side)) if is_square or config.crop_pct else recipe


def _size(size: int | dict[str, int | None] | None, path: Path) -> Size | None:
    if not isinstance(size, dict):
        return size
    sides = {key: value for key, value in size.items() if value}
    if set(sides) == {"height", "width"}:
        return sides["height"], sides["width"]
    if set(sides) == {"shortest_edge"}:
        return sides["shortest_edge"]
    raise _unsupported(path, f"the size {sides}")


def _unsupported(path: Path, what: str) -> QtoolError:
    return QtoolError(
        f"{path} uses {what}, which qtool does not apply. "
        "Give the steps with --resize, --crop, --mean and --std, or use --loader."
    )
