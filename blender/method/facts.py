"""What the caches have for a prompt. The planner decides from this alone."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from blender.kvcache.conversations import Conversations
from blender.kvcache.moving import Move
from blender.kvcache.prefix_cache import PrefixCache, PrefixMatch, Provenance
from blender.kvcache.segment_keys import SegmentKeys
from blender.prompt import Lookup, Prompt
from blender.settings import BlendSettings
from storage.kv.segment_store import SegmentStore


@dataclass(frozen=True)
class Start:
    """A cached prefix of the prompt, and the KV that its conversation has for the tokens behind that."""

    prefix: PrefixMatch
    history: Move


@dataclass(frozen=True)
class Facts:
    exact: Start
    blended: Start
    """The longest prefix that was approximated with the request's settings. Without one, the exact one again."""
    lookups: Sequence[Lookup]
    """Of the spans behind the exact prefix."""
    file_bytes: Mapping[str, int]
    """By their keys."""


@dataclass(frozen=True)
class Caches:
    prefixes: PrefixCache
    conversations: Conversations
    store: SegmentStore
    keys: SegmentKeys

    def facts(
        self, prompt: Prompt, settings: BlendSettings, replay: Provenance | None = None, damaged: Collection[str] = ()
    ) -> Facts:
        """It looks only where the settings allow. `replay` and `damaged` are as for `Planner.plan`."""
        reach, may_be_blended = self.reach(prompt, settings)
        tokens = prompt.tokens[:reach]
        parent = None
        if settings.prefix_cache and not settings.is_exact:
            parent = self.conversations.parent(prompt)

        def start(prefix: PrefixMatch) -> Start:
            return Start(prefix, self.conversations.history(prompt, prefix.tokens, parent, settings))

        exact_tokens = tokens[: replay.exact_until] if replay else tokens
        exact = start(self.prefixes.match(prompt.scope, exact_tokens, None))
        blended = exact
        if may_be_blended:
            lineages = self.conversations.lineages(parent, settings)
            matches = (self.prefixes.match(prompt.scope, tokens, lineage) for lineage in lineages)
            longest = max(matches, key=lambda match: match.tokens)
            if longest.tokens > exact.prefix.tokens:
                blended = start(longest)
        lookups = self.look_up(prompt.after(exact.prefix.tokens), damaged)
        file_bytes = {lookup.key: self.keys.shape(len(lookup.span.segment)).file_bytes for lookup in lookups}
        return Facts(exact=exact, blended=blended, lookups=lookups, file_bytes=file_bytes)

    def look_up(self, prompt: Prompt, damaged: Collection[str] = ()) -> list[Lookup]:
        """Where the stored KV of each of the prompt's spans is."""
        lookups = []
        for span in prompt.spans:
            key = self.keys.key(prompt.scope_of(span), span.segment)
            if key in damaged or not span.matched:
                lookups.append(Lookup(span, key, source="miss"))
            else:
                lookups.append(Lookup(span, key, source=self.store.locate(key)))
        return lookups

    def reach(self, prompt: Prompt, settings: BlendSettings) -> tuple[int, bool]:
        """How many tokens the request may take from the prefix cache, and whether they may have been blended."""
        all_but_last = len(prompt.tokens) - 1
        if not settings.prefix_cache:
            ahead_of_segments = prompt.prefix if prompt.spans else 0
            return ahead_of_segments, False
        if settings.mode != "blend":
            return all_but_last, not settings.is_exact
        # This mode is there to measure blending, so it blends every segment that no earlier turn had.
        earlier = self.conversations.continued(prompt, settings)
        new_starts = (span.positions.start for span in prompt.spans if span.positions.start >= earlier)
        may_be_blended = earlier > 0 and not settings.is_exact
        return next(new_starts, all_but_last), may_be_blended
