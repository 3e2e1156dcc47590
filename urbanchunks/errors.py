"""The errors that users can act on."""

from urbanchunks.messages import MessageLike, build_message


class UserError(ValueError):
    """A problem with the input, the options or the resources. Its message states the remedy.

    `str(error)` names options as Python keywords. `error.message` also has them as flags.
    """

    def __init__(self, message: MessageLike) -> None:
        self.message = build_message(message)
        super().__init__(self.message.keyword_text)


class Interruption(UserError):
    """A transient failure. The work so far is kept, and the same command resumes from it."""


class ServiceError(Exception):
    """A request to a server failed, so nothing is known about the file's existence or content.

    It is neither a `ValueError` nor an `OSError`, which readers handle as a damaged or absent file.
    Public functions raise it as an `Interruption`.
    """


class RequestDeniedError(ServiceError):
    """A server refused a request, as with HTTP status 401 or 403."""
