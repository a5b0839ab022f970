"""The families that are served, by transformers' model types."""

from blender.models.families.deepseek import DeepSeek
from blender.models.families.gemma import Gemma2, Gemma3
from blender.models.families.gemma4 import Gemma4
from blender.models.families.gpt_oss import GptOss
from blender.models.families.granite import Granite, Granite4
from blender.models.families.llama import Llama
from blender.models.families.ministral import Ministral3
from blender.models.families.mistral import Mistral
from blender.models.families.phi3 import Phi3
from blender.models.families.qwen3_5 import Qwen3Next, Qwen35
from blender.models.families.smollm3 import SmolLM3

_ALL = (
    Llama,
    Mistral,
    Ministral3,
    Qwen35,
    Qwen3Next,
    Gemma2,
    Gemma3,
    Gemma4,
    GptOss,
    Granite,
    Granite4,
    Phi3,
    SmolLM3,
    DeepSeek,
)
FAMILIES: dict[str, type[Llama]] = {name: family for family in _ALL for name in family.model_types}
