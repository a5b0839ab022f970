import functools
import gc
import os

# Tests run side by side, and OpenMP's threads would take the cores that the others need. Torch reads these on import.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import settings

from tests.support import tiny
from tests.support.rig import with_profile
from tests.support.steady import hold_rates_steady, seed_answers, wait_for_the_hub

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    return (os.cpu_count() or 1) + 1  # tests spend a fifth of their time waiting


def pytest_itemcollected(item):
    """`make test` has every family on the default kernels and dtypes, and only the core ones in the other ways."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    is_other_way = given.get("target") == "torch" or given.get("kv_dtype") in ("float16", "bfloat16")
    if is_other_way and given.get("variant", given.get("folder", "llama")) not in tiny.CORE_VARIANTS:
        item.add_marker(pytest.mark.slow)
    if "[arm_" in item.name or "-arm_" in item.name:
        item.add_marker(pytest.mark.slow)


def pytest_collection():
    gc.disable()  # a quarter of the time that importing takes is the collector's


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="module")
def several_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def small_gains_count(monkeypatch):
    """For tests of what `auto` does once it blends. Their prompts are too short for a blend to halve the time."""
    monkeypatch.setattr("blender.method.policy.MOST_TIME", 0.8)


@pytest.fixture(autouse=True, scope="session")
def no_user_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setattr("blender.loading.checkpoint.cache_folder", lambda: tmp_path_factory.getbasetemp() / "cache")
        for name in [name for name in os.environ if name.startswith("KVBLEND_")]:
            patch.delenv(name)
        patch.setenv("KVBLEND_EMBEDDING_MODEL", "none")  # the tests of search ask for one
        patch.setenv("KVBLEND_RECORD_MODEL", "none")
        patch.setenv("KVBLEND_TUNE", "false")  # and those of tuning and audits ask for these
        patch.setenv("KVBLEND_AUDIT_SHARE", "0")
        hold_rates_steady(patch)
        wait_for_the_hub(patch)
        yield


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever tests its process has run before."""
    torch.default_generator.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        seed_answers(patch)
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @functools.cache
    def folder(variant):
        kind, overrides = tiny.VARIANTS[variant]
        return tiny.save_model(tmp_path_factory.mktemp(variant), kind, **overrides)

    return folder


@pytest.fixture(scope="session")
def llama(model_folder, no_user_settings):
    """The user has a profile for it, so `auto` blends."""
    return with_profile(model_folder("llama"))
