"""The fields of `Settings`, grouped into the sections of `--help` and docs/settings.md."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from mfi_core import Rank
from mfi_worker.config import field_types as types
from mfi_worker.config.cgroups import count_usable_cores
from mfi_worker.model.results import EntryListName, Target


def _define_field(default: object, description: str) -> Any:
    """Returns a field whose `default` is parsed like user input, so `--help` prints it as is."""
    return Field(default=default, description=description, validate_default=True)


class Section(BaseModel):
    # A validation error must not include its input, which may contain a password.
    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True
    )


class KafkaSection(Section):
    brokers: types.BrokerList = _define_field(
        "localhost:9092", "The bootstrap servers: host:port, comma-separated."
    )
    group: types.GroupId = _define_field(
        "mfi", "The consumer group. Also names the state and dead-letter topics."
    )
    input_topic: types.TopicName = _define_field("baskets", "The topic of baskets.")
    output_topic: types.TopicName = _define_field("itemsets", "The topic of results.")
    x: dict[str, SecretStr] = _define_field({}, "A librdkafka property, as key=value. Repeatable.")
    start: types.StartPosition = _define_field(
        "earliest", "The start position of a new group: earliest, latest or a time."
    )


class InputSection(Section):
    format: Literal["json", "text", "avro", "protobuf", "csv", "parquet"] | None = _define_field(
        None, "The record format. By default json for a topic, and inferred for a file."
    )
    delimiter: types.Delimiter | None = _define_field(
        None, "The separator of items or cells: a character, tab or space."
    )
    header: bool | None = _define_field(None, "Whether a file's first row names its columns.")
    encoding: types.Encoding = _define_field(
        "utf-8", "The text encoding, such as cp1252 or utf-16."
    )
    schema_registry: types.Url | None = _define_field(
        None, "The Schema Registry's URL, for Avro, Protobuf and JSON Schema."
    )
    items: types.NonEmptyString | None = _define_field(
        None,
        "The JMESPath or columns of the items. By default the record if an array, else items.",
    )
    fields: types.StringList = _define_field((), "Paths or columns that become name=value items.")
    filter: types.NonEmptyString | None = _define_field(
        None, "A JMESPath predicate that a record must satisfy."
    )
    include: types.StringList = _define_field(
        (), "Keep only the items that match one of these globs."
    )
    exclude: types.StringList = _define_field((), "Drop the items that match one of these globs.")
    time: types.NonEmptyString | None = _define_field(
        None, "The path or column of the event time, or several. By default the Kafka timestamp."
    )
    time_zone: types.TimeZone = _define_field(
        None, "The IANA zone of day windows, and of times without an offset. By default UTC."
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = _define_field(
        None, "The field order of a date such as 01/02/2027."
    )


class GroupingSection(Section):
    basket_by: types.NonEmptyString | None = _define_field(
        None, "The path or column of an id, or several: events that share it are one basket."
    )
    basket_gap: types.DurationMs | None = _define_field(
        None, "The session gap: close a basket when its id has been inactive for this long."
    )
    basket_every: types.DurationMs | None = _define_field(
        None, "Make a basket of the events in each time bucket of this length."
    )
    max_open_baskets: types.Count = _define_field(1_000_000, "The maximum number of open baskets.")


class WindowsSection(Section):
    window: types.CountOrDuration | None = _define_field(
        None,
        "A count of baskets, a duration (15m) or landmark. By default 100000, or a whole file.",
    )
    slide: types.CountOrDuration | None = _define_field(
        None, "The distance between results. By default a tenth of the window; landmark: 10000."
    )
    max_wait: types.DurationMsOrOff = _define_field(
        "5s", "The maximum delay before new baskets trigger an early result; or off."
    )
    grace: types.DurationMsOrZero = _define_field(
        "5s", "The grace period: how long a time window accepts out-of-order baskets."
    )
    window_by: types.NonEmptyString | None = _define_field(
        None, "Keep a window for each value of this path or column, or of the Kafka key: @key."
    )
    max_keys: types.Count = _define_field(100_000, "The maximum number of keys that have a window.")
    key_expiry: types.DurationMs = _define_field(
        "7d", "Evict the window of a key that is idle for this long."
    )


class MiningSection(Section):
    min_support: types.Support | None = _define_field(
        None,
        "The minimum fraction of baskets that contain a frequent itemset: 0.01 or 1%. "
        "By default 1%, and at least 2 baskets.",
    )
    min_count: types.Count | None = _define_field(
        None, "The threshold as a number of baskets. If both are set, the higher applies."
    )
    algorithm: Literal["fpmfi-ds", "hmine"] = _define_field(
        "fpmfi-ds", "The mining algorithm. Other targets, --max-size and rules imply hmine."
    )
    target: Target = _define_field("maximal", "Which frequent itemsets to report.")
    max_size: types.Count | None = _define_field(
        None, "Search only itemsets of at most this many items."
    )
    min_size: types.Count = _define_field(1, "Report only itemsets of at least this many items.")
    top: types.CountOrAll = _define_field(
        "all", "Report only the first N itemsets and the first N rules."
    )


class RulesSection(Section):
    min_confidence: types.Proportion | None = _define_field(
        None, "Add the association rules of at least this confidence."
    )
    min_lift: types.Ratio | None = _define_field(None, "Keep only the rules of at least this lift.")
    consequent: types.StringList = _define_field(
        (), "Keep only the rules whose consequent's items all match one of these globs."
    )
    max_consequent: types.Count | None = _define_field(
        None, "Keep only the rules with at most this many items in the consequent."
    )
    rank_by: Rank | None = _define_field(
        None, "The sort order of the rules, applied before --top. By default confidence."
    )


class TrendsSection(Section):
    trends_topic: types.TopicName | None = _define_field(
        None, "The topic of trend events: new, rising, falling and ended itemsets."
    )
    trends: bool = _define_field(
        False, "Report the trend events of a file that is mined with --window."
    )
    baseline: types.CountOrDuration | None = _define_field(
        None, "The length of the trend baseline: a count or a duration. By default the window's."
    )


class ReminingSection(Section):
    remine_every: types.DurationMsOrOff = _define_field(
        "5m", "The interval between H-mine passes; or off."
    )
    remine_size: types.CountOrDuration | None = _define_field(
        None, "The baskets that a pass covers: a count or a duration. By default the window."
    )
    remine_target: Target = _define_field("maximal", "Which frequent itemsets a pass reports.")


class ChangesSection(Section):
    changes_topic: types.TopicName | None = _define_field(
        None, "A compacted topic of the itemsets in the current result."
    )
    changes_after: types.Count = _define_field(
        1, "The number of consecutive results that must show a change before it is published."
    )


class LimitsSection(Section):
    max_itemsets: types.Count = _define_field(
        1_000_000, "The maximum number of itemsets in a result."
    )
    max_result_size: types.SizeBytes | None = _define_field(
        None, "The maximum JSON size of a result. By default 8MB; with rules or --max-size, 64MB."
    )
    max_mining_time: types.DurationMs = _define_field("60s", "The timeout for mining one result.")
    memory: types.SizeBytes = _define_field(
        "512MB", "H-mine's memory budget; a larger batch is mined in partitions."
    )
    max_memory: types.SizeBytes | None = _define_field(
        None,
        "Shut down cleanly near this memory usage. By default the container's or machine's limit.",
    )
    threads: int = Field(
        default_factory=count_usable_cores,
        gt=0,
        le=1024,
        description="Mining threads. By default the usable cores, within a container's limit.",
    )


class DisplaySection(Section):
    labels: types.NonEmptyString | None = _define_field(
        None, "A table of ids and names. Tables and CSV show the names; JSON keeps the ids."
    )
    csv: EntryListName | None = _define_field(None, "Write these as CSV instead of tables.")


class PageSection(Section):
    listen: types.WebAddress = _define_field("127.0.0.1:8080", "The listen address of mfi serve.")
    token: SecretStr | None = _define_field(
        None, "The access token that requests must send. Only as a variable or in the TOML file."
    )
    token_file: types.NonEmptyString | None = _define_field(
        None, "A file that contains the access token."
    )
    open_to_all: bool = _define_field(False, "Require no token, on any listen address.")
    hosts: types.StringList = _define_field(
        (), "The allowed Host headers, besides loopback names. With a token, by default any."
    )
    html: types.NonEmptyString | None = _define_field(
        None, "For mfi mine: write the page to this file."
    )


class MonitoringSection(Section):
    http: types.AddressOrOff = _define_field(
        "127.0.0.1:9464", "The listen address for /metrics, /healthz and /readyz; or off."
    )
    log_format: Literal["plain", "json"] = _define_field("plain", "The format of log lines.")
    log_level: types.LogLevel = _define_field("info", "The minimum level that is logged.")


SECTIONS: tuple[type[Section], ...] = (
    KafkaSection,
    InputSection,
    GroupingSection,
    WindowsSection,
    MiningSection,
    RulesSection,
    TrendsSection,
    ReminingSection,
    ChangesSection,
    LimitsSection,
    DisplaySection,
    PageSection,
    MonitoringSection,
)

# The overrides that disable association rules.
DISABLED_RULE_SETTINGS = {name: field.default for name, field in RulesSection.model_fields.items()}
