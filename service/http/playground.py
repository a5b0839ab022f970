"""Serves the playground: static files, which use the same routes as any client."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter
from fastapi.responses import FileResponse

from service.measure.evaluation.questions import sample_documents

_FILES = Path(__file__).parents[1] / "playground"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
def page() -> FileResponse:
    return FileResponse(_FILES / "index.html", headers=_HEADERS)


@router.get("/playground/style.css")
def style() -> FileResponse:
    return FileResponse(_FILES / "style.css", headers=_HEADERS)


@router.get("/playground/script.js")
def script() -> FileResponse:
    return FileResponse(_FILES / "script.js", headers=_HEADERS, media_type="text/javascript")


@router.get("/playground/sample.json")
def sample() -> list[dict[str, Any]]:
    return [{"id": document.id, "title": document.title, "text": document.text} for document in sample_documents()]
