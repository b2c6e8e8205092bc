"""The command-line layer, with the functions that implement the commands replaced by stubs."""

import io
import json
import os
import signal
import subprocess
import sys
from collections import namedtuple
from fractions import Fraction

import pytest

import mfi_core
from mfi_core import LimitError
from mfi_worker.config import RangeBound
from mfi_worker.model.errors import FatalError

RESULT = {
    "kind": "window",
    "key": None,
    "sequence": 1,
    "target": "maximal",
    "min_count": 2,
    "window": {"baskets": 4},
    "itemsets": [{"items": ["bread", "butter"], "count": 3, "support": 0.75}],
}
SERIALIZED_RESULT = json.dumps(RESULT).encode()
COMMANDS = ("demo", "run", "reset", "send", "tail", "serve", "mine", "remine", "verify")


@pytest.fixture
def stub(monkeypatch):
    """Returns a function that stubs `mfi_worker.<path>` to return or raise `outcome`.

    That function returns the list to which the stub appends the arguments of each call.
    """

    def install_stub(path, outcome):
        calls = []

        def record_call(*arguments, **_):
            calls.append(arguments)
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome

        monkeypatch.setattr(f"mfi_worker.{path}", record_call)
        return calls

    return install_stub


@pytest.fixture
def basket_file(tmp_path):
    path = tmp_path / "baskets.dat"
    path.write_text("1 2\n")
    return path


def start_python(script):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script], text=True, **pipes)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_without_secrets(mfi, monkeypatch, command):
    monkeypatch.setenv("MFI_X_SASL_PASSWORD", "hunter2")
    assert command in mfi("--help").out
    completed = mfi(command, "--help")
    assert completed.code == 0
    assert f"Usage: mfi {command}" in completed.out
    assert "hunter2" not in completed.out


def test_help_lists_only_the_settings_of_the_command(mfi):
    mine_help = mfi("mine", "--help").out
    tail_help = mfi("tail", "--help").out
    assert "--min-support" in mine_help
    assert "--brokers" not in mine_help
    assert "--min-support" not in tail_help
    assert "--brokers" in tail_help


@pytest.mark.parametrize(
    ("arguments", "heavy_module"), [(["--help"], "pydantic"), (["mine", "--help"], "numpy")]
)
def test_help_does_not_import_heavy_modules(arguments, heavy_module):
    script = f"import sys, mfi_worker.cli as cli; cli.main({arguments}); print(*sys.modules)"
    modules = start_python(script).communicate()[0].splitlines()[-1].split()
    assert "cyclopts" in modules
    assert not {heavy_module, "numba", "confluent_kafka"} & set(modules)


def test_package_runs_as_a_module():
    process = subprocess.run([sys.executable, "-m", "mfi_worker", "mien"], capture_output=True)
    assert process.returncode == 2
    assert b'Did you mean "mine"?' in process.stderr


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("mine - --min-suport 1%", "Did you mean --min-support?"),
        ("mine - --min-support 5", "5% or --min-count 5"),
        ("mine - --slide 5", "--slide needs --window"),
        ("mine - --supports 5%", "--supports needs --sweep"),
        ("mine - --sweep --supports 5", "did you mean 5%?"),
        ("mine missing.dat", "No such file: missing.dat"),
        ("run --basket-by id", "--basket-by needs --basket-gap or --basket-every"),
        ("run --format csv", "--format csv is for files"),
        ("remine --from 9 --to 2", "--from 9 is after --to 2"),
        ("remine --to soon", "--to: 'soon' is not a time"),
        ("demo --seconds 0", "--seconds must be at least 1"),
    ],
)
def test_usage_error_exits_with_code_2(mfi, command_line, message):
    completed = mfi(*command_line.split())
    assert completed.code == 2
    assert completed.out == ""
    assert message in completed.err


