"""A landmark window: every basket so far, held only as an FP-tree.

The polling thread appends rows. The index thread moves them into the tree when it reads a view,
after which the basket store may free them.
"""

from dataclasses import dataclass

from mfi_core import Baskets, Window
from mfi_worker.model.batch_range import BatchRange
from mfi_worker.stream.basket_store import (
    BasketStore,
    RowChunk,
    RowSelection,
    SelectionView,
    concat_basket_ids,
    read_in_batches,
)


class LandmarkTree:
    """A landmark's oldest `basket_count` baskets."""

    def __init__(self, window: Window | None = None, batch_range: BatchRange | None = None) -> None:
        self.window = Window() if window is None else window
        self.batch_range = batch_range or BatchRange()
        self.basket_count = len(self.window)
        """Raised only after `window` has the baskets, so the polling thread may read it."""


class LandmarkView:
    """A landmark at one moment. Its views must be read on one thread, and in order."""

    def __init__(self, tree: LandmarkTree, size: int, newest_rows: SelectionView | None) -> None:
        """`newest_rows` has at least those of the `size` baskets that `tree` lacks."""
        self._tree = tree
        self._size = size
        self._newest_rows = newest_rows

    def __len__(self) -> int:
        return self._size

    def update_tree(self) -> LandmarkTree:
        """Returns the tree with exactly this view's baskets."""
        tree = self._tree
        missing_count = self._size - tree.basket_count
        if missing_count < 0:
            raise RuntimeError("a landmark's views must be read in the order of their creation")
        if missing_count:
            assert self._newest_rows is not None
            basket_ids = concat_basket_ids(self._newest_rows.chunks)[-missing_count:]
            for records in read_in_batches(self._newest_rows.store, basket_ids):
                tree.window.extend(records.to_baskets())
                new_range = BatchRange.from_records(records)
                tree.batch_range = BatchRange.merge([tree.batch_range, new_range])
            tree.basket_count = self._size
        return tree

    def get_range(self) -> BatchRange:
        return self.update_tree().batch_range

    def read_batches(self) -> list[Baskets]:
        return [self.update_tree().window.get_baskets()]


@dataclass(frozen=True, slots=True)
class Landmark:
    tree: LandmarkTree
    pending_rows: RowSelection
    """The newest baskets, which the tree may not have yet."""
    initial_size: int
    """How many baskets the tree had when `pending_rows` was created."""

    @classmethod
    def from_tree(cls, tree: LandmarkTree) -> Landmark:
        return cls(tree, RowSelection(), tree.basket_count)

    def __len__(self) -> int:
        return self.initial_size + self.pending_rows.appended_count

    def append(self, chunk: RowChunk) -> None:
        self.release_indexed_rows()
        self.pending_rows.append(chunk)

    def release_indexed_rows(self) -> None:
        self.pending_rows.truncate(len(self) - self.tree.basket_count)

    def get_view(self, store: BasketStore) -> LandmarkView:
        return LandmarkView(self.tree, len(self), self.pending_rows.get_view(store))
