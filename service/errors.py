"""Refusals of a request, in OpenAI's terms."""

from storage.errors import UserError


class RequestError(UserError):
    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class TooLongError(RequestError):
    def __init__(self, message: str, tokens: str, maximum: int, param: str) -> None:
        """`tokens` is the prompt's length, or a bound such as "over 8192" if it was not counted."""
        super().__init__(message, param=param, code="context_length_exceeded")
        self.tokens, self.maximum = tokens, maximum


def no_model(name: str, served: str) -> RequestError:
    message = f"The model {name!r:.200} is not served here. Use {served!r}."
    return RequestError(message, status=404, param="model", code="model_not_found")


def no_collection(name: str, param: str) -> RequestError:
    return RequestError(f"There is no collection {name!r}.", status=404, param=param, code="collection_not_found")


def no_document(name: str, collection: str, param: str) -> RequestError:
    message = f"There is no document {name!r} in the collection {collection!r}."
    return RequestError(message, status=404, param=param, code="document_not_found")


def no_token(token: int, param: str) -> RequestError:
    return RequestError(f"The token id {token} is not in the model's vocabulary.", param=param)


def engine_stopped() -> RequestError:
    return RequestError("The engine has stopped.", status=503, code="engine_stopped")
