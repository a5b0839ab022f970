"""Keeps a start from waiting on a model hub that does not answer."""

import functools
import logging
import threading
from contextlib import suppress

import huggingface_hub
from huggingface_hub import constants

_PATIENCE_SECONDS = 5

log = logging.getLogger(__name__)


def go_offline_if_unreachable(name: str) -> None:
    """Only if the model is cached. The hub's client would try each of its files again and again."""
    with suppress(ValueError):  # it is a path
        is_cached = isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str)
        if is_cached and not constants.HF_HUB_OFFLINE and not _answers(name):
            log.warning("The model hub does not answer, so only the models that are cached can be loaded.")
            constants.HF_HUB_OFFLINE = True


@functools.cache
def _answers(name: str) -> bool:
    """It asks on another thread, since no timeout covers the look-up of the hub's address."""
    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):
            url = huggingface_hub.hf_hub_url(name, "config.json")
            status = huggingface_hub.get_session().head(url, timeout=_PATIENCE_SECONDS).status_code
            if status < 500 and status != 429:
                answered.set()

    (thread := threading.Thread(target=ask, name="kvblend-hub", daemon=True)).start()
    thread.join(_PATIENCE_SECONDS)
    return answered.is_set()
