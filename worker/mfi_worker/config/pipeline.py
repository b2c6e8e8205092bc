"""Builds the pipeline's config from the settings, and checks it against a stored one."""

from msgspec import structs

from mfi_worker.config.settings import Settings
from mfi_worker.config.sources import format_flag
from mfi_worker.config.values import WindowLength, format_duration
from mfi_worker.model.errors import UsageError
from mfi_worker.model.pipeline_config import ExtractionConfig, PipelineConfig, WindowSize

_DEFAULT_LANDMARK_REMINE_SIZE = WindowLength("baskets", 1_000_000)


def build_pipeline_config(settings: Settings) -> PipelineConfig:
    window = settings.effective_window
    return PipelineConfig(
        extraction=_build_extraction_config(settings),
        unit=window.unit,
        size=window.amount,
        slide=settings.effective_slide.amount,
        grace_ms=settings.grace,
        session_gap_ms=settings.basket_gap,
        max_open_sessions=settings.max_open_baskets,
        max_keys=settings.max_keys,
        remine_size=_get_remine_size(settings),
        baseline_size=_get_baseline_size(settings),
    )


def require_compatible_config(stored: PipelineConfig, requested: PipelineConfig) -> None:
    """Raises `UsageError` if the state written under `stored` is invalid under `requested`."""
    old_values = _format_fixed_settings(stored)
    new_values = _format_fixed_settings(requested)
    changes = [
        f"{format_flag(name)} was {old_values[name] or 'not set'} and is now {value or 'not set'}"
        for name, value in sorted(new_values.items())
        if old_values[name] != value
    ]
    if changes:
        raise UsageError(
            f"The group's stored window does not fit these settings: {'; '.join(changes)}. "
            "Change them back, use another --group, or discard the state with `mfi reset`."
        )


def _build_extraction_config(settings: Settings) -> ExtractionConfig:
    values = {name: getattr(settings, name) for name in ExtractionConfig.__struct_fields__}
    for name, value in values.items():
        if isinstance(value, tuple):
            values[name] = tuple(sorted(set(value)))
    return ExtractionConfig(**values)


def _get_remine_size(settings: Settings) -> WindowSize | None:
    window = settings.effective_window
    default = _DEFAULT_LANDMARK_REMINE_SIZE if window.unit == "landmark" else window
    size = settings.remine_size or default
    if settings.remine_every is None or size == window or size.unit == "landmark":
        return None
    return WindowSize(size.unit, size.amount)


def _get_baseline_size(settings: Settings) -> WindowSize | None:
    size = settings.baseline or settings.effective_window
    if not (settings.trends or settings.trends_topic) or size.unit == "landmark":
        return None
    return WindowSize(size.unit, size.amount)


def _format_fixed_settings(config: PipelineConfig) -> dict[str, str | None]:
    """Returns the settings that must not change, as a user would write them."""
    values = {
        name: ", ".join(value) if isinstance(value, tuple) else value
        for name, value in structs.asdict(config.extraction).items()
    }
    bucket_ms = config.extraction.basket_every
    values["basket_every"] = format_duration(bucket_ms) if bucket_ms else None
    # A count window may grow or shrink, since each result states how many baskets it holds.
    values["window"] = (
        "a count" if config.unit == "baskets" else str(WindowLength(config.unit, config.size))
    )
    return values
