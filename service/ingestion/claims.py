"""Which stored documents an upload's files may replace."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from service.errors import RequestError
from storage.document import WITH_ROWS, Document
from storage.origins import clash, describe, given_source, named_source


@dataclass(frozen=True)
class UploadSource:
    """From the form. Without a name, each file is a source of its own.

    Files of one name under different prefixes are different files.
    """

    name: str | None
    id_prefix: str

    def _source_of(self, file: str) -> str:
        """What all origins of the file's source start with."""
        if self.name is None:
            return named_source(self.id_prefix + file)
        return given_source(self.name)

    def origin_of(self, file: str) -> str:
        within_source = file if self.name is None else self.id_prefix + file
        return self._source_of(file) + within_source

    def tables(self, documents: Sequence[Document]) -> set[str]:
        """The origins that may have had other rows. A table that is now one document is among them."""
        files = {str(document.source) for document in documents}
        return {self.origin_of(file) for file in files if file.lower().endswith(WITH_ROWS)}

    def claim(
        self, documents: Sequence[Document], holders: Mapping[str, str | None]
    ) -> tuple[list[Document], list[str]]:
        """The documents with their origins, and warnings. `holders` has the origins of the ids that are stored.

        An id may pass between two files of one source, or of one upload. The store checks that it has not moved since.
        """
        uploaded = {self.origin_of(str(document.source)) for document in documents}
        claimed = []
        taken_over = Counter[tuple[str, str]]()
        for document in documents:
            name, file = str(document.id), str(document.source)
            holder = holders.get(name, self.origin_of(file))
            if holder not in uploaded:
                if holder is None or not holder.startswith(self._source_of(file)):
                    raise RequestError(f"{file:.1024}: {clash(name, holder, file)}.", param="file", code="id_taken")
                taken_over[file, holder] += 1
            claimed.append(replace(document, origin=self.origin_of(file), replaces=holder))
        warnings = [
            f"{file}: replaces {count:,} of the documents from {describe(holder)}, and leaves any others."
            for (file, holder), count in taken_over.items()
        ]
        return claimed, warnings
