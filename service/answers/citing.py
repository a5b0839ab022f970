"""Adds each sentence's citation to an answer's deltas, once the sentence has ended."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from service.answers.answering import Delta, Ending
from service.answers.reasoning import ReasoningParser
from service.citations.overlap import Overlap
from service.citations.sentences import LONGEST, sentences_of
from service.citations.sources import Citation
from service.prompts.messages import Run


async def with_citations(
    pieces: AsyncGenerator[Delta | Ending], read_context: Callable[[], Overlap], thoughts: ReasoningParser
) -> AsyncGenerator[Delta | Ending]:
    """For one choice. The context is read off the event loop, and not before the first sentence has ended.

    `thoughts` finds a thinking block that has been left in the text, which is not cited.
    """
    context = functools.cache(read_context)
    text, length = "", 0  # the part that is still to be cited, and the length of all so far

    def cite(runs: Sequence[Run]) -> list[Citation]:
        passed = length - len(text)
        return [Citation((passed + start, passed + end), context().trace(text[start:end])) for start, end in runs]

    async with aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, Ending) or not (piece.text or piece.calls or piece.finish):
                yield piece
                continue
            text += thoughts.add(piece.text, final=bool(piece.calls or piece.finish))[1]
            length += len(piece.text)
            runs = list(sentences_of(text, may_be_wrapped=False))
            if piece.calls or piece.finish or (not runs and len(text) > LONGEST):
                done = len(text)
            else:  # the last may go on
                runs = runs[:-1]
                done = runs[-1][1] if runs else 0
            citations = await asyncio.to_thread(cite, runs) if runs else []
            text = text[done:]
            yield replace(piece, citations=citations)
