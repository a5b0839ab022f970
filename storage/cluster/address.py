"""Where a cluster's store is. Importing this needs none of the `cluster` extra."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ClusterAddress:
    catalog: str = field(repr=False)
    """A PostgreSQL URL, which may hold a password."""
    object_store: str
    """s3://bucket/prefix. The endpoint and the keys come from the AWS_* environment."""
