"""Run a command on the emulated device."""

import os
import sys

from tests import emulator

if len(sys.argv) < 2:
    sys.exit(f"usage: python -m tests.emulator COMMAND...\n\n{emulator.__doc__}")
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | emulator.environment())
