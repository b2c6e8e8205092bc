"""The settings model. `sources` populates it from flags, environment variables and files."""

from mfi_worker.config.settings import Settings
from mfi_worker.config.values import RangeBound, WindowLength

__all__ = ["RangeBound", "Settings", "WindowLength"]
