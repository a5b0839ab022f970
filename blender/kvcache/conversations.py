"""Finds the conversation that a prompt continues, and the KV that the prefix cache still has of its history."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from blender.kvcache.block_table import GONE, BlockTable
from blender.kvcache.history import Repeat, repeats
from blender.kvcache.moving import Move
from blender.kvcache.prefix_cache import PrefixCache, Provenance, lineage_of
from blender.kvcache.radix_tree import Lineage
from blender.kvcache.turns import Parent, Turn, Turns
from blender.prompt import Prompt
from blender.settings import BlendSettings
from blender.specs import BLOCK_TOKENS


class Conversations:
    def __init__(self, prefixes: PrefixCache) -> None:
        self._prefixes = prefixes
        self._turns = Turns()

    def parent(self, prompt: Prompt) -> Parent | None:
        """As `Turns.parent`."""
        return self._turns.parent(prompt)

    def continued(self, prompt: Prompt, settings: BlendSettings) -> int:
        """As `Turns.continued`."""
        return self._turns.continued(prompt, settings)

    @staticmethod
    def lineages(parent: Parent | None, settings: BlendSettings) -> list[Lineage]:
        """Under which a prompt may find approximate KV: its settings' own, and those of its conversation's moves."""
        origins = [None, parent.turn.moved_from, parent.turn.key] if parent else [None]
        return [lineage_of(settings, origin) for origin in dict.fromkeys(origins)]

    def history(self, prompt: Prompt, known: int, parent: Parent | None, settings: BlendSettings) -> Move:
        """The KV that the prompt's conversation has for its tokens past the `known` ones."""
        if parent is None or self._prefixes.pool.config.state_blocks:  # a recurrent state cannot be cut or moved
            return Move()
        by_turn = groupby(repeats(prompt, known, parent), lambda repeat: repeat.turn)
        moves = [move for turn, found in by_turn for move in self._moves(turn, found, settings)]
        return Move.joined(moves, parent.turn.key)

    def _moves(self, turn: Turn, found: Iterable[Repeat], settings: BlendSettings) -> Iterator[Move]:
        """A move for each repeat, of those tokens whose KV the cache still has."""
        held = self._prefixes.held(turn.scope, tuple(turn.tokens.tolist()), lineage_of(settings, turn.moved_from))
        for repeat in found:
            is_held = repeat.sources < len(held.stale)
            sources = repeat.sources[is_held]
            move = Move(
                targets=repeat.targets[is_held],
                sources=sources,
                blocks=held.blocks[:, sources // BLOCK_TOKENS],
                stale=held.stale[sources] | repeat.is_copy,
                recompute=repeat.recompute[is_held],
            )
            yield move.where((move.blocks != GONE).all(0))

    def keep_turn(
        self,
        prompt: Prompt,
        settings: BlendSettings,
        answer: Sequence[int],
        cache: BlockTable,
        provenance: Provenance,
        text: str = "",
    ) -> None:
        """`answer` has the tokens that decoding has put in the cache, and `text` all that the model wrote."""
        self._prefixes.keep(prompt.scope, (*prompt.tokens, *answer), cache, provenance, settings)
        if not self._prefixes.most_blocks:
            return
        parent = self._turns.add(prompt, settings, answer, text, provenance.moved_from)
        if parent and parent.turn.key == provenance.moved_from:
            self._drop_superseded(parent.turn)

    def _drop_superseded(self, turn: Turn) -> None:
        """Evicts the copy of the history that this turn's was moved from.

        Otherwise each move would leave a copy behind, and crowd out other users.
        """
        earlier = turn.earlier() if turn.earlier else None
        if earlier and earlier.moved_from:
            lineage = lineage_of(earlier.settings, earlier.moved_from)
            self._prefixes.evict(earlier.scope, tuple(earlier.tokens.tolist()), lineage, turn.shared_from)

    def forget(self, tenant: str) -> None:
        """Drops the tenant's turns, and all of its KV in the prefix cache."""
        self._prefixes.forget(tenant)
        self._turns.forget(tenant)
