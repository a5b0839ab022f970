"""The varied prompts that `calibrate` fits a correction on. They need no questions and no labels."""

import itertools
import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from blender.engine.runtime import Runtime
from blender.profile import Correction
from blender.prompt import Prompt
from blender.work import Work
from service.ingestion.stores import open_store
from service.measure.calibration import regression
from service.measure.questions.question import SYSTEM, Question
from service.measure.settings import StoreSource
from service.measure.trials.laboratory import Laboratory
from service.measure.trials.stored import precompute_all
from service.prompts.builder import PromptBuilder
from storage.document import Document, Passage

_ROOM = 64  # for the template and the question
_DOCUMENTS = 400
_LISTED = 20_000
_CHARACTERS_A_DOCUMENT = 40_000
_SYSTEMS = (
    "You are a helpful assistant.",
    "Answer from the context below. If it does not hold the answer, say that you do not know. Keep it short.",
    "",
    "You work at a help desk. The user sends search results and then asks something.\n\nRules:\n"
    "- Rely on the results alone, and name the one that you used.\n- Be polite and write plain English.",
    "Read the passages, then reply in one sentence.",
)

Sized = tuple[Passage, int]

log = logging.getLogger(__name__)


def stored_documents(source: StoreSource) -> list[Document]:
    """A sample from the collection, or if the tenant has none of that name, from all of theirs."""
    is_new = source.folder.is_dir() and not any(source.folder.iterdir())  # as a container's volume is at first
    found = [] if is_new else _sample_store(source)
    if not found:
        log.warning("The store in %s has no documents of the tenant %r to fit on.", source.folder, source.tenant)
    return found


def _sample_store(source: StoreSource) -> list[Document]:
    with closing(open_store(source.folder, create=False)) as catalog:
        names = list(catalog.collections(source.tenant))
        if source.collection in names:
            names = [source.collection]
        listed = ((name, listing.id) for name in names for listing in catalog.listings(source.tenant, name))
        ids = list(itertools.islice(listed, _LISTED))
        chosen = random.Random(0).sample(ids, min(len(ids), _DOCUMENTS))
        documents: list[Document] = []
        for name, document_id in chosen:
            documents += catalog.get(source.tenant, name, [document_id]).values()
        return documents


def fitting_prompts(
    laboratory: Laboratory, documents: Iterable[Sequence[Document]], longest: int, shares: Sequence[float]
) -> Work[list[Prompt]]:
    """The user's `documents` and the built-in ones take turns at filling a prompt, and each tops the other up."""
    builder = laboratory.builder
    chance = random.Random(0)
    users, built_in = (list(_passages(builder, source)) for source in documents)
    first_system = SYSTEM if laboratory.system is None else laboratory.system
    systems = itertools.cycle([first_system, *_SYSTEMS])
    prompts = []
    for number, (share, system_prompt) in enumerate(zip(shares, systems, strict=False)):
        yield None
        sources = (built_in, users) if number % 3 == 2 else (users, built_in)
        offered = dict(pair for source in sources for pair in chance.sample(source, len(source)))
        system_tokens = len(laboratory.model.tokenizer.encode(system_prompt).ids)
        room = min(share * longest, longest - _ROOM - system_tokens)
        chosen = []
        for passage, tokens in offered.items():
            if tokens <= room:
                chosen.append(passage)
                room -= tokens
        if chosen:
            question = Question(id="for fitting", text="Which?", documents=(), retrieved=chosen)
            prompts.append(question.prompt(builder, system_prompt))
    return [prompt for prompt in prompts if prompt.spans]


def _passages(builder: PromptBuilder, documents: Sequence[Document]) -> Iterator[Sized]:
    """Each with its tokens and the blank line after it."""
    bodies = list(dict.fromkeys(document.body[:_CHARACTERS_A_DOCUMENT] for document in documents))
    for body in random.Random(0).sample(bodies, min(len(bodies), _DOCUMENTS)):
        for segment in builder.cut(body):
            yield Passage(body[segment.start : segment.end]), len(segment.tokens) + 2


def fit_correction(laboratory: Laboratory, runtime: Runtime, prompts: Sequence[Prompt]) -> Work[Correction]:
    knots = regression.knots_up_to(max(len(prompt.context) for prompt in prompts))
    totals: regression.Sums = {}
    for prompt in prompts:
        yield from precompute_all(runtime, prompt)
        sums = yield from laboratory.trials.kept(runtime, (knots, prompt), regression.measure(runtime, prompt, knots))
        totals = regression.add_up(totals, sums)
    return regression.solve(knots, totals)
