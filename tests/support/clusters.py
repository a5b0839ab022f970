"""Two replicas on a real Ray."""

from contextlib import contextmanager

from storage.cluster.address import ClusterAddress
from tests.support.servers import fresh_server


def flags(address):
    return ["--catalog", address.catalog, "--object-store", address.object_store]


@contextmanager
def cluster(backends, model, folder, *arguments):
    """Yields what `serving` does, with the store's `address`."""
    address = ClusterAddress(*backends.new_store())
    with fresh_server(model, folder, "--replicas", "2", *flags(address), *arguments) as client:
        client.address = address
        yield client


def objects(backends, address):
    """Their names by their segments' keys."""
    bucket, prefix = address.object_store.removeprefix("s3://").split("/")
    found = backends.s3.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/").get("Contents", ())
    return {one["Key"].rpartition("/")[2].partition(".")[0]: {"Bucket": bucket, "Key": one["Key"]} for one in found}


@contextmanager
def stopped(backend):
    backend.stop()
    try:
        yield
    finally:
        backend.start()
