"""The first format. A new catalog is made from `storage.db.schema`, so nothing leads here."""

revision = "1"
down_revision = None