def test_misspelled_variable_is_rejected(mfi, monkeypatch):
    monkeypatch.setenv("MFI_WINDW", "5")
    completed = mfi("mine", "-")
    assert completed.code == 2
    assert "Did you mean MFI_WINDOW?" in completed.err


@pytest.mark.parametrize(
    "command_line",
    [
        "-X sasl.password=hunter2 --basket-gap 1s",
        "-X sasl.password hunter2",
        "-X sasl.password:hunter2",
        "-X=sasl.password=hunter2 --top x",
        "-x sasl.password=hunter2",
        "-xsasl.password=hunter2",
        "--sasl-password=hunter2",
        "--sasl-password hunter2",
        "--brokers me:hunter2@host",
        "--schema-registry me:hunter2@host",
    ],
)
def test_usage_errors_contain_no_secret(mfi, command_line):
    completed = mfi("reset", *command_line.split())
    assert completed.code == 2
    assert "hunter2" not in completed.out + completed.err


def test_mine_forwards_flags_and_writes_json_unchanged(mfi, stub, basket_file, monkeypatch):
    calls = stub("cli.mining.mine_file", [(SERIALIZED_RESULT, [])] * 2)
    monkeypatch.setenv("MFI_MIN_SUPPORT", "5%")
    flags = "--json --min-count 2 --exclude a*,b --exclude null --no-header --items none"
    completed = mfi("mine", basket_file, *flags.split())
    assert completed.code == 0
    assert completed.out.encode() == (SERIALIZED_RESULT + b"\n") * 2
    assert completed.err == ""
    ((path, settings, _),) = calls
    assert path == str(basket_file)
    assert settings.min_count == 2
    assert settings.min_support is None
    assert settings.exclude == ("a*", "b", "null")
    assert settings.header is False
    assert settings.items == "none"


def test_mine_prints_a_table_and_a_compilation_notice(mfi, stub, monkeypatch):
    stub("cli.mining.mine_file", [(SERIALIZED_RESULT, [])])
    monkeypatch.setattr(mfi_core, "are_kernels_cached", lambda: False)
    completed = mfi("mine", "-", "--http", "off")
    assert "    3   75.00%  bread, butter\n" in completed.out
    assert "Compiling" in completed.err
    assert "mfi mine has no use for it: --http" in completed.err


def test_sweep_prints_a_table_or_json(mfi, stub, basket_file):
    Row = namedtuple("Row", "support min_count itemsets longest mean_size seconds examples")
    calls = stub("cli.mining.sweep_supports", [Row(0.05, 50, 1200, 4, 2.5, 0.25, [("a",)])])
    table = mfi("mine", basket_file, "--sweep", "--supports", "5%,0.005").out
    assert table.splitlines()[-1].split() == ["5%", "50", "1,200", "4", "2.5", "0.25", "a"]
    assert json.loads(mfi("mine", basket_file, "--sweep", "--json").out)["itemsets"] == 1200
    assert [call[2] for call in calls] == [[Fraction(1, 20), Fraction(1, 200)], None]


def test_remine_takes_a_range_and_uses_hmine(mfi, stub, monkeypatch):
    calls = stub("cli.mining.remine_range", [SERIALIZED_RESULT])
    monkeypatch.setenv("MFI_WINDOW", "10")
    assert mfi("remine", "--from", "0:1,1:2", "--to", "90").code == 0
    ((settings, start, end, _),) = calls
    assert start == RangeBound(offsets={0: 1, 1: 2})
    assert end == RangeBound(offsets=90)
    assert settings.algorithm == "hmine"
    assert settings.window is None


def test_verify_forwards_options_and_escapes_control_characters(mfi, stub):
    calls = stub("cli.mining.verify_result", "It is right.")
    assert mfi("verify", "--sequence", 7, "--key", "null").out == "It is right.\n"
    assert calls[0][1:4] == (7, "null", "window")
    stub("cli.mining.verify_result", FatalError("It differs: \x1b[2J"))
    completed = mfi("verify")
    assert completed.code == 1
    assert completed.err == "Error: It differs: \\x1b[2J\n"


