"""The source of earlier releases, extracted from the repository's history."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
RELEASE_0_1_0 = "55b38a1"
RELEASE_0_2_0 = "8039d2a"


def extract_release(commit, directory):
    """Extracts `commit` into `directory`, and returns the environment variables that run it.

    With those variables, `python -m mfi_worker` is that release. Its kernels are compiled here, so
    that no test's timeout includes that. Skips the test if the commit is missing, as in a shallow
    clone.
    """
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.skip(f"the repository has no commit {commit}")
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    variables = {
        "PYTHONPATH": f"{directory}/core:{directory}/worker",
        "NUMBA_CACHE_DIR": str(directory),
    }
    command = [sys.executable, "-c", "import mfi_core; mfi_core.compile_kernels()"]
    subprocess.run(command, env=os.environ | variables, check=True)
    return variables
