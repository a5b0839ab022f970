"""Serves the playground: static files, which use the same routes as any client."""

from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse

from blender.settings import DEFAULT_SELECTOR
from service.http.state import state_of
from service.measure.questions.question import sample_documents

_FILES = Path(__file__).parents[2] / "playground"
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
def script(name: Literal["script", "answers", "api", "page"]) -> FileResponse:
    return FileResponse(_FILES / f"{name}.js", headers=_HEADERS, media_type="text/javascript")


@router.get("/playground/ratio")
async def ratio(request: Request, tokens: Annotated[int, Query(ge=1, le=1 << 40)]) -> dict[str, float]:
    """The profile's, for so many stored tokens."""
    (engine := state_of(request).engine).check_loaded()
    return {"ratio": engine.thread.profile.ratio(DEFAULT_SELECTOR, tokens)}


@router.get("/playground/sample.json")
def sample() -> list[dict[str, Any]]:
    return [{"id": document.id, "title": document.title, "text": document.text} for document in sample_documents()]