@pytest.mark.parametrize(
    ("flags", "answer", "exit_code"),
    [([], "y\n", 0), ([], "\n", 1), ([], "", 2), (["--yes"], "", 0)],
)
def test_reset_requires_confirmation(mfi, stub, monkeypatch, flags, answer, exit_code):
    calls = stub("kafka.reset.reset_group", "Done.")
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    assert mfi("reset", *flags).code == exit_code
    assert len(calls) == (exit_code == 0)


def test_limit_error_and_interrupt_print_no_traceback(mfi, stub):
    stub("cli.mining.mine_file", LimitError("too many itemsets"))
    assert vars(mfi("mine", "-")) == {"code": 1, "out": "", "err": "Error: too many itemsets\n"}
    stub("cli.mining.mine_file", KeyboardInterrupt())
    assert vars(mfi("mine", "-")) == {"code": 130, "out": "", "err": ""}


def test_fatal_error_is_logged_as_json_with_json_log_format(mfi, stub, capsys):
    stub("runtime.worker.run_worker", FatalError("no topic"))
    with pytest.raises(SystemExit, match="1"):
        mfi("run", "--log-format", "json")
    assert json.loads(capsys.readouterr().err)["message"] == "no topic"


WORKER_SCRIPT = """
import sys, time, types
import mfi_core
from mfi_worker.cli import main

def compile_kernels():
    print("ready", flush=True)
    # Short sleeps: a signal that arrives just before a sleep is handled only after it.
    for _ in range(6000):
        time.sleep(0.01)

def run_worker(settings, stop, load_kernels):
    {body}

mfi_core.compile_kernels = compile_kernels
sys.modules["mfi_worker.runtime.worker"] = types.SimpleNamespace(run_worker=run_worker)
sys.exit(main(["run"]))
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    ("body", "expected_output"),
    [("print('ready', flush=True); stop.wait(); print('bye')", "bye\n"), ("load_kernels()", "")],
)
def test_signal_stops_the_worker_with_exit_code_0(signal_number, body, expected_output):
    with start_python(WORKER_SCRIPT.format(body=body)) as process:
        assert process.stdout.readline() == "ready\n"
        os.kill(process.pid, signal_number)
        assert process.communicate(timeout=30) == (expected_output, "")
    assert process.returncode == 0


def test_closed_pipe_exits_without_an_error():
    with start_python(WORKER_SCRIPT.format(body="while True: print('ready')")) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == ""
        assert process.wait() == 0


def test_tail_applies_the_output_filters(mfi, stub):
    itemsets = [{"items": list(items), "count": 3, "support": 0.75} for items in ("a", "bc", "de")]
    stub("cli.topics.read_results", [RESULT | {"itemsets": itemsets}])
    completed = mfi("tail", "--json", "--min-size", 2, "--top", 1)
    expected_fields = {
        "itemsets": [itemsets[1]],
        "total_itemsets": 3,
        "filters": {"min_size": 2, "top": 1},
    }
    assert json.loads(completed.out) == RESULT | expected_fields
    assert completed.err == ""


def test_tail_ranks_rules_and_writes_csv(mfi, stub):
    measures = {"count": 3, "support": 0.75, "confidence": 1.0}
    rules = [
        {"antecedent": ["a"], "consequent": [str(lift)], **measures, "lift": lift}
        for lift in (1, 2)
    ]
    stub("cli.topics.read_results", [RESULT | {"rules": rules}, RESULT])
    completed = mfi("tail", "--csv", "rules", "--rank-by", "lift", "--top", 1)
    assert completed.out.splitlines()[1:] == ['"window","",1,"","",4,"a","2",2,3,0.75,1.0,2']
    assert completed.code == 1
    assert "Run the worker with --min-confidence" in completed.err
