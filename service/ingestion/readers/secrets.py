"""Which of a folder's files may hold a secret, so that a sync leaves them out."""

import re
from pathlib import Path

from service.ingestion.readers.decoding import open_text
from storage.document import JSON_FILES, TABLES

_SECRET = r"secrets?|credentials?|passwords?|api[_-]?keys?|tokens?|env|kubeconfig"
_NAMES_A_SECRET = re.compile(rf"(?i)(^|[._-])({_SECRET})([._-]|$)")
_NAMES_A_LOGIN = re.compile(r"(?i)(^|[._-])(keys|jwks|cookies|storage.state|postman.environment|tfstate)([._-]|$)")
_ONLY_A_SECRET = re.compile(rf"(?i)(my[ _-]?)?({_SECRET})[\W\d_]*")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SETTINGS = (".json", ".jsonc", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".properties", ".xml", ".sh")
_PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\+[rn]|[\"'+,]|[\w-]+:[^\n]*+){1,64}+[A-Za-z0-9+/]{40}")
# A value with a letter and a digit and no space, which is no label, version, placeholder or address.
_SECRET_FIELD = re.compile(
    r"""(?ix) (?:password|passwd|secret|(?:api|secret|access|private)[_-]?key|(?:access|refresh|auth|api)[_-]?token)
    ["']?\s*+:\s*+["'] (?![$<{%^~]|https?:|\d++\.\d) (?=[^"'\s]*\d) (?=[^"'\s]*[a-z]) [^"'\s]{6,}+ ["']"""
)
_DESCRIBES_AN_API = re.compile(r'"(openapi|swagger)"\s*+:\s*+"\d')  # its passwords are examples


def is_for_secrets(file: Path) -> bool:
    """By its name alone."""
    return file.suffix.lower() in _SETTINGS and bool(_NAMES_A_SECRET.search(file.stem))


def holds_secrets(file: Path, file_name: str, text: str, encoding: str | None) -> bool:
    """For a file that is one document. A manual that only shows how a private key begins holds none."""
    suffix, name = Path(file_name).suffix.lower(), _CAMEL_HUMP.sub("_", Path(file_name).stem)
    if _PRIVATE_KEY.search(text):
        return True
    if suffix in (*TABLES, ".ods", ".odt", ".rtf"):
        return bool(_ONLY_A_SECRET.fullmatch(name))
    if suffix in (*JSON_FILES, ".log") and (_NAMES_A_SECRET.search(name) or _NAMES_A_LOGIN.search(name)):
        return True
    if suffix not in JSON_FILES:
        return False
    with open_text(file, encoding, []) as stream:  # a table of its records has parted the names from the values
        written = stream.read()
    return bool(_SECRET_FIELD.search(written)) and not _DESCRIBES_AN_API.search(written)
