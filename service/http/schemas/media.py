"""What stands for an image or a file in a tool's result.

An agent cannot take a result back, so a refusal would fail each later turn of its conversation too.
"""


def left_out(kind: str, warnings: list[str]) -> str:
    """Returns the note that the model gets in its place."""
    warnings.append(f"A tool's {kind} was left out, because the model reads only text. A note stands in its place.")
    return f"[The tool's {kind} was left out: you can read only text.]"
