"""A Ray that kvblend starts asks nothing of other machines."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.sealed import tried_outside

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ON_A_LOCAL_RAY = """
import glob, urllib.request
from service.cluster.connection import connected
from service.settings import RaySettings

find = glob.glob
glob.glob = lambda pattern, **options: ["/dev/accel0"] if pattern == "/dev/accel*" else find(pattern, **options)

with connected(RaySettings()):
    import ray.data
    from ray import serve

    assert ray.data.range(3, override_num_blocks=1).map(lambda row: row).count() == 3

    @serve.deployment
    def greet():
        return "hello"

    serve.run(greet.bind())
    assert urllib.request.urlopen("http://127.0.0.1:8000").read() == b"hello"
    serve.shutdown()
"""


def test_a_local_ray_contacts_nothing_even_on_a_machine_with_tpus(tmp_path):
    assert tried_outside([sys.executable, "-c", ON_A_LOCAL_RAY], tmp_path) == []


def test_a_head_with_the_images_settings_contacts_nothing(tmp_path):
    """With its dashboard, as KubeRay starts it. Compose starts less."""
    image = (ROOT / "Dockerfile").read_text()
    environment = dict(re.findall(r"\b(RAY_\w+)=(\S+)", image)) | {"RAY_AUTH_TOKEN": "given"}
    steps = [
        *re.findall(r"^RUN (.*~/ray_.*)", image, re.MULTILINE),
        f"{Path(sys.executable).with_name('ray')} start --head --num-cpus 0 --temp-dir /run/ray",
        "timeout 120 sh -c 'until grep -q \"Usage reporting is\" /run/ray/*/logs/dashboard.log; do sleep 1; done'",
        "sleep 3",  # for the report that would follow
    ]
    tried = tried_outside(["sh", "-c", " && ".join(steps)], tmp_path, environment)
    # A node learns its own address by connecting a UDP socket to Google's DNS, which sends nothing.
    assert [call for call in tried if not re.search(r'connect\(.*"(8.8.8.8|2001:4860:4860::8888)"', call)] == []
