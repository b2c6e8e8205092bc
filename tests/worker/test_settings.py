"""Parsing, validation and source precedence of the settings."""

import traceback
from fractions import Fraction
from pathlib import Path

import pytest
from pydantic import ValidationError

from mfi_worker.config import RangeBound, Settings, WindowLength
from mfi_worker.config.cgroups import count_usable_cores
from mfi_worker.config.sources import format_flag, load_settings
from mfi_worker.model.errors import UsageError

NOON_MS = 1_798_891_200_000  # 2027-01-02T12:00:00Z


@pytest.fixture
def write_toml(tmp_path):
    def write_file(text):
        path = tmp_path / "mfi.toml"
        path.write_text(text)
        return str(path)

    return write_file


def get_load_error(flags=None, environ=None):
    with pytest.raises(UsageError) as error_info:
        load_settings(flags or {}, environ or {})
    return str(error_info.value)


def test_defaults():
    settings = Settings()
    assert settings.min_support is None
    assert settings.min_count is None
    assert settings.window is None
    assert settings.slide is None
    assert settings.top is None
    assert str(settings.effective_window) == "100000"
    assert str(settings.effective_slide) == "10000"
    assert settings.max_wait == 5000
    assert settings.grace == 5000
    assert settings.remine_every == 300_000
    assert settings.state_topic == "mfi.state"
    assert settings.dead_letter_topic == "mfi.dead-letter"
    assert settings.http == ("127.0.0.1", 9464)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("min_support", "0.07", Fraction(7, 100)),
        ("min_support", "0.1%", Fraction(1, 1000)),
        ("min_support", "1e-3", Fraction(1, 1000)),
        ("min_support", "1", 1),
        ("window", "10_000", WindowLength("baskets", 10_000)),
        ("window", "1h30m", WindowLength("ms", 5_400_000)),
        ("max_wait", "off", None),
        ("max_wait", "1.5s", 1500),
        ("grace", "0", 0),
        ("memory", "16MB", 16_000_000),
        ("memory", "2Gi", 2 << 30),
        ("memory", "1.5 GiB", 3 << 29),
        ("memory", "8.2MB", 8_200_000),
        ("memory", "4g", 4_000_000_000),
        ("memory", "100B", 100),
        ("start", "2027-01-02T13:00+01:00", NOON_MS),
        ("start", "2027-01-02 12:00", NOON_MS),
        ("start", "1798891200", NOON_MS),
        ("http", "[::1]:80", ("::1", 80)),
        ("http", "9000", ("127.0.0.1", 9000)),
        ("http", "0.0.0.0", ("0.0.0.0", 9464)),
        ("http", "off", None),
        ("fields", "a, join('-', [b, c])", ("a", "join('-', [b, c])")),
        ("delimiter", "tab", "\t"),
        ("delimiter", " ", " "),
        ("log_level", "DEBUG", "debug"),
    ],
)
def test_valid_values_are_parsed(name, text, expected):
    assert getattr(Settings(**{name: text}), name) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            ("min_support", text)
            for text in ("0", "-1%", "101%", "nan", "1e-999999999", "1,5%", "")
        ),
        *(("window", text) for text in ("0", "0s", "-5", "1.5", "5 weeks", "9" * 30)),
        *(("max_wait", text) for text in ("5", "0s", "0.1ms")),
        *(("http", text) for text in ("host:70000", "http://host:1", "")),
        *(("start", text) for text in ("yesterday", "1200", "1969-01-01")),
        ("group", "a b"),
        ("input_topic", ".."),
        ("encoding", "rot13"),
        *(("memory", text) for text in ("512", "1,5GB", "1GB500MB", "8Mbit", "0MB")),
        ("threads", "0"),
        ("schema_registry", "registry:8081"),
    ],
)
def test_invalid_value_error_names_the_flag(name, text):
    assert get_load_error({name: text}).startswith(f"{format_flag(name)}: ")


