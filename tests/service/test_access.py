"""Keys that are read-only, or bound to collections and a filter, over the whole route table of a real server.

The tenants `full` and `bare` have the same documents within the bounds, and `full` has others too. A bound key must
not be able to tell the two apart.
"""

import json
import logging
import re
from contextlib import closing
from string import Template

import pytest
from fastapi.routing import iter_route_contexts

from service.http import app
from service.measure.questions.question import sample_documents
from service.settings import DEFAULT_EMBEDDING_MODEL
from storage.catalog.catalog import Catalog, SegmentRow
from storage.catalog.view import View
from storage.document import Document
from storage.errors import OutOfBoundsError
from storage.keys import Scope, place_of
from storage.search.anchors import anchors_of
from storage.search.bounds import parse_bounds, spell_bounds
from storage.search.retrieval import Extent, Wording, search
from tests.support.servers import chat, learning_done, serving, sources, until

OURS, THEIRS, ELSEWHERE, UNSTORED = (document.text[:420].strip() for document in sample_documents()[:4])
THEIRS += " The zebracode opens the safe."
OPS, HR = {"team": "ops"}, {"team": "hr"}
BOUNDS = {"collections": ["wiki", "drafts"], "filter": OPS}
KEYS = {
    "admin": {},
    "reader": {"role": "read"},
    "bob": {"role": "read", **BOUNDS},
    "ann": BOUNDS,
    "by-filter": {"filter": OPS},
    "by-collection": {"collections": ["wiki"]},
}
BLEND = {"mode": "blend", "explain": True}
VARYING = {"created", "created_at", "timings_ms", "tokens_per_second", "room_bytes", "max_store_bytes"}


def questions(body_of):
    """For a route that takes a prompt."""
    fields = [
        {"documents": [{"id": "theirs"}], "collection": "wiki"},
        {"documents": [{"id": "elsewhere"}], "collection": "payroll"},
        {"documents": [{"id": "long"}], "collection": "wiki"},
        {"retrieve": {"collection": ["wiki", "payroll", "drafts"], "query": "Where is the zebracode?"}},
        {"retrieve": {"collection": "wiki", "filter": HR}},
        {"documents": [THEIRS, ELSEWHERE]},
    ]
    asked = [body_of("Why?") | one for one in fields]
    asked += [body_of(f"{text}\n\nWhy?") | {"collection": "wiki"} for text in (THEIRS, ELSEWHERE, UNSTORED)]
    return [{"json": one | {"blend": BLEND, "temperature": 0}} for one in asked]


