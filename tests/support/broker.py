"""A real single-node Apache Kafka, run from its own jars. `make broker` runs this module."""

import fcntl
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# Not 4.3 or 4.4.0, which can lose the end of a transaction in a restart (KAFKA-20734).
KAFKA_VERSION = "4.2.2"
OLDER_KAFKA_VERSION = "3.9.1"
CACHE_DIRECTORY = (
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mfi-stream-tests"
)
START_TIMEOUT_SECONDS = 120

POM_TEMPLATE = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>mfi</groupId><artifactId>broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
      <version>{version}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""

# The first-tier compiler and the serial collector leave the cores to the code under test.
JVM_OPTIONS = ["-Xms128m", "-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]

SINGLE_NODE_PROPERTIES = {
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "auto.create.topics.enable": "false",
}

# Compaction, retention and timeouts take effect within about a second, for tests to observe.
SHORT_INTERVAL_PROPERTIES = {
    "log.cleaner.backoff.ms": 500,
    "log.cleaner.dedupe.buffer.size": 16 << 20,
    "log.initial.task.delay.ms": 500,
    "log.retention.check.interval.ms": 1000,
    "log.segment.delete.delay.ms": 1000,
    "group.min.session.timeout.ms": 500,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
    # A killed broker may register again only once its old session has ended.
    "broker.session.timeout.ms": 4000,
    "broker.heartbeat.interval.ms": 500,
    # Tests send records dated years back and hours ahead.
    "log.retention.ms": -1,
    "log.message.timestamp.after.max.ms": 2**63 - 1,
}


class KafkaUnavailableError(Exception):
    """This machine cannot fetch or run Kafka's jars."""


def fetch_jars(version=KAFKA_VERSION):
    """Returns the directory of Kafka's jars, fetched with Maven on first use."""
    directory = CACHE_DIRECTORY / f"kafka-{version}"
    if (
        not shutil.which("java")
        or subprocess.run(["java", "--version"], capture_output=True).returncode
    ):
        raise KafkaUnavailableError("a real Kafka needs Java")
    if directory.exists():
        return directory
    if not shutil.which("mvn"):
        raise KafkaUnavailableError("fetching Kafka's jars needs Maven")
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (
        (CACHE_DIRECTORY / "lock").open("w") as lock,
        tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as build_directory,
    ):
        # Tests run in several processes, and two runs of Maven can corrupt its repository.
        fcntl.flock(lock, fcntl.LOCK_EX)
        Path(build_directory, "pom.xml").write_text(POM_TEMPLATE.format(version=version))
        command = ["mvn", "-B", "-q", "dependency:copy-dependencies", "-DincludeScope=runtime"]
        maven = subprocess.run(command, cwd=build_directory, capture_output=True, text=True)
        if maven.returncode:
            raise KafkaUnavailableError(
                f"Maven could not fetch Kafka's jars:\n{maven.stdout[-1000:]}"
            )
        with suppress(OSError):  # Another test run has already fetched them.
            Path(build_directory, "target", "dependency").rename(directory)
    return directory


def find_free_port():
    """Returns a port below the ephemeral range, where no client can bind it during a restart."""
    # Each process of a test run has ports of its own.
    process_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    for port in random.SystemRandom().sample(range(20_000 + process_index % 8, 32_000, 8), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no free port on the loopback address")


class Broker:
    """A broker that keeps its data in `directory`. A `with` block starts it, then kills it.

    `properties` are server properties; a change to them applies from the next start.
    """

    def __init__(self, directory, properties=None, port=None, version=KAFKA_VERSION):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.address = f"127.0.0.1:{port or find_free_port()}"
        self.log_path = self.directory / "broker.log"
        self.process = None
        self._java_command = [
            "java",
            *JVM_OPTIONS,
            "-cp",
            f"{fetch_jars(version)}/*:{self.directory}",
        ]
        self._config_path = self.directory / "server.properties"
        self._format_options = []
        controller = f"127.0.0.1:{find_free_port()}"
        self.properties = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "log.dirs": self.directory / "data",
            "listeners": f"CLIENT://{self.address},CONTROLLER://{controller}",
            "listener.security.protocol.map": "CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "inter.broker.listener.name": "CLIENT",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{controller}",
            **SINGLE_NODE_PROPERTIES,
            **SHORT_INTERVAL_PROPERTIES,
            **(properties or {}),
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Returns once the broker serves clients."""
        self._config_path.write_text(
            "".join(f"{name}={value}\n" for name, value in self.properties.items())
        )
        if not (self.directory / "data").exists():
            self._format_storage()
        with self.log_path.open("w") as log_file:
            self.process = subprocess.Popen(
                [*self._java_command, "kafka.Kafka", self._config_path],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
            )
        try:
            self._wait_until_started()
        except BaseException:
            self.kill()
            raise

    def stop(self):
        """Shuts down cleanly."""
        self._stop_with_signal(signal.SIGTERM)

    def kill(self):
        """Crashes the broker with SIGKILL."""
        self._stop_with_signal(signal.SIGKILL)

    def set_producer_quota(self, client_id, bytes_per_second):
        """Throttles the uploads of all producers with `client_id` to `bytes_per_second`."""
        command = ["kafka.admin.ConfigCommand", "--bootstrap-server", self.address, "--alter"]
        command += ["--entity-type", "clients", "--entity-name", client_id]
        command += ["--add-config", f"producer_byte_rate={bytes_per_second}"]
        completed = subprocess.run([*self._java_command, *command], capture_output=True, text=True)
        if completed.returncode:
            raise RuntimeError(f"Kafka could not set the quota:\n{completed.stderr[-3000:]}")

    def _format_storage(self):
        command = ["kafka.tools.StorageTool", "format", "-t", "bWZpLXN0cmVhbS10ZXN0cw"]
        command += ["-c", self._config_path, *self._format_options]
        completed = subprocess.run([*self._java_command, *command], capture_output=True, text=True)
        if completed.returncode:
            raise RuntimeError(f"Kafka could not format its storage:\n{completed.stderr[-3000:]}")

    def _wait_until_started(self):
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while b"Kafka Server started" not in self.log_path.read_bytes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Kafka did not start:\n{self.log_path.read_text()[-3000:]}")
            time.sleep(0.1)

    def _stop_with_signal(self, signal_number):
        if self.process:
            self.process.send_signal(signal_number)
            self.process.wait()
            self.process = None


class SecuredBroker(Broker):
    """SASL_SSL with SCRAM-SHA-512 and ACLs. `admin` may do anything, other users nothing yet."""

    def __init__(self, directory):
        super().__init__(directory)
        self.certificate = self.directory / "certificate.pem"
        self.passwords = {user: f"{user}-{os.urandom(8).hex()}" for user in ("admin", "worker")}
        for user, password in self.passwords.items():
            credential = f"SCRAM-SHA-512=[name={user},password={password}]"
            self._format_options += ["--add-scram", credential]
        self.properties |= {
            "listeners": f"{self.properties['listeners']},INNER://127.0.0.1:{find_free_port()}",
            "listener.security.protocol.map": (
                "CLIENT:SASL_SSL,CONTROLLER:PLAINTEXT,INNER:PLAINTEXT"
            ),
            "inter.broker.listener.name": "INNER",
            "sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.client.scram-sha-512.sasl.jaas.config": (
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
            ),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            # The broker is anonymous to itself, on the two listeners that clients do not use.
            "super.users": "User:admin;User:ANONYMOUS",
            **self._create_certificate(),
        }

    def get_client_properties(self, user="admin"):
        """Returns the librdkafka properties, besides the address, that authenticate `user`."""
        return {
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self.certificate),
            "sasl.mechanism": "SCRAM-SHA-512",
            "sasl.username": user,
            "sasl.password": self.passwords[user],
        }

    def _create_certificate(self):
        keystore = self.directory / "keystore.p12"
        password = os.urandom(8).hex()
        keytool = ["keytool", "-keystore", keystore, "-storepass", password, "-alias", "broker"]
        subject = ["-dname", "CN=localhost", "-ext", "SAN=ip:127.0.0.1,dns:localhost"]
        for arguments in (
            ["-genkeypair", "-keyalg", "EC", *subject],
            ["-exportcert", "-rfc", "-file", self.certificate],
        ):
            subprocess.run([*keytool, *arguments], check=True, capture_output=True)
        return {
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": keystore,
            "ssl.keystore.password": password,
        }


class ManagedBroker(Broker):
    """Like Amazon MSK: a policy on topics, and a second listener that takes only IAM tokens."""

    def __init__(self, directory):
        super().__init__(directory)
        if not shutil.which("javac"):
            raise KafkaUnavailableError("a broker's plug-ins need a JDK")
        sources = Path(__file__).parent.glob("*.java")
        subprocess.run(
            ["javac", "-cp", fetch_jars() / "*", "-d", self.directory, *sources], check=True
        )
        self.iam_address = f"127.0.0.1:{find_free_port()}"
        iam_prefix = "listener.name.iam.oauthbearer.sasl"
        self.properties["listeners"] += f",IAM://{self.iam_address}"
        self.properties["listener.security.protocol.map"] += ",IAM:SASL_PLAINTEXT"
        self.properties |= {
            "create.topic.policy.class.name": "NoTuningPolicy",
            "sasl.enabled.mechanisms": "OAUTHBEARER",
            f"{iam_prefix}.server.callback.handler.class": "IamTokenCheck",
            f"{iam_prefix}.jaas.config": (
                "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;"
            ),
        }


def main():
    """Runs a broker with empty storage until interrupted, on port 9092 or the one given."""
    port = int(sys.argv[1]) if sys.argv[1:] else 9092
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Kafka's default, so that any client can start producing at once.
    properties = {"auto.create.topics.enable": "true"}
    try:
        with (
            tempfile.TemporaryDirectory() as directory,
            Broker(directory, properties, port) as broker,
        ):
            print(f"Kafka {KAFKA_VERSION} is up on {broker.address}. Ctrl-C stops it.", flush=True)
            sys.exit(f"Kafka exited with status {broker.process.wait()}")
    except (KafkaUnavailableError, RuntimeError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
