"""A worker of an earlier release is killed in mid-stream, and the current one continues."""

from typing import NamedTuple

import pytest

from tests.support.environment import SHORT_SESSION_TIMEOUT
from tests.support.orders import WINDOWS, OrderGenerator, assert_results_match_oracle
from tests.support.releases import RELEASE_0_1_0, RELEASE_0_2_0, extract_release

pytestmark = pytest.mark.soak


class Release(NamedTuple):
    commit: str
    state_header: bytes
    """The magic bytes and format version of its state records."""
    has_filters_field: bool


RELEASES = [
    Release(RELEASE_0_1_0, b"MFI\x01", has_filters_field=False),
    Release(RELEASE_0_2_0, b"MFI\x02", has_filters_field=True),
]


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.commit)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def release_variables(release, tmp_path_factory):
    return extract_release(release.commit, tmp_path_factory.mktemp(release.commit))


@pytest.mark.parametrize("window", WINDOWS)
def test_no_result_is_lost_repeated_or_changed(environment, release, release_variables, window):
    environment.settings |= WINDOWS[window] | {"min_support": "3%", "x": SHORT_SESSION_TIMEOUT}
    environment.settings |= {"remine_every": "1s", "changes_topic": f"{environment.group}-changes"}
    generator = OrderGenerator(environment, partition_by_store=window == "partitioned")
    old_worker = environment.spawn_isolated_worker(release_variables).wait_for_state("working")
    with generator.send_in_background(batch_size=8 if window == "landmark" else 50):
        environment.wait_for_results(2, "remine")
        old_worker.kill()
        state_values = [
            message.value() for message in environment.read_topic(environment.state_topic)
        ]
        assert {value[:4] for value in state_values if value} == {release.state_header}
        new_worker = environment.spawn_worker()
        environment.wait_until(
            lambda: new_worker.get_metric("results_total", kind="remine") > 1, "new results"
        )
    generator.send_records(1000)
    results = assert_results_match_oracle(environment)
    assert ("filters" in results[0]) == release.has_filters_field
    assert "filters" in results[-1]
    key_flags = [f"--key={results[0]['key']}"] if results[0]["key"] else []
    assert environment.run_command("verify", *key_flags) == 0
    assert environment.run_command("verify", "--sequence=1", *key_flags) == 0
