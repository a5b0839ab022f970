"""Serves the playground: static files, which use the same routes as any client."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

from service.measure.questions.question import sample_documents

_FILES = Path(__file__).parents[2] / "playground"
_SCRIPTS = {file.stem: file for file in _FILES.glob("*.js")}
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


@router.get("/playground/{name}.js")
def script(name: str) -> FileResponse:
    if name not in _SCRIPTS:
        raise HTTPException(404)
    return FileResponse(_SCRIPTS[name], headers=_HEADERS, media_type="text/javascript")


@router.get("/playground/sample.json")
def sample() -> list[dict[str, Any]]:
    return [{"id": document.id, "title": document.title, "text": document.text} for document in sample_documents()]