def test_integer_support_error_suggests_percentage_and_count():
    assert "5% or --min-count 5" in get_load_error({"min_support": "5"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"trends_topic": "itemsets"}, "--output-topic and --trends-topic must differ"),
        ({"basket_gap": "1s"}, "--basket-gap needs --basket-by"),
        ({"basket_by": "a", "basket_gap": "1s", "basket_every": "1m"}, "gap or --basket-every"),
        ({"remine_size": "landmark"}, "--remine-size must be"),
        ({"format": "avro"}, "needs --schema-registry"),
        ({"changes_after": "2"}, "needs --changes-topic"),
        ({"output_topic": "baskets"}, "--input-topic and --output-topic must differ"),
        ({"changes_topic": "mfi.state"}, "--changes-topic and the state topic"),
        ({"window": "1h", "slide": "100"}, "must be a duration"),
        ({"window": "landmark", "slide": "1m"}, "must be a count"),
        ({"window": "10", "slide": "11"}, "larger than --window 10"),
        ({"window": "10001s", "slide": "1s"}, "10,000 slides"),
    ],
)
def test_conflicting_settings_are_rejected(flags, message):
    assert message in get_load_error(flags)


@pytest.mark.parametrize(("window", "slide"), [("5", "1"), ("15m", "90s"), ("landmark", "10000")])
def test_default_slide(window, slide):
    assert str(Settings(window=window).effective_slide) == slide


@pytest.mark.parametrize("text", ["7", "1500ms", "90s", "36h", "30d", "landmark"])
def test_window_length_round_trips_through_text(text):
    assert str(WindowLength.parse(text)) == text


def test_range_bounds_are_parsed():
    assert RangeBound.parse("1200") == RangeBound(offsets=1200)
    assert RangeBound.parse("0:100, 1:250") == RangeBound(offsets={0: 100, 1: 250})
    assert RangeBound.parse("2027-01-02T12:00:00Z") == RangeBound(timestamp_ms=NOON_MS)
    with pytest.raises(ValueError, match="twice"):
        RangeBound.parse("0:1,0:2")


def test_precedence_is_flags_then_variables_then_toml(write_toml):
    config = write_toml(
        'group = "file"\ninput-topic = "file"\noutput_topic = "out"\nexclude = ["a,b"]'
    )
    environ = {"MFI_CONFIG": config, "MFI_GROUP": "env", "MFI_INPUT_TOPIC": "env", "MFI_TOP": ""}
    settings = load_settings({"group": "flag"}, environ)
    assert settings.group == "flag"
    assert settings.input_topic == "env"
    assert settings.output_topic == "out"
    assert settings.exclude == ("a,b",)
    assert settings.top is None


def test_threshold_replaces_both_thresholds_of_lower_precedence(write_toml):
    count_settings = load_settings({"min_count": "3"}, {"MFI_MIN_SUPPORT": "2%"})
    assert count_settings.min_support is None
    assert count_settings.min_count == 3
    support_settings = load_settings(
        {"config": write_toml("min-count = 3")}, {"MFI_MIN_SUPPORT": "2%"}
    )
    assert support_settings.min_support == Fraction(1, 50)
    assert support_settings.min_count is None


def test_toml_values_are_parsed_like_flags(write_toml):
    text = "min-support = 0.10000000000000000001\nwindow = 50\nstart = 2027-01-02T12:00:00Z"
    settings = load_settings({"config": write_toml(text + "\nheader = false")}, {})
    assert settings.min_support == Fraction(10**19 + 1, 10**20)
    assert settings.window == WindowLength("baskets", 50)
    assert settings.start == NOON_MS
    assert settings.header is False
    assert "grace in " in get_load_error({"config": write_toml("grace = 5")})
    assert "not valid TOML" in get_load_error({"config": write_toml("grace = 5s")})
    assert "Cannot read" in get_load_error({"config": write_toml("") + ".missing"})


def test_unused_settings_are_not_loaded_or_validated(write_toml):
    flags = {"config": write_toml('top = 3\nwindow = "1h"')}
    settings = load_settings(flags, {"MFI_SLIDE": "5"}, used_names={"top"})
    assert settings.top == 3
    assert settings.window is None


