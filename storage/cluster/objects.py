"""Segment files in an S3-compatible object store."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from storage.errors import StoreError, UnreachableError

_CONFIG = Config(
    connect_timeout=3,
    read_timeout=10,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=32,
    # Files carry their own checksums, and not every S3-compatible store knows the newer kinds.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_ENDING = ".safetensors"


@dataclass(frozen=True)
class StoredObject:
    key: str
    size: int
    written: datetime


class Objects:
    """Any thread may use it. After one call has raised UnreachableError, all do so at once until `check` succeeds."""

    def __init__(self, address: str, folder: str) -> None:
        if not (parts := re.fullmatch(r"s3://([\w.-]+)((?:/[^/]+)*)/?", address)):
            raise StoreError("--object-store takes s3://BUCKET or s3://BUCKET/PREFIX. AWS_ENDPOINT_URL names the host.")
        self._address, self._bucket, self._prefix = address, parts[1], f"{parts[2]}/{folder}/".removeprefix("/")
        self.down = False
        try:
            self._client = boto3.Session().client("s3", config=_CONFIG)
        except (BotoCoreError, ValueError) as error:
            raise StoreError(f"The object store {address} cannot be used: {error}") from error

    def _name(self, key: str) -> str:
        return f"{self._prefix}{key}{_ENDING}"

    @contextmanager
    def _calling(self, *, may_be_absent: bool = False, checking: bool = False) -> Iterator[None]:
        if self.down and not checking:  # or writers would fill the thread pool with time-outs, and hold up queries
            raise UnreachableError(f"The object store {self._address} is down.")
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            code = error.response.get("Error", {}).get("Code") if isinstance(error, ClientError) else None
            if not (may_be_absent and code in ("404", "NoSuchKey")):
                self.down = True
                raise UnreachableError(f"The object store {self._address} cannot be used: {error}") from error
        self.down = False

    def check(self) -> None:
        with self._calling(checking=True):
            self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    def has(self, key: str) -> bool:
        with self._calling(may_be_absent=True):
            self._client.head_object(Bucket=self._bucket, Key=self._name(key))
            return True
        return False

    def get(self, key: str) -> bytes | None:
        with self._calling(may_be_absent=True):
            return self._client.get_object(Bucket=self._bucket, Key=self._name(key))["Body"].read()
        return None

    def put(self, key: str, content: bytes) -> None:
        with self._calling():
            self._client.put_object(Bucket=self._bucket, Key=self._name(key), Body=content)

    def delete(self, keys: Collection[str]) -> None:
        for key in keys:
            with self._calling(may_be_absent=True):
                self._client.delete_object(Bucket=self._bucket, Key=self._name(key))

    def pages(self) -> Iterator[list[StoredObject]]:
        with self._calling():
            for page in self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix
            ):
                yield [
                    StoredObject(one["Key"][len(self._prefix) : -len(_ENDING)], one["Size"], one["LastModified"])
                    for one in page.get("Contents", ())
                    if one["Key"].endswith(_ENDING)
                ]
