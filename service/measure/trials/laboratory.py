"""The model, references and store that an evaluation or a calibration works with."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from blender.loading.checkpoint import Checkpoint
from blender.method.meaning import Meaning, load_record_model
from blender.models.model import Model
from blender.prompt import Prompt
from blender.work import finish
from service.measure.questions.question import Question
from service.measure.settings import ANSWER_TOKENS, Study
from service.measure.trials.reference import References
from service.measure.trials.results import Trials
from service.measure.trials.stored import PartialStore
from service.measure.trials.trial import Case
from service.progress import progress_bar
from service.prompts.builder import PromptBuilder
from storage.allocator import freeze_loaded_objects
from storage.catalog.catalog import Catalog
from storage.document import Document

_LIKELIEST = 256


class Laboratory:
    def __init__(
        self, model: Model, cache: Path, system: str | None, references: References | None = None, *, timed: bool
    ) -> None:
        """Without `references`, they come from the model's own exact prefill, and are kept small."""
        self.model = model
        self.system = system
        self._catalog = Catalog(cache)
        self._catalog.settings(max_size=None)
        self.store = PartialStore(self._catalog.disk, memory_bytes=0)
        self.builder = PromptBuilder(model.tokenizer, model.geometry.max_model_len)
        self.meaning: Meaning | None = None
        self.references = references or References(
            cache / "references",
            fingerprint=model.fingerprint,
            dtype=str(model.kernels.dtype),
            build=lambda: model,
            likeliest=_LIKELIEST,
            is_own=True,
        )
        self.trials = Trials(cache / "trials", self.references, self.store, timed=timed)

    @classmethod
    def load(
        cls, study: Study, checkpoint: Checkpoint, model: Model, *, timed: bool, answer_tokens: int = ANSWER_TOKENS
    ) -> Self:
        """The reference is a second copy of the model only if it computes in another dtype."""
        references = None
        dtype = study.reference_dtype
        if dtype:
            own_dtype = str(model.kernels.dtype).removeprefix("torch.")
            is_own = dtype in (study.model.dtype, own_dtype)

            def build() -> Model:
                return model if is_own else checkpoint.build(study.model.device, dtype)

            folder = study.cache / "references"
            name = own_dtype if is_own else dtype
            references = References(
                folder, checkpoint.fingerprint, name, build, answer_tokens=answer_tokens, is_own=is_own
            )
        laboratory = cls(model, study.cache, study.system, references, timed=timed)
        record_model = load_record_model(study.record_model, study.model.device)
        if record_model:
            laboratory.meaning = Meaning(record_model)
        freeze_loaded_objects()
        return laboratory

    def close(self) -> None:
        self._catalog.close()

    def size(self, document: Document) -> int:
        return len(self.model.tokenizer.encode(document.body).ids)

    def cases(self, questions: Sequence[Question]) -> list[Case]:
        def prompt(question: Question) -> Prompt:
            return question.prompt(self.builder, self.system, self.meaning)

        def case(question: Question) -> Case:
            if not question.follow_up:
                return Case(prompt(question))
            return Case(prompt(question), first_turn=prompt(replace(question, follow_up=())))

        return [case(question) for question in questions]

    def prepare(self, cases: Sequence[Case], label: str) -> None:
        """Computes the references that are missing."""
        missing = self.references.missing([case.prompt for case in cases])
        with progress_bar(f"{label}: full prefill", len(missing), "questions") as advance:
            finish(self.references.prepare(missing, advance))

    def full_answer(self, case: Case) -> str:
        return self.model.tokenizer.decode(self.references.get(case.prompt).answer)
