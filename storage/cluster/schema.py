"""The tables that a cluster's catalog has beside those of any other."""

import sqlalchemy as sa

from storage.db.schema import TEXT

tables = sa.MetaData()
# One row. It names this catalog's folder of objects, so that two catalogs on one bucket never remove each other's.
cluster = sa.Table("cluster", tables, sa.Column("id", TEXT, primary_key=True))
# Each replica's disk, the Ray Serve replica that has it now, and when that was last heard of.
disks = sa.Table(
    "disks",
    tables,
    sa.Column("id", TEXT, primary_key=True),
    sa.Column("replica", TEXT, nullable=False),
    sa.Column("seen", sa.DateTime(timezone=True), nullable=False),
)
# The segments on each disk. Once one is `due`, its disk is to check that something still uses it.
copies = sa.Table(
    "copies",
    tables,
    sa.Column("key", TEXT, primary_key=True),
    sa.Column("disk", TEXT, primary_key=True, index=True),
    sa.Column("due", sa.DateTime(timezone=True), index=True),
)
