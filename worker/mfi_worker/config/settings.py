"""The `Settings` model: derived values and cross-field validation."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any, Self
from urllib.parse import unquote

from pydantic import model_validator

from mfi_worker.config import sections
from mfi_worker.config.values import WindowLength, parse_time_zone, parse_timestamp
from mfi_worker.model.results import Filters

MAX_SLIDES_PER_WINDOW = 10_000
_DEFAULT_WINDOW = WindowLength("baskets", 100_000)
_DEFAULT_LANDMARK_SLIDE = WindowLength("baskets", 10_000)
_DEFAULT_MAX_RESULT_BYTES = 8_000_000
# Pairs and rules are requested in bulk: one week of a shop's baskets yields 33 MB of them.
_DEFAULT_MAX_BULK_RESULT_BYTES = 64_000_000
_REGISTRY_PREFIX = "schema.registry."
_URL_CREDENTIALS_PATTERN = re.compile(r"(?<=://)([^/]*)@")


class Settings(
    sections.MonitoringSection,
    sections.PageSection,
    sections.DisplaySection,
    sections.LimitsSection,
    sections.ChangesSection,
    sections.ReminingSection,
    sections.TrendsSection,
    sections.RulesSection,
    sections.MiningSection,
    sections.WindowsSection,
    sections.GroupingSection,
    sections.InputSection,
    sections.KafkaSection,
):
    """All settings, validated. Durations are in milliseconds and sizes in bytes.

    >>> str(Settings(window="15m").effective_slide)
    '90s'
    """

    @property
    def state_topic(self) -> str:
        return f"{self.group}.state"

    @property
    def dead_letter_topic(self) -> str:
        return f"{self.group}.dead-letter"

    @property
    def effective_window(self) -> WindowLength:
        """`window`, or its default for a stream."""
        return self.window or _DEFAULT_WINDOW

    @property
    def effective_slide(self) -> WindowLength:
        """`slide`, or its default for the window."""
        window = self.effective_window
        if window.unit == "landmark":
            return self.slide or _DEFAULT_LANDMARK_SLIDE
        return self.slide or WindowLength(window.unit, max(1, window.amount // 10))

    @property
    def filters(self) -> Filters:
        """The filters that select and order the itemsets and rules of a result."""
        return Filters(
            min_size=self.min_size,
            top=self.top,
            min_confidence=None if self.min_confidence is None else float(self.min_confidence),
            max_size=self.max_size,
            min_lift=self.min_lift,
            consequent=self.consequent,
            max_consequent=self.max_consequent,
            rank_by=self.rank_by,
        )

    @property
    def max_result_bytes(self) -> int:
        """`max_result_size` in bytes, or its default for the query."""
        is_bulk_query = self.filters.build_query(self.target).needs_all_itemsets
        default = _DEFAULT_MAX_BULK_RESULT_BYTES if is_bulk_query else _DEFAULT_MAX_RESULT_BYTES
        return self.max_result_size or default

    def get_kafka_properties(self) -> dict[str, str]:
        """Returns the -X properties for librdkafka, with secrets in plain text."""
        return {
            name: value.get_secret_value()
            for name, value in self.x.items()
            if not name.startswith(_REGISTRY_PREFIX)
        }

    def get_registry_properties(self) -> dict[str, str]:
        """Returns the Schema Registry client's configuration, with secrets in plain text.

        It consists of the URL and the `-X schema.registry.*` properties without their prefix.
        """
        properties = {
            name.removeprefix(_REGISTRY_PREFIX): value.get_secret_value()
            for name, value in self.x.items()
            if name.startswith(_REGISTRY_PREFIX)
        }
        if self.schema_registry:
            properties["url"] = self.schema_registry
        return properties

    @model_validator(mode="before")
    @classmethod
    def _apply_time_zone_to_start(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Parses a `start` date in `time_zone`. The field's own validator would assume UTC."""
        if values.get("time_zone") and "-" in str(values.get("start")):
            # If either value is invalid, its field validator reports it.
            with suppress(ValueError):
                time_zone = parse_time_zone(str(values["time_zone"]).strip())
                return values | {"start": parse_timestamp(str(values["start"]).strip(), time_zone)}
        return values

    @model_validator(mode="before")
    @classmethod
    def _extract_registry_credentials(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Moves credentials from the registry URL to `x`, so that the URL is safe to log."""
        credentials = _URL_CREDENTIALS_PATTERN.search(str(values.get("schema_registry")))
        if not credentials:
            return values
        user_info = {f"{_REGISTRY_PREFIX}basic.auth.user.info": unquote(credentials[1])}
        return values | {
            "schema_registry": _URL_CREDENTIALS_PATTERN.sub("", values["schema_registry"]),
            "x": values.get("x", {}) | user_info,
        }

    @model_validator(mode="after")
    def _reject_conflicts(self) -> Self:
        conflicts = [
            *self._find_option_conflicts(),
            *self._find_slide_conflicts(),
            *self._find_topic_conflicts(),
        ]
        if conflicts:
            raise ValueError("\n".join(conflicts))
        return self

    def _find_option_conflicts(self) -> Iterator[str]:
        if self.basket_gap and self.basket_every:
            yield "set --basket-gap or --basket-every, not both"
        elif self.basket_gap and not self.basket_by:
            yield "--basket-gap needs --basket-by, the id whose inactivity closes a basket"
        if self.remine_size and self.remine_size.unit == "landmark":
            yield "--remine-size must be a count of baskets or a duration, not landmark"
        if self.format in ("avro", "protobuf") and not self.schema_registry:
            yield f"--format {self.format} needs --schema-registry"
        if self.max_size and self.min_size > self.max_size:
            yield f"--min-size {self.min_size} is above --max-size {self.max_size}"
        if self.changes_after > 1 and not self.changes_topic:
            yield "--changes-after needs --changes-topic"
        if not (self.trends or self.trends_topic):
            if self.baseline:
                yield "--baseline needs --trends-topic, or --trends for a file"
        elif self.effective_window.unit == "landmark":
            yield "trends need a sliding --window: a landmark has no baseline before it"
        elif self.baseline and self.baseline.unit == "landmark":
            yield "--baseline must be a count of baskets or a duration, not landmark"

    def _find_slide_conflicts(self) -> Iterator[str]:
        window = self.effective_window
        slide = self.effective_slide
        is_time_window = window.unit == "ms"
        if slide.unit != ("ms" if is_time_window else "baskets"):
            expected = "a duration" if is_time_window else "a count of baskets"
            yield f"--slide {slide} must be {expected} to match --window {window}"
        elif window.unit != "landmark" and slide.amount > window.amount:
            yield f"--slide {slide} is larger than --window {window}, which would skip baskets"
        elif is_time_window and window.amount > MAX_SLIDES_PER_WINDOW * slide.amount:
            yield (
                f"--slide {slide} is too small: "
                f"--window {window} may span {MAX_SLIDES_PER_WINDOW:,} slides"
            )

    def _find_topic_conflicts(self) -> Iterator[str]:
        topics = {
            "--input-topic": self.input_topic,
            "--output-topic": self.output_topic,
            "--changes-topic": self.changes_topic,
            "--trends-topic": self.trends_topic,
            "the state topic of --group": self.state_topic,
            "the dead-letter topic of --group": self.dead_letter_topic,
        }
        for first, second in combinations(topics, 2):
            if topics[first] and topics[first] == topics[second]:
                yield f"{first} and {second} must differ, but both are {topics[first]}"
