"""The compose files, as Docker Compose reads them, and the KubeRay manifest, as Ray does."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import typer
import yaml
from ray.serve.schema import ServeDeploySchema

from benchmarks.backends import program
from service.cli import serve
from service.cluster.kuberay import application
from storage.errors import UserError

DEPLOY = Path(__file__).parents[2] / "deploy"
SECRETS = {
    "compose.yaml": ["KVBLEND_API_KEY"],
    "compose.yaml compose.gpu.yaml": ["KVBLEND_API_KEY"],
    "compose.yaml compose.config.yaml": ["KVBLEND_API_KEY"],
    "compose.cluster.yaml": [
        "KVBLEND_API_KEY",
        "POSTGRES_PASSWORD",
        "OBJECTS_ACCESS_KEY",
        "OBJECTS_SECRET_KEY",
        "RAY_AUTH_TOKEN",
    ],
}


def config(files, secrets):
    if not (compose := program("docker-compose")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs docker-compose.")
    line = [compose, *(f"--file={name}" for name in files.split()), f"--env-file={os.devnull}", "--profile=*"]
    environment = dict.fromkeys(secrets, "given")
    return subprocess.run([*line, "config", "--format=json"], cwd=DEPLOY, env=environment, capture_output=True)


@pytest.mark.parametrize(("files", "secrets"), SECRETS.items())
def test_a_compose_file_names_only_what_exists_and_publishes_on_loopback(files, secrets):
    (app := typer.Typer()).command()(serve.serve)
    options = typer.main.get_command(app).params
    stages = re.findall(r" AS (\S+)", (DEPLOY.parent / "Dockerfile").read_text())
    done = config(files, secrets)
    assert (done.returncode, done.stderr) == (0, b"")
    services = json.loads(done.stdout)["services"]
    assert services["kvblend"]["build"]["target"] == ("cuda" if "gpu" in files else "cpu")
    for service in services.values():
        settings = service.get("environment", {})
        assert {name for name in settings if name.startswith("KVBLEND_")} <= {option.envvar for option in options}
        assert {settings[name] for name in settings if re.search("KEY|PASSWORD|TOKEN", name)} <= {"given", None}
        assert "build" not in service or service["build"]["target"] in stages
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert all(Path(one["source"]).exists() for one in service.get("volumes", ()) if one["type"] == "bind")


@pytest.mark.parametrize(("files", "secret"), [(files, one) for files, secrets in SECRETS.items() for one in secrets])
def test_no_secret_has_a_default(files, secret):
    done = config(files, set(SECRETS[files]) - {secret})
    assert done.returncode != 0
    assert secret in done.stderr.decode()


def test_grafana_does_not_start_without_a_password():
    entrypoint = json.loads(config("compose.yaml", ["KVBLEND_API_KEY"]).stdout)["services"]["grafana"]["entrypoint"]
    line = [word.replace("$$", "$").replace("exec /run.sh", "true") for word in entrypoint]
    codes = [subprocess.run(line, env={"GF_SECURITY_ADMIN_PASSWORD": value}).returncode for value in ("", "given")]
    assert codes[0] != 0 == codes[1]


def test_the_ray_service_builds_its_application_and_needs_a_key(monkeypatch, tmp_path):
    manifest = yaml.safe_load((DEPLOY / "kuberay.yaml").read_text())["spec"]
    (wanted,) = ServeDeploySchema.model_validate(yaml.safe_load(manifest["serveConfigV2"])).applications
    assert wanted.import_path == f"{application.__module__}:{application.__name__}"
    assert f"ray=={manifest['rayClusterConfig']['rayVersion']}\n" in (DEPLOY.parent / "constraints.txt").read_text()
    monkeypatch.setenv("KVBLEND_CATALOG", "postgresql://127.0.0.1/x")
    monkeypatch.setenv("KVBLEND_OBJECT_STORE", "s3://x")
    with pytest.raises(UserError, match="--api-key"):
        application(wanted.args)
    (tmp_path / "kvblend.yaml").write_text("keys: [{name: bob, key: his-own, role: read}]")
    with_keys = application({"options": [*wanted.args["options"], "--config", tmp_path / "kvblend.yaml"]})
    assert [(key.name, key.role) for key in with_keys._bound_deployment.init_args[0].keys] == [("bob", "read")]
    monkeypatch.setenv("KVBLEND_API_KEY", "key")
    built = application(wanted.args)._bound_deployment
    assert [built.name] == [deployment.name for deployment in wanted.deployments]
    assert built.init_args[0].max_store_size == 200 * 10**9
