"""The product installed outside the checkout, as a user would install it."""

import re
import subprocess
import sys
from itertools import takewhile

import pytest

from tests.deploy.support import ROOT, http_get, run_command


@pytest.mark.soak
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installation(source, tmp_path):
    run_command(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip = tmp_path / "venv/bin/pip"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command(pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
        [package] = tmp_path.glob("*.whl")
    run_command(pip, "install", package, cwd=tmp_path)
    output = run_command(tmp_path / "venv/bin/mfi", "demo", "--seconds", "8", cwd=tmp_path)
    assert "+ arrived" in output
    assert "- left" in output
    assert ".[serve]" in output
    if source == "wheel":
        run_command(pip, "install", f"{package}[serve]", cwd=tmp_path)
        command = [tmp_path / "venv/bin/mfi", "demo", "--seconds", "2", "--keep-open"]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
            try:
                banner = "".join(takewhile(lambda line: "Ctrl-C" not in line, demo.stdout))
                port = int(re.search(r"http://127.0.0.1:(\d+)/", banner)[1])
                assert "Mike Bostock" in http_get(port, "/")
                assert '"item":"butter"' in http_get(port, "/api/suggest?item=bread")
                assert '"event":"new"' in http_get(port, "/api/trends")
            finally:
                demo.terminate()
