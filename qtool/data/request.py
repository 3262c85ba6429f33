"""What a reader knows of the model and of the user's wishes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qtool.data.dataset import Conventions
from qtool.data.options import DataOptions
from qtool.data.stated import SideFiles, Stated
from qtool.signature import Feeds, TensorSpec

RunModel = Callable[[Feeds], Mapping[str, Any]]


@dataclass(frozen=True)
class Probes:
    """Ways to ask the model itself. No reader keeps them, since readers are sent to workers."""

    run: RunModel | None = None
    imputes: Callable[[Feeds], bool] | None = None
    """Whether the model replaces each NaN in these feeds. None if it can replace none."""


@dataclass(frozen=True)
class ReadRequest:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    options: DataOptions
    with_labels: bool
    known: Conventions
    """What the model states, or what its other data has settled."""
    stated: Stated

    @property
    def side_files(self) -> SideFiles:
        """Those beside the --tokenizer and the --preprocessor, then the model's own."""
        return self.stated.side_files.after(self.options.tokenizer, self.options.preprocessor)

    @property
    def score_widths(self) -> list[int | None]:
        """The width of each output that has one row of numbers a sample; None where it is open."""
        shapes = [spec.shape for spec in self.outputs if spec.shape]
        rows = [shape for shape in shapes if len(shape) > 1 and set(shape[2:]) <= {1}]
        return [shape[1] if isinstance(shape[1], int) else None for shape in rows]

    def fits_classes(self, count: int) -> bool:
        """Whether some output can score this many classes. One logit scores two."""
        return any(width is None or max(width, 2) == count for width in self.score_widths)

    @property
    def may_detect(self) -> bool:
        """False for a plain classifier, whose only outputs are rows of scores."""
        return len(self.outputs) != 1 or not self.score_widths
