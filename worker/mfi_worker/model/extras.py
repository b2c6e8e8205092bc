"""Reports missing optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from mfi_worker.model.errors import UsageError


@contextmanager
def require_extra(name: str, needed_by: str) -> Iterator[None]:
    """Converts a failed import in the block into a `UsageError` that names the extra `name`.

    `needed_by` is the command or feature that requires the extra.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{needed_by} needs the extra '{name}' ({error.name} is missing). "
            f'In the checkout, run: pip install ".[{name}]"'
        ) from None
