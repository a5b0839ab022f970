"""Each family's defaults and the kind of each of its layers, as transformers has them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from blender.sizing.config import Config
from storage.errors import UserError

FULL = "full_attention"
SLIDING = "sliding_attention"
LATENT = "latent_attention"
INDEXED = "indexed_attention"
COMPRESSED = "compressed_attention"
LINEAR = "linear_attention"
MAMBA = "mamba"
MAMBA2 = "mamba2"
_MOST_LAYERS = 10_000

Rule = Callable[[Config, int], str]


@dataclass(frozen=True)
class Family:
    rule: Rule
    """The kind of the layer at an index, where `layer_types` does not say."""
    shape: tuple[int, int, int] | None = None
    """The default layers, hidden size and attention heads."""
    defaults: Mapping[str, int] = field(default_factory=dict)
    listed: tuple[str, ...] = ()
    """The kinds that `layer_types` can choose between: none, if the model does not read that field."""
    switched: bool = False
    """Whether `sliding_window` counts only with `use_sliding_window`."""


def _always(kind: str) -> Rule:
    return lambda config, index: kind


def _all_slide(config: Config, index: int) -> str:
    return SLIDING if config.optional("sliding_window") else FULL


def _late_slide(config: Config, index: int) -> str:
    if config.optional("sliding_window") and index >= config.number("max_window_layers", least=0):
        return SLIDING
    return FULL


def _even_slide(config: Config, index: int) -> str:
    return SLIDING if index % 2 == 0 else FULL


def _full_every(period: str, between: str) -> Rule:
    """The config's field `period` says which layers have full attention. The others are of the kind `between`."""
    return lambda config, index: FULL if (index + 1) % config.number(period) == 0 else between


def _unrotated_slide(config: Config, index: int) -> str:
    if not (config.flag("use_sliding_window") and config.optional("sliding_window")):
        return FULL
    rotated = config.per_layer("no_rope_layers", int, layer_count(config))
    if rotated:
        return FULL if rotated[index] else SLIDING
    return SLIDING if (index + 1) % config.number("no_rope_layer_interval") == 0 else FULL


_HEADS = "num_key_value_heads"
_WINDOW = "sliding_window"
_EITHER = (FULL, SLIDING)
_QWEN = {_HEADS: 32, _WINDOW: 4096, "max_window_layers": 28}
_GEMMA = {_HEADS: 4, _WINDOW: 4096, "head_dim": 256, "sliding_window_pattern": 6}
_MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
_GEMMA4 = Family(
    _full_every("sliding_window_pattern", SLIDING),
    shape=(30, 2304, 8),
    defaults={**_GEMMA, _WINDOW: 512, "global_head_dim": 512},
    listed=_EITHER,
)
_MISTRAL = Family(_all_slide, (32, 4096, 32), {_HEADS: 8, _WINDOW: 4096}, _EITHER)
_QWEN_VL = Family(_late_slide, (80, 8192, 64), {**_QWEN, _HEADS: 8, "max_window_layers": 80}, _EITHER, switched=True)
_HYBRID = Family(
    _full_every("full_attention_interval", LINEAR), defaults={"full_attention_interval": 4}, listed=(FULL, LINEAR)
)

FAMILIES: Mapping[str, Family] = {
    "llama": Family(_always(FULL), (32, 4096, 32)),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": Family(_all_slide, (34, 4096, 32), {_HEADS: 8, "head_dim": 128}),
    "gpt_oss": Family(_even_slide, (36, 2880, 64), {_HEADS: 8, _WINDOW: 128, "head_dim": 64}, _EITHER),
    "granite": Family(_always(FULL), (32, 4096, 32)),
    "granitemoehybrid": Family(_always(FULL), (32, 4096, 32), {"num_local_experts": 8}),
    "mixtral": Family(_all_slide, (32, 4096, 32), {_HEADS: 8}),
    "qwen2": Family(_late_slide, (32, 4096, 32), _QWEN, _EITHER, switched=True),
    "qwen3": Family(_late_slide, (32, 4096, 32), {**_QWEN, "head_dim": 128}, _EITHER, switched=True),
    "qwen3_moe": Family(_all_slide, (24, 2048, 32), {_HEADS: 4, _WINDOW: 4096}, switched=True),
    "qwen2_vl": _QWEN_VL,
    "qwen2_5_vl": _QWEN_VL,
    "qwen3_vl": Family(_always(FULL), (32, 4096, 32), {_HEADS: 32, "head_dim": 128}),
    "qwen3_vl_moe": Family(_always(FULL), None, {_HEADS: 16}),
    "qwen3_next": replace(_HYBRID, defaults={**_HYBRID.defaults, _HEADS: 2, "head_dim": 256}),
    "qwen3_5": replace(_HYBRID, defaults={**_HYBRID.defaults, _HEADS: 4, "head_dim": 256}),
    "qwen3_5_moe": replace(_HYBRID, defaults={**_HYBRID.defaults, _HEADS: 2, "head_dim": 256}),
    "gemma2": Family(_even_slide, (26, 2304, 8), _GEMMA, _EITHER),
    "gemma3": Family(_full_every("sliding_window_pattern", SLIDING), (26, 2304, 8), _GEMMA, _EITHER),
    "gemma4": _GEMMA4,
    "gemma4_unified": replace(_GEMMA4, shape=None),
    "phi3": Family(_all_slide, (32, 3072, 32)),
    "smollm3": Family(_unrotated_slide, (36, 2048, 16), {_HEADS: 4, "no_rope_layer_interval": 4}, _EITHER),
    "deepseek_v2": Family(_always(LATENT), (32, 4096, 32), _MLA),
    "deepseek_v3": Family(_always(LATENT), (61, 7168, 128), _MLA),
    "deepseek_v32": Family(_always(INDEXED), (61, 7168, 128), {**_MLA, "index_head_dim": 128}),
    "deepseek_v4": Family(_always(COMPRESSED)),
    "mamba": Family(_always(MAMBA)),
    "falcon_mamba": Family(_always(MAMBA)),
    "mamba2": Family(_always(MAMBA2)),
}