def as_chat(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


def new(name, metadata=OPS, collection="wiki", text="New.", **fields):
    return {
        "json": {"documents": [{"id": name, "text": text, "metadata": metadata}], "collection": collection, **fields}
    }


def searching(**fields):
    return {"json": {"collection": "wiki", "query": f"{OURS[:40]} zebracode", **fields}}


HIDDEN_IDS = [
    {"id": "theirs", "params": {"collection": "wiki"}},
    {"id": "elsewhere", "params": {"collection": "payroll"}},
]
# Each route's requests for what is hidden. An `id` goes into its path, and one with a $ is made by the fixture.
READS = {
    "POST /v1/chat/completions": questions(as_chat),
    "POST /v1/messages": questions(as_chat),
    "POST /v1/messages/count_tokens": questions(as_chat),
    "POST /tokenize": questions(as_chat),
    "POST /v1/completions": questions(lambda text: {"prompt": text, "max_tokens": 1}),
    "POST /v1/responses": questions(lambda text: {"input": text, "max_output_tokens": 1}),
    "GET /v1/responses/{id}": [{"id": "$response"}],
    "DELETE /v1/responses/{id}": [{"id": "$response"}],
    "POST /v1/search": [
        *(searching(mode=mode) for mode in ("hybrid", "keyword", "vector")),
        searching(filter={"$or": [HR, OPS]}),
        searching(filter={"$id": "theirs"}),
        searching(exclude_ids=["ours"]),
        searching(collection="payroll"),
        searching(collection=["wiki", "drafts"]),
    ],
    "POST /v1/estimates": [
        new("theirs", HR, text=THEIRS),
        new("guess", text=THEIRS),
        new("elsewhere", collection="payroll", text=ELSEWHERE),
    ],
    "POST /v1/revisions": [
        {"json": {"collection": "wiki", "ids": ["theirs"]}},
        {"json": {"collection": "payroll", "ids": ["elsewhere"]}},
    ],
    "GET /v1/documents": [
        {"params": {"collection": name, "limit": limit}} for name in ("wiki", "payroll", "drafts") for limit in (2, 9)
    ],
    "GET /v1/documents/{id}": HIDDEN_IDS,
    "GET /v1/collections": [{}],
    "GET /v1/jobs": [{}, {"params": {"after": "$job"}}],
    "GET /v1/jobs/{id}": [{"id": "$job"}],
    "GET /v1/audits": [{}],
}
WRITES = {
    "POST /v1/documents": [new("x", HR), new("x", {}, wait=False), new("elsewhere", collection="payroll")],
    "POST /v1/documents/upload": [
        {"data": {"collection": name}, "files": {"file": ("a.txt", "New.")}} for name in ("wiki", "payroll")
    ],
    "DELETE /v1/documents/{id}": HIDDEN_IDS,
    "DELETE /v1/collections/{id}": [{"id": "payroll"}, {"id": "drafts"}],
    "DELETE /v1/learned": [{}],
    "POST /v1/jobs": [
        {"json": {"collection": "wiki", "ids": ["theirs"]}},
        {"json": {"collection": "payroll", "ids": ["elsewhere"]}},
    ],
    "POST /v1/jobs/{id}/cancel": [{"id": "$job"}],
}
WITHOUT_DOCUMENTS = {
    *("GET /v1/models", "GET /v1/models/{id}", "POST /detokenize"),
    *("POST /v1/embeddings", "POST /v1/rerank", "POST /v2/rerank"),
}
OF_ONE_KEY = {"GET /v1/audits", "GET /v1/responses/{id}", "DELETE /v1/responses/{id}"}  # these have tests of their own
WITHOUT_KEY = re.compile(r"GET /(health|ready|metrics|playground/.*|docs.*|openapi\.json|)")


class Team:
    def __init__(self, client, routes):
        self.client, self.routes, self.made = client, routes, {}

    def using(self, name, tenant="full"):
        self.client.headers["Authorization"] = f"Bearer secret-of-{name}-in-{tenant}"
        return self.client

    def send(self, name, tenant, route, request):
        method, path = route.split()
        request = dict(request)
        for field in request.keys() - {"files"}:
            request[field] = json.loads(Template(json.dumps(request[field])).safe_substitute(self.made))
        response = self.using(name, tenant).request(method, path.replace("{id}", request.pop("id", "x")), **request)
        if "blend" in response.text and response.is_success:
            learning_done(self.client)
        return response

    def documents(self):
        admin = self.using("admin")
        names = [one["id"] for one in admin.get("/v1/collections").json()["data"]]
        return {name: admin.get("/v1/documents", params={"collection": name}).json() for name in names}


@pytest.fixture(scope="module")
def team(llama, tmp_path_factory):
    folder, routes = tmp_path_factory.mktemp("team"), set()
    keys = [
        {"name": f"{name}-{tenant}", "key": f"secret-of-{name}-in-{tenant}", "tenant": tenant, **rights}
        for name, rights in KEYS.items()
        for tenant in ("full", "bare")
    ]
    (folder / "config.yaml").write_text(json.dumps({"keys": keys}))

    def noting_routes(application, settings, bounded=app.bounded):
        for route in iter_route_contexts(application.routes):
            routes.update(f"{method} {route.path_format}" for method in (route.methods or {"GET"}) - {"HEAD"})
        return bounded(application, settings)

    options = ["--config", str(folder / "config.yaml"), "--embedding-model", DEFAULT_EMBEDDING_MODEL]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(app, "bounded", noting_routes)
        with serving(llama, folder / "store", *options) as client:
            yield fill(Team(client, routes))


def respond(client, name=None, **fields):
    documents = {"documents": [{"id": name}], "collection": "wiki"} if name else {}
    return client.post("/v1/responses", json={"input": "Why?", "max_output_tokens": 1, **documents, **fields})


def fill(team):
    def put(*arguments, **fields):
        return team.client.post("/v1/documents", **new(*arguments, **fields)).raise_for_status().json()

    for tenant in ("bare", "full"):
        team.using("admin", tenant)
        put("ours", text=OURS)
        put("short", text="The safe is in the cellar.")
    put("theirs", HR, text=THEIRS)
    put("long", HR, text=" " * 300_000 + "Too long for a prompt.", kv=False)
    put("draft", HR, "drafts")
    put("elsewhere", OPS, "payroll", ELSEWHERE)
    team.made["job"] = put("queued", HR, wait=False)["id"]
    until(lambda: team.client.get(f"/v1/jobs/{team.made['job']}").json()["status"] == "completed")
    team.made["response"] = respond(team.client, "theirs", blend=BLEND).json()["id"]
    for text in (THEIRS, ELSEWHERE, UNSTORED, UNSTORED):  # into the prefix cache, and the last is learned
        chat(team.client, f"{text}\n\nWhy?", max_tokens=1).raise_for_status()
        learning_done(team.client)
    return team


def steady(response):
    """Without what differs between any two requests. Spare time may make a cached prefix exact."""

    def kept(fields):
        if "segments" in fields and "timings_ms" in fields:
            found = [(one["document_id"], one["source"], one["text"]) for one in fields["segments"]]
            return {"segments": found, "warnings": fields["warnings"]}
        return {name: value for name, value in fields.items() if name not in VARYING}

    return response.status_code, json.loads(re.sub(r"[0-9a-f]{24,}", "", response.text), object_hook=kept)


def test_every_route_is_tested_here_and_needs_a_key(team):
    guarded = {route for route in team.routes if not WITHOUT_KEY.fullmatch(route)}
    assert guarded == {*READS, *WRITES, *WITHOUT_DOCUMENTS}
    assert {team.send("nobody", "full", route, {}).status_code for route in guarded} == {401}


@pytest.mark.parametrize("name", ["reader", "bob"])
def test_a_read_only_key_gets_403_on_writes_and_on_nothing_else(team, name):
    refused = {
        one for one in (*READS, *WRITES, *WITHOUT_DOCUMENTS) if team.send(name, "full", one, {}).status_code == 403
    }
    assert refused == set(WRITES)


@pytest.mark.parametrize("route", READS)
def test_a_bound_key_reads_as_if_other_documents_did_not_exist(team, route):
    for request in READS[route]:
        full, bare = (steady(team.send("bob", tenant, route, request)) for tenant in ("full", "bare"))
        assert full == bare, request
        assert full[0] in (200, 404), full


@pytest.mark.parametrize("route", sorted(READS.keys() - OF_ONE_KEY))
def test_the_same_requests_show_those_documents_to_a_key_without_bounds(team, route):
    pairs = ([steady(team.send("reader", tenant, route, one)) for tenant in ("full", "bare")] for one in READS[route])
    assert any(full != bare for full, bare in pairs)


@pytest.mark.parametrize("route", WRITES)
def test_a_bound_key_changes_nothing_outside_its_bounds(team, route):
    before = team.documents()
    for request in WRITES[route]:
        full, bare = (steady(team.send("ann", tenant, route, request)) for tenant in ("full", "bare"))
        assert full == bare, request
        assert full[0] in (403, 404), full
    assert team.documents() == before


@pytest.mark.parametrize("wait", [True, False])
def test_a_bound_key_cannot_take_another_documents_id_or_give_its_own_away(team, wait):
    before = team.documents()
    for request in (new("theirs", wait=wait), new("ours", HR, wait=wait)):
        refused = team.using("ann").post("/v1/documents", **request)
        assert (refused.status_code, refused.json()["error"]["code"]) == (403, "out_of_bounds")
    table = {"file": ("t.csv", "id,text,team\ntheirs,A row.,ops")}
    refused = team.client.post("/v1/documents/upload", data={"collection": "wiki", "wait": str(wait)}, files=table)
    assert (refused.status_code, "API" in refused.text) == (403, False)  # nor does it say where that one came from
    assert team.documents() == before


def test_a_stored_response_keeps_within_the_bounds_of_its_key(team):
    theirs = team.made["response"]
    for name in ("bob", "reader"):
        assert respond(team.using(name), previous_response_id=theirs).status_code == 400
        assert team.client.get(f"/v1/responses/{theirs}").status_code == 404
        assert team.client.delete(f"/v1/responses/{theirs}").status_code == 404
    assert team.using("admin").get(f"/v1/responses/{theirs}").status_code == 200
    team.using("admin").post("/v1/documents", **new("moving")).raise_for_status()
    first, second = (respond(team.using("bob"), "moving").json()["id"] for _ in range(2))
    assert team.using("ann").get(f"/v1/responses/{first}").status_code == 404  # though she has the same bounds
    assert team.using("bob").delete(f"/v1/responses/{first}").status_code == 200
    assert respond(team.client, previous_response_id=second).status_code == 200
    team.using("admin").post("/v1/documents", **new("moving", HR)).raise_for_status()
    assert team.using("bob").get(f"/v1/responses/{second}").status_code == 404
    team.using("admin").delete("/v1/documents/moving?collection=wiki").raise_for_status()


def test_a_bound_key_has_its_documents_with_the_kv_that_others_computed(team):
    bob, blend = team.using("bob"), BLEND | {"prefix_cache": False}
    assert bob.get("/v1/collections").json()["data"] == [{"id": "wiki", "documents": 2}]
    assert bob.get("/v1/documents/ours?collection=wiki").json()["text"] == OURS
    (estimate,) = bob.post("/v1/estimates", **new("ours", text=OURS)).json()["data"]
    assert (estimate["unchanged"], estimate["missing_tokens"]) == (True, 0)
    for fields in (
        {"documents": [{"id": "ours"}]},
        {"documents": [OURS]},
        {"question": f"{OURS}\n\nWhy?"},
        {"retrieve": {"top_k": 1, "query": OURS}},
    ):
        assert sources(chat(bob, collection="wiki", blend=blend, **fields)) in (["disk"], ["memory"])


def test_a_bound_key_has_a_prefix_cache_and_learned_text_of_its_own(team):
    bob, text = team.using("bob"), sample_documents()[5].text[:400]
    cached = [chat(bob, text).json()["usage"]["prompt_tokens_details"]["cached_tokens"] for _ in range(2)]
    assert cached[1] > cached[0] + 50
    inline = {"documents": [text[::-1]], "blend": BLEND | {"prefix_cache": False}}
    assert sources(chat(bob, **inline)) == ["miss"]
    learning_done(bob)
    assert sources(chat(bob, **inline)) == ["disk"]


def test_what_a_bound_key_writes_serves_others_and_its_deletes_stop_at_its_bounds(team):
    before, ann = team.documents(), team.using("ann")
    ann.post("/v1/documents", **new("anns", collection="drafts", text="Ann wrote this.")).raise_for_status()
    table = {"file": ("t.csv", "id,text,team\nrow,A row.,ops")}
    job = ann.post("/v1/documents/upload", data={"collection": "drafts", "wait": "false"}, files=table).json()["id"]
    until(lambda: ann.get(f"/v1/jobs/{job}").json()["status"] == "completed")
    assert [one["id"] for one in ann.get("/v1/jobs").json()["data"]] == [job]
    asked = {"documents": [{"id": "anns"}, {"id": "row"}], "collection": "drafts", "blend": BLEND}
    assert sources(chat(team.using("reader"), **asked)) == ["disk", "disk"]
    assert team.using("ann").delete("/v1/collections/drafts").json()["documents"] == 2
    assert team.documents() == before


def test_a_bound_keys_shorter_table_removes_no_row_outside_its_bounds(team):
    def upload(name, *rows):
        table = {"file": ("rows.csv", "\n".join(["id,text,team", *rows]))}
        team.using(name).post("/v1/documents/upload", data={"collection": "rows"}, files=table).raise_for_status()

    upload("admin", "1,One,ops", "2,Two,ops", "3,Three,hr")
    upload("by-filter", "1,One,ops")
    assert [one["id"] for one in team.documents()["rows"]["data"]] == ["1", "3"]
    team.client.delete("/v1/collections/rows").raise_for_status()


def test_collections_and_a_filter_each_bind_without_the_other(team):
    def counts(name):
        return {one["id"]: one["documents"] for one in team.using(name).get("/v1/collections").json()["data"]}

    assert counts("by-filter") == {"payroll": 1, "wiki": 2}
    assert counts("by-collection") == {"wiki": 5}
    assert team.client.get(f"/v1/jobs/{team.made['job']}").is_success


def test_the_log_names_the_key_and_not_its_secret(team, caplog):
    def logged():
        all_fields = [getattr(record, "fields", {}) for record in caplog.records]
        return [fields for fields in all_fields if fields.get("route") == "/v1/learned"]

    with caplog.at_level(logging.INFO, "service.http.middleware.tracing"):
        team.using("bob").delete("/v1/learned")
        until(logged)
    (fields,) = logged()
    assert (fields["key"], fields["tenant"], fields["status"]) == ("bob-full", "full", 403)
    assert "secret" not in str(fields)


def check_catalog(catalog):
    """The transaction itself refuses, so a document that comes after the route's check is safe too."""

    def put(name, metadata, bounds=""):
        document = Document(OURS, name, metadata=metadata)
        catalog.put("t", "wiki", [(document, [SegmentRow(OURS, 1, name)])], bounds=bounds)

    bounds = spell_bounds(["wiki"], OPS)
    view = View(catalog, Scope("t", bounds=bounds))
    put("ours", OPS, bounds)
    for number in range(6):
        put(f"theirs-{number}", HR)
    with pytest.raises(OutOfBoundsError):
        put("theirs-0", OPS, bounds)
    assert [one.id for one in view.page("wiki", "", 1, None)[0]] == list(view.get("wiki", ["ours", "theirs-0"]))
    assert (view.collections("", 9), view.withheld(["ours", "theirs-0"])) == ({"wiki": 1}, {"theirs-0"})
    found = catalog.passages.anchored([place_of("t")], dict(anchors_of(OURS)), bounds=parse_bounds(bounds))
    assert {passage.document_id for _, passage, _ in found} == {"ours"}  # though six newer copies are hidden
    for collection, expected in (("wiki", ["ours"]), ("payroll", [])):
        extent = Extent("t", [collection], bounds=parse_bounds(bounds))
        hits, _ = search(catalog.database, None, extent, [Wording(OURS)], 9)
        assert [one.hit.document_id for one in hits] == expected
    assert (view.jobs(9), view.delete("wiki", "theirs-0"), view.delete_collection("wiki")) == (([], False), False, 1)
    assert catalog.collections("t") == {"wiki": 6}


def test_the_catalog_keeps_to_bounds_by_itself(tmp_path):
    with closing(Catalog(tmp_path)) as catalog:
        check_catalog(catalog)
