"""The model, references and store that an evaluation or a calibration works with."""

from collections.abc import Sequence

from blender.blender import Blender
from blender.evaluation.reference import References
from blender.model.checkpoint import Checkpoint
from blender.precompute import Recipe
from blender.profile import Profile
from blender.prompt import Prompt
from blender.settings import DEFAULT_KV_DTYPE
from blender.startup import build_model
from service.evaluation.questions import SYSTEM, Question
from service.evaluation.settings import Study
from service.evaluation.trials import Trials
from service.progress import progress
from service.prompts.builder import PromptBuilder
from storage.catalog import Catalog
from storage.segment_store import SegmentStore


class Laboratory:
    def __init__(self, study: Study, *, calibrating: bool = False) -> None:
        self._catalog = Catalog(study.cache)
        self._catalog.settings(max_size=None)
        self._study, checkpoint = study, Checkpoint.load(study.model.model)
        self.model, self.profile = build_model(checkpoint, study.model, calibrating=calibrating)
        self.builder = PromptBuilder(checkpoint.tokenizer, checkpoint.geometry.window)
        self.references = References(
            study.cache / "references",
            checkpoint.fingerprint,
            study.reference_dtype,
            lambda: checkpoint.build(study.model.device, study.reference_dtype),
        )
        self.trials = Trials(study, self.references)

    def prompts(self, questions: Sequence[Question], label: str) -> list[Prompt]:
        """Also computes the references that are missing."""
        system = SYSTEM if self._study.system is None else self._study.system
        prompts = [question.prompt(self.builder, system) for question in questions]
        for prompt in progress(prompts, f"{label}: full prefill"):
            self.references.get(prompt)
        self.references.release()
        return prompts

    def blender(self, profile: Profile, recipe: Recipe | None = None) -> Blender:
        store = SegmentStore(self._catalog.disk, memory_bytes=0)
        return Blender(self.model, profile, store, self._study.model.kv_dtype or DEFAULT_KV_DTYPE, recipe=recipe)