# What `layer_types` calls the kinds that have another name here.
_SAVED_AS: Mapping[str, tuple[str, ...]] = {
    FULL: ("attention",),
    LATENT: (FULL,),
    COMPRESSED: (SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"),
    MAMBA: (LINEAR,),
    MAMBA2: (LINEAR,),
}


def decoder_of(whole: Config) -> tuple[Config, Family]:
    """The language model's part of a config, with its family's defaults."""
    config = whole.section("text_config") or whole
    name = config.values.get("model_type", whole.values.get("model_type"))
    if not isinstance(name, str):
        raise config.bad("model_type", "the name of a model family")
    family = FAMILIES.get(name.removesuffix("_text"))
    if family is None:
        raise UserError(f"The layers of the model type {name!r} are unknown. Known: {', '.join(sorted(FAMILIES))}.")
    if config.values.get("use_bidirectional_attention") in (True, "all"):
        raise UserError("The config sets use_bidirectional_attention, and such a model keeps no KV cache.")
    defaults = dict(family.defaults)
    # Only a nested config is saved without the fields that equal their defaults. Elsewhere their absence is damage.
    if config is not whole and family.shape:
        defaults |= zip(("num_hidden_layers", "hidden_size", "num_attention_heads"), family.shape, strict=True)
    values = {**config.values, "model_type": name}
    if family.switched and not config.flag("use_sliding_window"):
        values[_WINDOW] = None
    decoder = Config(values, config.path, defaults)
    if name == "granitemoehybrid":
        _refuse_unless_dense(decoder)
    return decoder, family


def _refuse_unless_dense(granite: Config) -> None:
    """Without `layer_types`, all of its layers are Mamba's."""
    kinds = granite.per_layer("layer_types", str, layer_count(granite)) or [MAMBA]
    if MAMBA in kinds or LINEAR in kinds:
        raise UserError("The model is a Granite with Mamba layers. Only dense ones are supported.")
    if granite.optional("num_local_experts", least=0):
        raise UserError("The model is a Granite with experts. Only dense ones are supported.")


def layer_count(config: Config) -> int:
    return config.number("num_hidden_layers", most=_MOST_LAYERS)


def layer_config(config: Config, kind: str, index: int) -> Config:
    """With a layer's own heads, which Gemma 4 lists by layer, or gives once for all full-attention layers."""
    by_layer = config.section("per_layer_config")
    if by_layer:
        names = [name for name in by_layer.values if name.lstrip("0") == str(index).lstrip("0")]
        overrides = by_layer.section(names[0]) if names else None
        if overrides is None:
            return config
        return replace(config, values={**config.values, **overrides.values})
    if kind != FULL:
        return config
    width = config.optional("global_head_dim")
    if not width:
        return config
    heads = config.optional("num_global_key_value_heads") if config.flag("attention_k_eq_v") else None
    return replace(config, values={**config.values, "head_dim": width, _HEADS: heads or config.number(_HEADS)})


def layer_kinds(config: Config, family: Family) -> list[str]:
    count = layer_count(config)
    named = config.per_layer("layer_types", str, count)
    if named is None:
        return [family.rule(config, index) for index in range(count)]
    kinds = []
    for index, name in enumerate(named[:count]):
        kind = name if family.listed else family.rule(config, index)
        known_names = family.listed or (kind, *_SAVED_AS.get(kind, ()))
        if name not in known_names:
            raise UserError(f"Layer {index} has the kind {name!r}, which is unknown in {config.values['model_type']}.")
        kinds.append(kind)
    return kinds


def mtp_kinds(config: Config, kinds: list[str]) -> list[str]:
    """A multi-token prediction layer is built like the decoder's last."""
    for name in ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"):
        count = config.optional(name, least=0, most=_MOST_LAYERS)
        if count:
            return kinds[-1:] * count
    raise UserError("--mtp was given, but the config declares no MTP layers in num_nextn_predict_layers.")
