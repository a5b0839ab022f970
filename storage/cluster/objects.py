"""Segment files in an S3-compatible object store."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from storage.errors import StoreError, UnreachableError
from storage.kv.references import in_parts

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
_DELETED_AT_ONCE = 1000  # S3's limit
_NO_BATCHES = (400, 405, 501)  # from a store that lacks DeleteObjects, or the checksum that boto3 sends with it

log = logging.getLogger(__name__)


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

    def _name(self, key: str, ending: str = _ENDING) -> str:
        return f"{self._prefix}{key}{ending}"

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

    def get(self, key: str, ending: str = _ENDING) -> bytes | None:
        with self._calling(may_be_absent=True):
            return self._client.get_object(Bucket=self._bucket, Key=self._name(key, ending))["Body"].read()
        return None

    def put(self, key: str, content: bytes, ending: str = _ENDING) -> None:
        with self._calling():
            self._client.put_object(Bucket=self._bucket, Key=self._name(key, ending), Body=content)

    def delete(self, keys: Collection[str]) -> set[str]:
        """Returns those that may still be there. A store that will not delete is not `down` for reads."""
        left, cause = set(keys), None
        for some in () if self.down else in_parts(keys, _DELETED_AT_ONCE):
            names = {self._name(key): key for key in some}
            try:
                refusals = self._delete(list(names))
            except (BotoCoreError, ClientError) as error:
                cause = str(error)
                break
            left -= {key for name, key in names.items() if name not in refusals}
            cause = next(iter(refusals.values()), cause)
        if cause:
            log.warning("%s objects stay in %s for now, as deleting failed: %s", len(left), self._address, cause)
        return left

    def _delete(self, names: list[str]) -> dict[str, str]:
        """The error for each object that is refused."""
        try:
            listed: Any = {"Objects": [{"Key": name} for name in names], "Quiet": True}
            errors = self._client.delete_objects(Bucket=self._bucket, Delete=listed).get("Errors", ())
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] not in _NO_BATCHES:
                raise
            for name in names:
                try:
                    self._client.delete_object(Bucket=self._bucket, Key=name)
                except ClientError as failure:
                    if failure.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
                        raise
            return {}
        return {one["Key"]: one["Code"] for one in errors if one["Code"] != "NoSuchKey"}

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