def test_unknown_name_error_suggests_the_closest_match(write_toml):
    assert get_load_error(environ={"MFI_MIN_SUPORT": "1%"}) == (
        "Unknown variable MFI_MIN_SUPORT. Did you mean MFI_MIN_SUPPORT?"
    )
    assert "Did you mean min-count?" in get_load_error({"config": write_toml("mincount = 1")})
    assert "MFI_X_SASL_PASSWORD" in get_load_error(environ={"MFI_SASL_PASSWORD": "hunter2"})
    assert "Did you mean MFI_HTTP?" in get_load_error(environ={"MFI_HTTP_PORT": "9000"})


def test_kubernetes_and_test_variables_are_ignored():
    suffixes = (
        "PORT",
        "STREAM_PORT",
        "SERVICE_HOST",
        "STREAM_SERVICE_PORT_HTTP",
        "PORT_80_TCP_ADDR",
    )
    environ = {f"MFI_{name}": "tcp://service:80" for name in (*suffixes, "TEST_BROKERS")}
    assert load_settings({}, environ) == Settings()


def test_properties_merge_from_every_source(write_toml, tmp_path):
    secrets_directory = tmp_path / "secrets"
    (secrets_directory / "..data").mkdir(parents=True)
    (secrets_directory / "..data" / "sasl.password").write_text("from a file \n")
    (secrets_directory / "sasl.password").symlink_to("..data/sasl.password")
    (secrets_directory / "sasl.username").write_text("file")
    config = write_toml('[X]\nsasl.password = "toml"\n"linger.ms" = 5\ncheck.crcs = true')
    settings = load_settings(
        {"config": config, "secrets_dir": str(secrets_directory), "x": ["client.id=a=b"]},
        {"MFI_X_SASL_USERNAME": "env", "MFI_X_CLIENT_ID": "env", "MFI_X_LOG__LEVEL": "3"},
    )
    assert settings.get_kafka_properties() == {
        "sasl.password": "from a file ",
        "sasl.username": "env",
        "client.id": "a=b",
        "linger.ms": "5",
        "check.crcs": "true",
        "log_level": "3",
    }


def test_registry_url_credentials_are_stored_as_secrets():
    settings = Settings(
        schema_registry="https://me:hunter%32@registry", x={"schema.registry.timeout": "5"}
    )
    assert settings.get_registry_properties() == {
        "url": "https://registry",
        "basic.auth.user.info": "me:hunter2",
        "timeout": "5",
    }
    assert settings.get_kafka_properties() == {}
    assert "hunter" not in f"{settings!r} {settings} {settings.model_dump()}"


def test_model_validation_error_contains_no_secret():
    values = {"x": {"sasl.password": "hunter2"}, "basket_gap": "1s"}
    with pytest.raises(ValidationError) as error_info:
        Settings(**values)
    assert "hunter2" not in "".join(traceback.format_exception(error_info.value))


@pytest.mark.parametrize(
    ("membership", "files", "expected_cores"),
    [
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "100000 100000"}, 1),
        ("3:cpu,cpuacct:/pod", {"cpu/cpu.cfs_quota_us": "900", "cpu/cpu.cfs_period_us": "1000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_core_count_is_capped_by_the_lowest_cgroup_quota(
    tmp_path, membership, files, expected_cores
):
    unlimited_cores = count_usable_cores(tmp_path)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert count_usable_cores(tmp_path) == (expected_cores or unlimited_cores)


def test_documented_settings_match_the_model():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    expected_prefixes = []
    for name, field in Settings.model_fields.items():
        default = field.default if type(field.default) in (str, int) else ""
        expected_prefixes.append(f"| `{format_flag(name)}` | {default} | {field.description}")
    rows = [line for line in manual.splitlines() if line.startswith("| `-")]
    assert len(rows) == len(expected_prefixes)
    for prefix in expected_prefixes:
        assert any(row.startswith(prefix) for row in rows), prefix
