"""Entry point of `python -m mfi_worker`."""

import sys

from mfi_worker.cli import main

sys.exit(main())
