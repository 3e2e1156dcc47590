"""The decorator of every public function."""

import traceback
from collections.abc import Callable
from functools import wraps

from urbanchunks.errors import Interruption, RequestDeniedError, ServiceError, UserError
from urbanchunks.redaction import redact


def redact_exceptions[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Replace a `ServiceError`, and any exception whose traceback has a URL's credentials."""

    @wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except ServiceError as error:
            is_denied = isinstance(error, RequestDeniedError)
            remedy = "Check the URL and credentials, and run" if is_denied else "Run"
            raise Interruption(f"{error} {remedy} the same command again to resume.") from None
        except Exception as error:
            traceback_text = "".join(traceback.format_exception(error))
            if redact(traceback_text) == traceback_text:
                raise
            if isinstance(error, UserError):  # drop the cause, which has the credentials
                raise type(error)(error.message) from None
            raise OSError(redact(str(error))) from None

    return wrapper
