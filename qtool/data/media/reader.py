"""What the readers of images and of clips have in common."""

from collections.abc import Sequence

from qtool.data.media.items import FileItems, Items
from qtool.data.media.labelling import Labeller, label_tables
from qtool.data.stream import Reader
from qtool.signature import Array


class MediaReader(Reader):
    def __init__(self, items: Items, others: Sequence[str]) -> None:
        """`others` are the files of the folder that are no samples."""
        self.items, self.count = items, len(items)
        if isinstance(items, FileItems):
            labels = [*label_tables(others), *(x for x in others if x.endswith(".coco.json"))]
            self.where = str(items.folder)
            self.files = tuple(items.folder / name for name in (*items.names, *labels))
        else:
            table = items.table
            self.where, self.files = str(table.path), (*table.files, *items.linked_files())
            found = f"The samples are {table.named([items.column])} of {table.path}."
            self.inferred = (*table.inferred, found)

    def label_with(self, labeller: Labeller, others: Sequence[str]) -> None:
        found = labeller(self.items, others)
        self.items, self.count = found.items, len(found.items)
        self.files += found.files
        if found.labels:
            self.use_labels(found.labels)

    def label_at(self, index: int) -> Array | None:
        """With a batch axis."""
        return None if self.labels is None else self.labels[index : index + 1]
