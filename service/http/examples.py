"""The examples in `/docs`. Without them Swagger UI makes up a value for every field, and no route takes those.

They write to a collection of their own, so trying one replaces and deletes nothing of a user's.
"""

from typing import Any

from fastapi import FastAPI

from service.http.schemas.fields import Json

_COLLECTION = "example"
_QUESTION = "How many days of leave do staff get?"
_LEAVE = {"title": "Leave", "text": "Staff get 25 days of leave a year."}
_LUNCH = {"title": "Lunch", "text": "The canteen opens at noon."}
_STORING = {"collection": _COLLECTION, "documents": [{"id": "leave", **_LEAVE}, {"id": "lunch", **_LUNCH}]}
_ASKING = {"messages": [{"role": "user", "content": _QUESTION}], "documents": [_LEAVE]}
_RERANKING = {"query": _QUESTION, "documents": [_LUNCH["text"], _LEAVE["text"]]}

_BODIES: dict[str, Json] = {
    "/tokenize": {"prompt": _QUESTION},
    "/detokenize": {"tokens": [100, 101, 102]},
    "/v1/documents": _STORING,
    "/v1/estimates": _STORING,
    "/v1/revisions": {"collection": _COLLECTION, "ids": ["leave"]},
    "/v1/jobs": {"collection": _COLLECTION, "ids": ["leave"]},
    "/v1/search": {"collection": _COLLECTION, "query": _QUESTION},
    "/v1/embeddings": {"input": [_QUESTION]},
    "/v1/rerank": _RERANKING,
    "/v2/rerank": _RERANKING,
    "/v1/chat/completions": {**_ASKING, "max_tokens": 64},
    "/v1/responses": {"input": _QUESTION, "documents": [_LEAVE], "max_output_tokens": 64},
    "/v1/messages": {**_ASKING, "max_tokens": 64},
    "/v1/messages/count_tokens": _ASKING,
    "/v1/completions": {"prompt": f"Question: {_QUESTION}\nAnswer:", "documents": [_LEAVE], "max_tokens": 16},
}
_AFTER_STORING = "Send the example of `POST /v1/documents` first."
_NEEDS = {
    "/v1/jobs": _AFTER_STORING,
    "/v1/search": _AFTER_STORING,
    "/v1/rerank": "The server needs a `--rerank-model`.",
    "/v2/rerank": "The server needs a `--rerank-model`.",
}


def add_examples(app: FastAPI, model: str) -> None:
    """They are added when the description is first asked for, since making it would slow every start."""
    describe = app.openapi

    def describe_with_examples() -> dict[str, Any]:
        description = describe()
        _fill_bodies(description["paths"])
        _fill_form(description["paths"]["/v1/documents/upload"]["post"])
        _fill_parameters(description["paths"], model)
        return description

    app.openapi = describe_with_examples  # type: ignore[method-assign]


def _fill_bodies(paths: Json) -> None:
    for path, example in _BODIES.items():
        body = paths[path]["post"]["requestBody"]
        body["content"]["application/json"]["example"] = example
        if path in _NEEDS:
            body["description"] = _NEEDS[path]


def _fill_form(operation: Json) -> None:
    """An optional field starts empty, which an upload takes as not given."""
    fields = operation["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
    for name, field in fields.items():
        if name != "file" and not field.get("default"):
            field["examples"] = [""]
    fields["collection"]["examples"] = [_COLLECTION]


def _fill_parameters(paths: Json, model: str) -> None:
    examples = {
        ("get", "/v1/models/{id}"): {"id": model},
        ("get", "/v1/documents"): {"collection": _COLLECTION},
        ("get", "/v1/documents/{id}"): {"collection": _COLLECTION, "id": "leave"},
        ("delete", "/v1/documents/{id}"): {"collection": _COLLECTION, "id": "lunch"},
    }
    for (method, path), values in examples.items():
        for parameter in paths[path][method]["parameters"]:
            if parameter["name"] in values:
                parameter["example"] = values[parameter["name"]]
