"""`serve --config`."""

import pickle
from pathlib import Path

import pytest

from service.cli import serve
from service.http.middleware.access import all_keys, check_exposure
from service.settings import digest_of
from storage.document import Document
from storage.errors import UserError
from storage.search.bounds import parse_bounds
from tests.support.commands import command

SECRET = "hunter-two"
BOB = f"keys:\n  - name: bob\n    key: {SECRET}\n"


@pytest.fixture
def parse(tmp_path):
    def parse(text, *words, encoding="utf-8"):
        (tmp_path / "config.yaml").write_text(text, encoding)
        return serve.parse([*words, "--config", str(tmp_path / "config.yaml")])[0]

    return parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_gives_what_the_command_line_does(parse, encoding):
    text = """
        model: é/model
        store: /data/store
        max_store_size: 2GB
        max-body-size: 1000
        served-model-name: [no, 0123]
        api-key: hr:one
        no-learn: true
        int8: false
        allow-no-key: false
        kv-dtype: int8
        chat-template: "{{ messages }}"
    """
    words = "--model é/model --store /data/store --max-store-size 2GB --max-body-size 1000 --served-model-name no"
    words += " --served-model-name 0123 --api-key hr:one --no-learn --no-int8 --kv-dtype int8"
    expected = serve.parse([*words.split(), "--chat-template", "{{ messages }}"])[0]
    assert parse(text.replace("\n", "\r\n"), encoding=encoding) == expected
    assert (expected.learn, expected.store) == (False, Path("/data/store"))


def test_the_command_line_and_the_environment_win(parse, monkeypatch, tmp_path):
    monkeypatch.setenv("KVBLEND_PORT", "2")
    settings = parse("{host: a, port: 1, drain-seconds: 1, learn: false}", "--host", "b", "--learn")
    assert (settings.host, settings.port, settings.drain_seconds, settings.learn) == ("b", 2, 1, True)
    monkeypatch.setenv("KVBLEND_CONFIG", str(tmp_path / "config.yaml"))
    assert serve.parse([])[0].host == "a"


def test_keys_reach_a_replica_as_written_and_without_their_secrets(parse):
    text = """
        keys:
          - {name: admin, key: 0123}
          - name: bob
            key: hunter-two
            tenant: hr
            role: read
            collections: [2024]
            filter: {country: no, day: {$gte: 2024-01-01}, year: 2024, zip: 0123, open: true, code: "7"}
    """
    settings = parse(text, "--host", "0.0.0.0", "--api-key", "third:other")
    check_exposure(settings)
    assert SECRET.encode() not in pickle.dumps(settings)
    admin, bob, plain = all_keys(pickle.loads(pickle.dumps(settings)))
    assert (admin.digest, admin.tenant, admin.role, admin.bounds) == (digest_of("0123"), "default", "write", "")
    assert (bob.tenant, bob.role, plain.name, plain.role, settings.tenants) == ("hr", "read", "api-key-1", "write", 3)
    metadata = {"country": "no", "day": "2024-05-01", "year": 2024, "zip": "0123", "open": True, "code": "7"}
    assert parse_bounds(bob.bounds).admits("2024", Document("", metadata=metadata))
    assert not parse_bounds(bob.bounds).admits("wiki", Document("", metadata=metadata))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOB + "    roll: read", "line 4: a key has no field 'roll'"),
        (BOB + "    collection: wiki", "no field 'collection'"),
        (BOB + "    filters: {team: ops}", "no field 'filters'"),
        (BOB + "    role: readonly", "read or write"),
        (BOB + "    role:", "role has no value"),
        (BOB + "    role: read\n    role: write", "given twice"),
        (BOB + "role: read", "belongs in an entry"),
        (BOB + "  - role: read", "needs a `name`"),
        (BOB + "    collections:", "has no value"),
        (BOB + "    collections: []", "empty list"),
        (BOB + "    filter:", "lacks a value"),
        (BOB + "    filter:\n    team: ops", "no field 'team'"),
        (BOB + "    filter: {}", "empty filter"),
        (BOB + "    filter: {$or: [{team: ops}, {}]}", "empty filter"),
        (BOB + "    filter: {team:ops}", "lacks a value"),
        (BOB + "    filter: {team: a, team: b}", "twice"),
        (BOB + "    filter: {team: {$neq: hr}}", "'$neq' is none of"),
        (BOB + "    filter: {secret: {$ne: True}}", "small letters"),
        (BOB + "    filter: team=ops", "a filter is an object"),
        (BOB + "    filter: &a {$or: [*a]}", "too deeply"),
        (BOB + "  - {name: bob, key: other}", "same name"),
        (BOB + f"  - {{name: ann, key: {SECRET}}}", "same secret"),
        (BOB + f"api-key: {SECRET}\nkeys: []", "given twice"),
        (BOB + f"    role: read\napi-key: {SECRET}", "other rights to the key named 'bob'"),
        (f"keys: [{{name: {SECRET}, key: {SECRET}}}]", "cannot be a secret"),
        (f"keys: [{{name: bob, key:{SECRET}}}]", "no such field"),
        (f"keys: [{{name: bob, {SECRET}}}]", "no such field"),
        (f"keys: [{{{SECRET}: read}}]", "no such field"),
        (f"keys: [{{name: bob, key: *{SECRET}}}]", "valid YAML"),
        (f"keys: [{{name: bob, key: '{SECRET}}}]", "valid YAML"),
        (f"keys: [{{name: bob, key: !{SECRET} x}}]", "tags"),
        (f"keys: [{{name: bob, key: {SECRET}é}}]", "ASCII"),
        (f"keys: [{SECRET}]", "must be a mapping"),
        (f"keys: {{bob: {SECRET}}}", "takes a list"),
        ("keys: [{name: bob, key: '${BOB}'}]", "not expanded"),
        ("api-key: hr:$HR_KEY", "not expanded"),
        ("keys:", "takes a list"),
        ("api-key:", "has no value"),
        (BOB.replace("keys", "kyes"), "no field 'kyes'. The nearest is keys"),
        ("prot: 1", "The nearest is port"),
        ("port: http", "line 1: port:"),
        ("port: [1]", "one value"),
        ("learn: true\nno-learn: true", "opposite"),
        ("config: other.yaml", "no field 'config'"),
        ("ray-cpus: 2", "needs --replicas"),
        ("# nothing", "is empty"),
    ],
)
def test_a_mistake_is_refused_in_one_line_without_the_secret(parse, text, cause):
    with pytest.raises(UserError) as refused:
        check_exposure(parse(text))
    message = str(refused.value)
    assert cause in message
    assert not any(part in message for part in (SECRET, "\n"))


def test_the_command_prints_that_line(tmp_path):
    done = command("serve", "--config", tmp_path / "absent.yaml")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "absent.yaml cannot be read" in done.stderr
