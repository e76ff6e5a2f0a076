"""The pytest plugin of each rank: one rank reports, and a failure or a hang on any rank ends the whole job."""

import faulthandler
import io
import os
import time

import pytest
from mpi4py import MPI

SECONDS_PER_TEST = float(os.environ.get("SECONDS_PER_TEST", "40"))


class Rank:
    def __init__(self):
        # Taken while pytest captures nothing.
        self.stderr = os.fdopen(os.dup(2), "w")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session):
        if MPI.COMM_WORLD.rank:
            session.config.get_terminal_writer()._file = io.StringIO()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        # Unlike a signal handler or a Python thread, this works while C code holds the GIL.
        faulthandler.dump_traceback_later(SECONDS_PER_TEST, exit=True, file=self.stderr)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def pytest_runtest_logreport(self, report):
        if report.failed:
            heading = f"FAILED on rank {MPI.COMM_WORLD.rank}: {report.nodeid}"
            print("", report.longreprtext, report.capstderr, heading, sep="\n", file=self.stderr, flush=True)
            # An abort drops whatever output the launcher has not passed on yet.
            time.sleep(0.2)
            MPI.COMM_WORLD.Abort(1)

    pytest_collectreport = pytest_runtest_logreport
