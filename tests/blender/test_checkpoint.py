import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch

from blender.errors import ModelError
from blender.model.model import Checkpoint
from tests.support import tiny


@pytest.fixture
def copy(llama, tmp_path):
    return Path(shutil.copytree(llama, tmp_path / "model"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "never-heard-of"}, "never-heard-of"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused_by_name(copy, changes, named):
    edit_config(copy, **changes)
    with pytest.raises(ModelError, match=named):
        Checkpoint(str(copy))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["missing", "empty"])
def test_a_broken_checkpoint_gets_one_line(copy, name, damage):
    damage(copy / name)
    with pytest.raises(ModelError, match=r"\A[^\n]+\Z"):
        Checkpoint(str(copy))


def test_missing_weights_are_not_made_up(copy):
    weights = safetensors.torch.load_file(copy / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, copy / "other.safetensors", {"format": "pt"})
    (copy / "other.safetensors").replace(copy / "model.safetensors")
    with pytest.raises(ModelError, match="up_proj"):
        Checkpoint(str(copy))


def test_an_unusable_device_is_named(llama):
    with pytest.raises(ModelError, match="cuda:99"):
        Checkpoint(llama).build("cuda:99")


def test_the_fingerprint_follows_weights_and_config_but_not_the_folder(llama, copy, tmp_path):
    original = Checkpoint(llama).fingerprint
    assert Checkpoint(str(copy)).fingerprint == original
    edit_config(copy, rms_norm_eps=1e-3)
    assert Checkpoint(str(copy)).fingerprint != original
    assert Checkpoint(tiny.save_model(tmp_path / "other", seed=1)).fingerprint != original
