"""How images are prepared: as a preset or the model says, then by the user's options."""

from dataclasses import replace
from typing import Any

from qtool.data.images.processors import from_preprocessor, from_timm
from qtool.data.images.steps import PRESETS, Recipe
from qtool.data.media.preprocessor import given_preprocessor, preprocessor_among
from qtool.data.request import ReadRequest
from qtool.data.stated import Ultralytics
from qtool.errors import QtoolError
from qtool.notices import warn


def recipe_for(request: ReadRequest) -> tuple[Recipe, str | None]:
    """The recipe and, if the user did not choose it, where it comes from."""
    options, dtype = request.options, request.inputs[0].dtype
    takes_bytes = dtype is not None and dtype.kind in "iu"
    base, origin = _chosen(request), None
    if not (base or takes_bytes or options.pixel_range or options.mean or options.std):
        base, origin = _stated(request)
    recipe = base or Recipe()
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
    if not (takes_bytes or base or any(scaling.values())):
        warn(
            "Pixels go to the model from 0 to 1, with no mean or std. If it was trained "
            "otherwise, pass --preset, --preprocessor, or --mean and --std; --pixel-range 1 "
            "confirms this."
        )
    return recipe, origin


def _chosen(request: ReadRequest) -> Recipe | None:
    preset, path = request.options.preset, given_preprocessor(request)
    if preset and path:
        raise QtoolError("--preset and --preprocessor both set the preprocessing. Keep one.")
    return PRESETS[preset] if preset else from_preprocessor(path) if path else None


def _stated(request: ReadRequest) -> tuple[Recipe | None, str | None]:
    files = request.stated.side_files
    if path := preprocessor_among(files):
        return from_preprocessor(path), str(path)
    if model := request.stated.ultralytics:
        return _from_ultralytics(model), "Ultralytics' metadata"
    settings = files.settings("config.json").get("pretrained_cfg")
    if settings and (path := files.find("config.json")):
        return from_timm(settings, path), str(path)
    return None, None


def _from_ultralytics(model: Ultralytics) -> Recipe:
    if model.task == "classify":
        return Recipe(crop_fraction=1.0, usual_size=model.size or 224)
    return Recipe(letterbox=not model.is_detr, usual_size=model.size or 640)
