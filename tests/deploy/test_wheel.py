"""The wheel, alone with what it requires and outside the checkout, started as the Dockerfile starts it."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import httpx
import pytest
import yaml
from packaging.requirements import Requirement
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import chat, sources, until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
SERVICE = DOCKERFILE.partition("AS service\n")[2].partition("\nFROM ")[0]
PACKAGES = ("blender", "service", "storage")


def instruction(name):
    return re.search(rf"^{name} (.*)", SERVICE, re.MULTILINE)[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From just the files that Docker would be given."""
    folder = tmp_path_factory.mktemp("source")
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=folder, check=True, capture_output=True)
    (built,) = folder.glob("dist/*.whl")
    return built


def required(of, extras, found):
    for need in map(Requirement, of.requires or ()):
        wanted = not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if wanted and (key := (need.name, *need.extras)) not in found:
            found[key] = distribution(need.name)
            required(found[key], need.extras, found)
    return found.values()


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    """A new environment's `bin`. What the wheel requires is linked from this one, which saves installing torch."""
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install = ["--python", folder / "bin/python", "install", "--no-deps", "--no-index", "--no-compile", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for found in required(PathDistribution(next(site.glob("kvblend-*.dist-info"))), (), {}):
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(found.locate_file(name))
    return folder / "bin"


@pytest.fixture(scope="module")
def inside(programs, tmp_path_factory):
    """Options for a process with the image's settings, but on loopback."""
    folder = tmp_path_factory.mktemp("home")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    settings = dict(pair.split("=") for pair in shlex.split(instruction("ENV")))
    environment |= {name: value for name, value in settings.items() if name.startswith("KVBLEND_")}
    environment |= {"KVBLEND_HOST": "127.0.0.1", "KVBLEND_PORT": str(port), "KVBLEND_STORE": str(folder / "store")}
    environment |= {"KVBLEND_API_KEY": "key", "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    return {"cwd": folder, "env": environment, "text": True}


@pytest.fixture(scope="module")
def client(inside, llama):
    """It starts on a store of the oldest format, which takes the migrations."""
    shutil.copytree(ROOT / "tests/released/format-1/store", inside["env"]["KVBLEND_STORE"])
    url = f"http://127.0.0.1:{inside['env']['KVBLEND_PORT']}"
    with (
        subprocess.Popen(
            [*json.loads(instruction("CMD")), "--model", llama, "--max-store-size", "1GB"], **inside
        ) as server,
        httpx.Client(base_url=url, headers={"Authorization": "Bearer key"}, timeout=120, trust_env=False) as client,
    ):

        def ready():
            assert server.poll() is None
            try:
                return client.get("/ready").is_success
            except httpx.ConnectError:
                return False

        try:
            until(ready)
            yield client
        finally:
            server.terminate()


def test_it_has_every_file_of_the_packages(wheel):
    files = {path for name in PACKAGES for path in (ROOT / name).rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        packed = {ROOT / name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {path for path in files if "__pycache__" not in path.parts}


def test_the_main_job_runs_with_the_playground_and_a_migrated_store(client, inside):
    def run(*words):
        done = subprocess.run(["kvblend", *words, "--url", str(client.base_url)], capture_output=True, **inside)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert client.get("/v1/collections").json()["data"]
    (inside["cwd"] / "ferry.html").write_text("<h1>Petrel</h1><p>She carries forty cars.</p>")
    assert "1 stored" in run("precompute", "ferry.html", "--collection", "new")
    assert "ferry.html" in run("ask", "How many cars?", "--collection", "new", "--max-tokens", "2")
    assert "<title>kvblend" in client.get("/").text


def test_a_cluster_option_names_the_extra_that_it_needs(inside):
    line = ["kvblend", "serve", "--catalog", "postgresql://127.0.0.1/x", "--object-store", "s3://x"]
    assert "needs the cluster extra" in subprocess.run(line, capture_output=True, **inside).stderr


def test_the_health_check_passes(client, inside):
    if not shutil.which("wget") and not os.environ.get("CI"):
        pytest.skip("It needs wget.")
    assert subprocess.run(instruction("HEALTHCHECK").partition(" CMD ")[2], shell=True, **inside).returncode == 0


def test_every_metric_and_label_in_the_dashboard_and_the_alerts_exists(client):
    assert sources(chat(client, documents=["Never seen."])) == ["miss"]
    labels = {
        sample.name: set(sample.labels)
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }
    panels = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())["panels"]
    (group,) = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())["groups"]
    for target in (*(target for panel in panels for target in panel["targets"]), *group["rules"]):
        used = set(re.findall(r"(?:by \(|\{\{)(\w+)", target["expr"] + target.get("legendFormat", "")))
        names = re.findall(r"kvblend:\w+", target["expr"])
        assert names
        assert all(used <= labels[name] for name in names)
