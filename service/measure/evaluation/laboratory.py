"""The model, references and store that an evaluation or a calibration works with."""

from collections.abc import Sequence
from dataclasses import replace

from blender.engine.runtime import Runtime
from blender.evaluation.reference import References
from blender.evaluation.trial import Case
from blender.kvcache.segment_keys import Recipe
from blender.loading.checkpoint import Checkpoint
from blender.profile import Profile
from blender.prompt import Prompt
from blender.settings import DEFAULT_KV_DTYPE
from blender.startup import build_model
from service.measure.evaluation.questions import Question
from service.measure.evaluation.settings import Study
from service.measure.evaluation.trials import Trials
from service.progress import progress_bar
from service.prompts.builder import PromptBuilder
from storage.allocator import freeze_loaded_objects
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.kv.segment_store import SegmentStore


class Laboratory:
    def __init__(self, study: Study, *, calibrating: bool = False) -> None:
        self._catalog = Catalog(study.cache)
        self._catalog.settings(max_size=None)
        self._study, checkpoint = study, Checkpoint.load(study.model.model, study.model.quantization)
        self.model, self.profile = build_model(checkpoint, study.model, calibrating=calibrating)
        self.identity = {"model": study.model.model, "fingerprint": checkpoint.origin, "norms": checkpoint.norms}
        """What a profile of this model is matched by."""
        self.builder = PromptBuilder(checkpoint.tokenizer, checkpoint.geometry.max_model_len)
        self.references = References(
            study.cache / "references",
            checkpoint.fingerprint,
            study.reference_dtype,
            lambda: checkpoint.build(study.model.device, study.reference_dtype),
        )
        self.trials = Trials(study, self.references)
        freeze_loaded_objects()

    def size(self, document: Document) -> int:
        return len(self.model.tokenizer.encode(document.body).ids)

    def cases(self, questions: Sequence[Question]) -> list[Case]:
        def prompt(question: Question) -> Prompt:
            return question.prompt(self.builder, self._study.system)

        return [Case(prompt(one), prompt(replace(one, follow_up=())) if one.follow_up else None) for one in questions]

    def prepare(self, cases: Sequence[Case], label: str) -> None:
        """Computes the references that are missing."""
        missing = self.references.missing([case.prompt for case in cases])
        with progress_bar(f"{label}: full prefill", len(missing), "questions") as advance:
            self.references.prepare(missing, advance)

    def full_answer(self, case: Case) -> str:
        return self.model.tokenizer.decode(self.references.get(case.prompt).answer)

    def runtime(self, profile: Profile, recipe: Recipe | None = None) -> Runtime:
        store = SegmentStore(self._catalog.disk, memory_bytes=0)
        return Runtime.assemble(
            self.model, profile, store, self._study.model.kv_dtype or DEFAULT_KV_DTYPE, recipe=recipe
        )
