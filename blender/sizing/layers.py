"""Turns a layer's kind and the config's fields into the caches on one tensor-parallel rank."""

from dataclasses import dataclass

from blender.sizing import families
from blender.sizing.caches import AttentionCache, Cache, DeltaNetState, RecurrentState, Slots
from blender.sizing.config import Config
from blender.specs import ITEM_BYTES, CacheSpec
from storage.errors import UserError

INDEXER = "indexer"
_INDEXED_RATIO = 4
_COMPRESSION = {families.SLIDING: 0, "compressed_sparse_attention": _INDEXED_RATIO, "heavily_compressed_attention": 128}


@dataclass(frozen=True)
class Rank:
    config: Config
    dtype: str
    kv_dtype: str
    indexer_dtype: str
    code_bits: int
    tp: int = 1

    def caches(self, kinds: list[str]) -> list[Cache]:
        return [cache for index, kind in enumerate(kinds) for cache in self._layer(kind, index)]

    def _layer(self, kind: str, index: int) -> list[Cache]:
        match kind:
            case families.FULL | families.SLIDING:
                count = families.layer_count(self.config)
                shared = self.config.optional("num_kv_shared_layers", least=0) or 0
                shares_kv = count - shared <= index < count
                return [] if shares_kv else [self._attention(kind, index)]
            case families.LATENT:
                return [self._latent()]
            case families.INDEXED:
                return [self._latent(), self._indexer(1)]
            case families.COMPRESSED:
                return self._compressed(index)
        return [self._recurrent(kind)]

    def _split(self, count: int, what: str, *, replicable: bool = False) -> int:
        """This rank's part of `count`. If there are fewer than ranks, `replicable` ones are copied."""
        if count % self.tp == 0:
            return count // self.tp
        if replicable and self.tp % count == 0:
            return 1
        raise UserError(f"--tp {self.tp} is impossible: {count} {what} cannot be split evenly over {self.tp} ranks.")

    def _check_query_heads(self) -> None:
        self._split(self.config.number("num_attention_heads"), "attention heads")

    def _attention(self, kind: str, index: int) -> AttentionCache:
        config = families.layer_config(self.config, kind, index)
        heads = config.number("num_attention_heads")
        kv_heads = config.optional("num_key_value_heads") or heads
        if heads % kv_heads:
            raise config.bad("num_key_value_heads", f"a divisor of the {heads} attention heads")
        kv_heads = self._split(kv_heads, "KV heads", replicable=True)
        self._check_query_heads()
        width = config.optional("head_dim") or config.number("hidden_size", least=heads) // heads
        window = config.number("sliding_window") if kind == families.SLIDING else None
        spec = CacheSpec(planes=2, kv_heads=kv_heads, width=width, sliding_window=window)
        return AttentionCache(kind, spec, self.kv_dtype, code_bytes=kv_heads * self.code_bits // 8)

    def _latent(self) -> AttentionCache:
        self._check_query_heads()
        width = self.config.number("kv_lora_rank") + self.config.number("qk_rope_head_dim")
        spec = CacheSpec(planes=1, kv_heads=1, width=width)
        # The latent and the rotary key have a code each.
        return AttentionCache(families.LATENT, spec, self.kv_dtype, code_bytes=2 * self.code_bits // 8)

    def _indexer(self, ratio: int) -> Slots:
        slot_bytes = self.config.number("index_head_dim") * ITEM_BYTES[self.indexer_dtype]
        return Slots(INDEXER, slot_bytes, window=0, ratio=ratio)

    def _compressed(self, index: int) -> list[Cache]:
        self._check_query_heads()
        ratio, indexed = self._compression(index)
        slot_bytes = self.config.number("head_dim") * ITEM_BYTES[self.kv_dtype]
        slots = Slots(f"{families.COMPRESSED}_{ratio}", slot_bytes, self.config.number("sliding_window"), ratio)
        return [slots, self._indexer(ratio)] if indexed else [slots]

    def _compression(self, index: int) -> tuple[int, bool]:
        """The ratio, and whether there is an indexer. An MTP layer that is not listed keeps only the window."""
        config = self.config
        count = families.layer_count(config)
        names = config.per_layer("layer_types", str, count)
        if names:
            name = names[index] if index < count else families.SLIDING
            rates = config.section("compress_rates")
            configured = rates.optional(name) if rates else None
            usual = _COMPRESSION[name]
            return configured or usual, usual == _INDEXED_RATIO
        ratios = config.per_layer("compress_ratios", int, count)
        if ratios is None or min(ratios) < 0:
            raise config.bad("compress_ratios", "a list of ratios from 0 up")
        ratio = ratios[index] if index < len(ratios) else 0
        return ratio, ratio == _INDEXED_RATIO

    def _recurrent(self, kind: str) -> RecurrentState:
        number = self.config.number
        if kind == families.LINEAR:
            key_heads = self._split(number("linear_num_key_heads"), "linear attention key heads")
            heads = self._split(number("linear_num_value_heads"), "linear attention value heads")
            key_width = number("linear_key_head_dim")
            value_width = number("linear_value_head_dim")
            taps = number("linear_conv_kernel_dim")
            inputs = (2 * key_heads * key_width + heads * value_width) * taps
            size = self._state_bytes(inputs, heads * key_width * value_width)
            return DeltaNetState(kind, size, CacheSpec.delta_net(heads, key_width, value_width, taps))
        if kind == families.MAMBA2:
            channels = self._split(number("num_heads"), "Mamba heads") * number("head_dim")
            groups = self._split(number("n_groups"), "Mamba groups", replicable=True)
        else:
            inner = self.config.optional("intermediate_size") or number("expand") * number("hidden_size")
            channels = self._split(inner, "Mamba channels")
            groups = 0
        inputs = (channels + 2 * groups * number("state_size")) * number("conv_kernel")
        return RecurrentState(kind, self._state_bytes(inputs, channels * number("state_size")))

    def _state_bytes(self, inputs: int, state: int) -> int:
        """A convolution's last inputs in the compute dtype, and a state that accumulates in float32."""
        return inputs * ITEM_BYTES[self.dtype] + state * ITEM_BYTES["float32"]
