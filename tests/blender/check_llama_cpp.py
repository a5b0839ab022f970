"""Tiny models in GGUF files that llama.cpp's converter has made, against llama.cpp's server on the same files.

LLAMA_CPP=~/llama.cpp pytest tests/blender/check_llama_cpp.py

That checkout must be built into `build`, and its converter needs sentencepiece.
"""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import torch

from blender.gguf.file import open_gguf
from blender.loading.checkpoint import Checkpoint
from blender.tokenizer.gguf_tokenizer import read_tokenizer
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message
from storage.keys import Scope
from tests.support import tiny
from tests.support.rig import DOCUMENTS, all_logits

LLAMA_CPP = Path(os.environ["LLAMA_CPP"])
TOLERANCE, COMPARED = 1e-3, 100
SIZES = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 4, "max_position_embeddings": 2048}
REGULAR = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
ROUNDED = tiny.YARN | {"truncate": True}  # llama.cpp always rounds the ends of the ramp, and gpt-oss does not
QWEN = "qwen35", None, "Qwen3.5-4B"
GEMMA = "gemma-4", None, "google-gemma-4-31B-it"
# The vocabulary, the pre-tokenizer where that vocabulary is only a stand-in, the template, and what llama.cpp requires.
FAMILIES = {
    "qwen3.5": (*QWEN, REGULAR | {"rope_parameters": SECTIONS}),
    "qwen3.5-moe": (*QWEN, REGULAR | {"rope_parameters": SECTIONS, "linear_num_value_heads": 4}),
    "qwen3-next": ("qwen2", None, "Qwen3-Coder", REGULAR | {"linear_value_head_dim": 16, "mlp_only_layers": []}),
    "gemma4": (*GEMMA, {"global_head_dim": 64, "vocab_size_per_layer_input": 1 << 18}),
    "gemma4-moe": (*GEMMA, {"global_head_dim": 64}),
    "gpt-oss": ("llama-bpe", "gpt-4o", "openai-gpt-oss-120b", {"swiglu_limit": 7.0, "rope_parameters": ROUNDED}),
    "ministral3": ("llama-bpe", "tekken", "mistralai-Ministral-3-14B-Reasoning-2512", {}),
    "granite": ("refact", None, "ibm-granite-granite-3.3-2B-Instruct", {"head_dim": 16}),
}
MESSAGES = [
    Message("system", "Be brief."),
    Message("user", f"{DOCUMENTS[3].body}\n\nWho'S the naïve McFerry?  1234,5 km/h\r\n\t渡轮几点开 🙂 Паром नौका"),
    Message("assistant", "At 6:30."),
    Message("user", "And on Sundays?"),
]


def run(script, *arguments):
    subprocess.run([sys.executable, LLAMA_CPP / script, *arguments], check=True)


def converted(variant, folder):
    vocabulary, splitting, template, changes = FAMILIES[variant]
    tokenizer = read_tokenizer(open_gguf(str(LLAMA_CPP / f"models/ggml-vocab-{vocabulary}.gguf")))
    tokenizer.chat_template = (LLAMA_CPP / f"models/templates/{template}.jinja").read_text()
    controls = re.findall(r"<\|\w+\|?>|<\w+\|>|\[/?[A-Z_]+\]", tokenizer.chat_template)
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(controls))})
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")} | {"vocab_size": len(tokenizer)}
    kind, overrides = tiny.VARIANTS[variant]
    tokenizer.save_pretrained(tiny.save_model(folder, kind, **overrides | SIZES | changes | ids))
    options = ["--outtype", "f32", *["--no-mtp"] * ("qwen" in variant)]
    run("convert_hf_to_gguf.py", folder, "--outfile", path := folder / "m.gguf", *options)
    if splitting:
        run("gguf-py/gguf/scripts/gguf_new_metadata.py", path, path := folder / "n.gguf", "--pre-tokenizer", splitting)
    return str(path)


@contextmanager
def llama_server(path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--port {port} -t 1 -c 1024 -np 1 -fa off -ctk f32 -ctv f32 --no-warmup".split()
    with (
        subprocess.Popen([LLAMA_CPP / "build/bin/llama-server", "-m", path, *options]) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.HTTPError):
                    client.get("/health").raise_for_status()
                    break
                time.sleep(0.2)
            yield lambda route, **body: client.post(route, json=body).raise_for_status().json()
        finally:
            server.kill()


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_chat_gives_llama_cpps_tokens_and_logits(variant, tmp_path):
    model = Checkpoint.load(path := converted(variant, tmp_path)).build("cpu", "float32")
    tokens = list(PromptBuilder(model.tokenizer, 1024).chat(MESSAGES, Scope()).prompt.tokens)
    with llama_server(path) as post:
        messages = [{"role": one.role, "content": one.content} for one in MESSAGES]
        thinking = {"enable_thinking": "gemma" not in variant}  # as each template has it, where llama.cpp turns it on
        text = post("/apply-template", messages=messages, chat_template_kwargs=thinking)
        theirs = post("/tokenize", content=text["prompt"], add_special=True)["tokens"]
        assert list(map(model.tokenizer.piece, tokens)) == list(map(model.tokenizer.piece, theirs))
        answer = post("/completion", prompt=tokens, n_predict=1, n_probs=COMPARED, temperature=0)
    best = {one["id"]: one["logprob"] for one in answer["completion_probabilities"][0]["top_logprobs"]}
    ours = all_logits(model, tokens)[-1].log_softmax(0)
    difference = float((ours[list(best)] - torch.tensor(list(best.values()))).abs().max())
    print(json.dumps({"family": variant, "tokens": len(tokens), "difference": difference}))
    assert difference < TOLERANCE
