"""Translation of the engine's option names to the estimators' parameter names, in messages."""

import re
from collections.abc import Callable
from functools import wraps

from urbanchunks.errors import UserError
from urbanchunks.messages import MessageLike, build_message

_PARAMETER_NAMES = {"k": "n_clusters", "seed": "random_state"}
# The two forms that `Option.format_keyword` produces.
_OPTION_PATTERN = re.compile(r"(?<=`)\w+(?=`)|\b\w+(?==)")


def format_for_estimator(message: MessageLike) -> str:
    """Return the text of `message`, with the estimators' names for its options."""
    text = build_message(message).keyword_text
    return _OPTION_PATTERN.sub(lambda match: _PARAMETER_NAMES.get(match[0], match[0]), text)


def translate_option_names[**P, T](method: Callable[P, T]) -> Callable[P, T]:
    """Decorate an estimator's method, so that its errors use the estimators' parameter names."""

    @wraps(method)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return method(*arguments, **keywords)
        except UserError as error:
            error.message = error.message._replace(keyword_text=format_for_estimator(error.message))
            error.args = (error.message.keyword_text,)
            raise

    return wrapper
