"""A server with the default options, and its store. Each module that asks for them gets its own."""

import pytest

from tests.support.servers import serving


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def client(llama, folder):
    with serving(llama, folder) as client:
        yield client
