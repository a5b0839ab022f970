import os

import pytest

from benchmarks import backends as processes
from storage.cluster.address import ClusterAddress


@pytest.fixture(scope="session")
def backends():
    if not all(map(processes.program, ("postgres", "weed"))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs PostgreSQL and SeaweedFS.")
    with processes.running() as running, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))]:
            patch.delenv(name)
        for name, value in running.environment.items():
            patch.setenv(name, value)
        yield running


@pytest.fixture
def address(backends):
    return ClusterAddress(*backends.new_store())
