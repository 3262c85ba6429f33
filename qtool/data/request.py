"""What a reader knows of the model and of the user's wishes."""

from dataclasses import dataclass
from pathlib import Path

from qtool.data.dataset import Conventions
from qtool.data.options import DataOptions
from qtool.signature import TensorSpec


@dataclass(frozen=True)
class ReadRequest:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    options: DataOptions
    with_labels: bool
    known: Conventions
    """What the model states, or what its other data has settled."""
    preprocessor: Path | None
    """A preprocessor_config.json beside the model."""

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
