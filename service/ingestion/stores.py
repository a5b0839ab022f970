"""Opens a store with the settings that a command was given."""

import logging
from pathlib import Path
from typing import cast

from blender.profile import Profile
from blender.settings import KVDtype
from storage.catalog.catalog import Catalog
from storage.cluster.address import ClusterAddress
from storage.db.sqlite import CATALOG
from storage.errors import NoStoreError, StoreError

log = logging.getLogger(__name__)


def open_store(store: Path | ClusterAddress, *, create: bool = True) -> Catalog:
    """For a command. A server in a cluster also has a folder of its own."""
    if isinstance(store, ClusterAddress):
        from storage.cluster.catalog import SharedCatalog

        return SharedCatalog(store, None, create=create)
    if not (create or (store / CATALOG).is_file()):
        raise NoStoreError(f"There is no store in {store}.")
    return Catalog(store)


def kv_dtype_for(catalog: Catalog, given: KVDtype | None, profile: Profile) -> KVDtype:
    return given or cast(KVDtype | None, catalog.settings().kv_dtype) or profile.kv_dtype


def apply_settings(catalog: Catalog, kv_dtype: KVDtype, max_size: int | None) -> None:
    """For a process that is about to write. A store keeps the first KV dtype that it is used with, and the last cap."""
    stored_dtype = catalog.settings().kv_dtype
    if stored_dtype is None:
        catalog.settings(kv_dtype=kv_dtype)
    elif stored_dtype != kv_dtype:
        log.warning("The store's own KV dtype is %s. What it holds in that is of no use as %s.", stored_dtype, kv_dtype)
    if max_size is not None:
        catalog.settings(max_size=max_size)
    try:
        catalog.disk.trim(each_tenant=True)
        catalog.tidy(after_crash=catalog.disk.clear_incoming())
    except StoreError as error:  # a server on a full disk can still answer
        log.warning("%s", error)
