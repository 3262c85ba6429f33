"""How an image is prepared: from a preset or a preprocessor file, then the user's options."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import pydantic

from qtool.data.options import ChannelOrder, DataOptions, Interpolation, Preset, Size
from qtool.data.textfiles import read_json
from qtool.errors import QtoolError
from qtool.notices import warn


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
    usual_size: int | None = None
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


def recipe_for(options: DataOptions, *, takes_bytes: bool) -> Recipe:
    if options.preset and options.preprocessor:
        raise QtoolError("--preset and --preprocessor both set the preprocessing. Keep one.")
    recipe = PRESETS[options.preset] if options.preset else Recipe()
    if options.preprocessor:
        recipe = _from_preprocessor(preprocessor_file(Path(options.preprocessor)))
    if options.resize or options.letterbox:
        recipe = replace(recipe, resize=None, crop_fraction=None)
    if options.letterbox:
        recipe = replace(recipe, crop=None, letterbox=True)
    scaling: dict[str, Any] = {
        "pixel_range": options.pixel_range,
        "mean": options.mean,
        "std": options.std,
    }
    others = ("resize", "crop", "interpolation", "channel_order")
    given = scaling | {field: getattr(options, field) for field in others}
    recipe = replace(recipe, **{field: value for field, value in given.items() if value})
    if recipe.letterbox and recipe.crop:
        raise QtoolError("A letterbox keeps the whole image, so it cannot go with --crop.")
    if takes_bytes and (any(recipe.mean) or set(recipe.std) != {1}):
        raise QtoolError(
            "The model takes pixels as integers, so no mean or std can be applied. "
            "Give only --resize, --crop or --letterbox."
        )
    if max(*recipe.mean, *recipe.std) > 2 * recipe.pixel_range:
        raise QtoolError(
            f"The mean {list(recipe.mean)} and std {list(recipe.std)} suit pixels from 0 to 255, "
            f"but pixels go from 0 to {recipe.pixel_range:g}. Add --pixel-range 255."
        )
    if not (takes_bytes or options.preset or options.preprocessor or any(scaling.values())):
        warn(
            "Pixels go to the model from 0 to 1, with no mean or std. If it was trained "
            "otherwise, pass --preset, --preprocessor, or --mean and --std; --pixel-range 1 "
            "confirms this."
        )
    return recipe


def preprocessor_file(path: Path) -> Path:
    return path / "preprocessor_config.json" if path.is_dir() else path


_Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
_PILLOW_FILTERS: dict[int, Interpolation] = {
    0: "nearest",
    1: "lanczos",
    2: "bilinear",
    3: "bicubic",
}


class _Preprocessor(pydantic.BaseModel):
    """The fields of Hugging Face's image processors that decide the pixels."""

    do_resize: bool = True
    size: pydantic.PositiveInt | dict[str, pydantic.PositiveInt | None] | None = None
    resample: Annotated[int, pydantic.Field(ge=0, le=3)] = 2
    do_center_crop: bool = False
    crop_size: pydantic.PositiveInt | dict[str, pydantic.PositiveInt | None] | None = None
    crop_pct: Annotated[float, pydantic.Field(ge=0.1, le=1)] | None = None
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


def _from_preprocessor(path: Path) -> Recipe:
    try:
        config = _Preprocessor.model_validate(read_json(path))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = fault["loc"][0] if fault["loc"] else "the file"
        raise QtoolError(f"{path}: {key} is {fault['input']!r:.60}. {fault['msg']}.") from error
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
    kind = (config.image_processor_type or config.feature_extractor_type).lower()
    # ConvNeXt's processor, which ResNet shares, crops only below this size.
    if config.crop_pct and not (kind.startswith("convnext") and side >= 384):
        return replace(recipe, resize=None, crop=side, crop_fraction=config.crop_pct)
    # In older files a bare number is a square, except for processors that then crop.
    is_square = isinstance(config.size, int) and (
        not recipe.crop or kind.startswith(("beit", "deit"))
    )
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
        "Use --resize, --crop, --mean and --std, or --loader, in place of --preprocessor."
    )
