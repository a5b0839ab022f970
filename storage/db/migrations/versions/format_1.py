"""The first format. A new catalog is made from `storage.schema`, so nothing leads here."""

revision = "1"
down_revision = None
