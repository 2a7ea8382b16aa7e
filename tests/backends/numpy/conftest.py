import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
from threadpoolctl import threadpool_limits

import headwise as hw
from headwise_numpy import _threads


@pytest.fixture(scope="session")
def eight_cores():
    """`with eight_cores(n)` runs the kernels on n threads, however few cores there are."""
    backend = hw.get_backend("numpy")

    @contextmanager
    def limited(threads):
        with mock.patch.object(_threads, "usable_cores", return_value=8), threadpool_limits(threads):
            assert backend.worker_count() == threads
            yield
        backend.worker_count()

    return limited


@pytest.fixture(scope="session")
def python():
    """Runs code in a new process, which must end well. A variable that is None is unset."""

    def run(code, cwd=None, **variables):
        environment = {name: value for name, value in (os.environ | variables).items() if value is not None}
        command = [sys.executable, "-c", code]
        result = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=400)
        assert result.returncode == 0, result.stderr
        return result

    return run
