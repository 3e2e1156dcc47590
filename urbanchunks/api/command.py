"""Wraps a command's implementation as a public function that takes options as keywords."""

import inspect
import re
import textwrap
from annotationlib import type_repr
from collections.abc import Callable, Collection, Iterable
from dataclasses import MISSING, fields
from functools import wraps
from inspect import Parameter, Signature
from typing import cast

from urbanchunks.engine.runtime.resources import Resources
from urbanchunks.messages import build_message
from urbanchunks.options.base import DeclaredOption
from urbanchunks.options.resources import ResourceOptions
from urbanchunks.public_api import redact_exceptions

_DOCSTRING_WIDTH = 92
_MODULE_PREFIX = re.compile(r"\b(collections\.abc|typing|urbanchunks[a-z_.]*)\.")


def command[**P, A: ResourceOptions, R](
    arguments_class: Callable[P, A],
) -> Callable[[Callable[[A, Resources], R]], Callable[P, R]]:
    """Give a function the signature of `arguments_class`, and its help as numpydoc."""
    options = cast(type[ResourceOptions], arguments_class).list_options()
    parameters = [_build_parameter(option) for option in options]

    def decorate(implementation: Callable[[A, Resources], R]) -> Callable[P, R]:
        return_type = implementation.__annotations__["return"]
        signature = Signature(parameters, return_annotation=return_type)

        @wraps(implementation)
        def function(*args: P.args, **kwargs: P.kwargs) -> R:
            _check_keywords(implementation.__name__, kwargs, signature.parameters)
            signature.bind(*args, **kwargs)
            arguments = arguments_class(*args, **kwargs)
            return _run_implementation(implementation, arguments, Resources.from_options(arguments))

        function.__doc__ = _build_docstring(implementation.__doc__ or "", options, signature)
        wrapper = redact_exceptions(function)
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters} | {
            "return": return_type
        }
        vars(wrapper)["__signature__"] = signature
        return wrapper

    return decorate


def run_command[R](
    function: Callable[..., R], arguments: ResourceOptions, resources: Resources
) -> R:
    """Run a `command` function on arguments that are already built."""
    implementation: Callable[[ResourceOptions, Resources], R] = inspect.unwrap(function)
    return redact_exceptions(_run_implementation)(implementation, arguments, resources)


def _run_implementation[A: ResourceOptions, R](
    implementation: Callable[[A, Resources], R], arguments: A, resources: Resources
) -> R:
    values = {field.name: getattr(arguments, field.name) for field in fields(arguments)}
    if values.get("force") and values.get("output"):
        from urbanchunks.api.output_paths import check_inputs_not_replaced

        check_inputs_not_replaced(values["output"], values)
    return implementation(arguments, resources)


def _check_keywords(function_name: str, keywords: Iterable[str], names: Collection[str]) -> None:
    for keyword in keywords:
        if keyword not in names:
            from difflib import get_close_matches

            matches = get_close_matches(keyword, names, n=1)
            suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
            raise TypeError(
                f"{function_name}() got an unexpected keyword argument {keyword!r}.{suggestion}"
            )


def _build_parameter(option: DeclaredOption) -> Parameter:
    field = option.field
    return Parameter(
        field.name,
        Parameter.KEYWORD_ONLY if field.kw_only else Parameter.POSITIONAL_OR_KEYWORD,
        default=Parameter.empty if field.default is MISSING else field.default,
        annotation=option.accepted_type,
    )


def _build_docstring(docstring: str, options: list[DeclaredOption], signature: Signature) -> str:
    """Insert a numpydoc Parameters section before the Returns section."""
    summary, heading, remainder = docstring.partition("Returns\n---")
    entries = [_format_entry(option, signature.parameters[option.field.name]) for option in options]
    lines = [summary.rstrip(), "", "Parameters", "----------", *entries, "", heading + remainder]
    return "\n".join(lines)


def _format_entry(option: DeclaredOption, parameter: Parameter) -> str:
    if option.choices:
        type_text = "{" + ", ".join(map(repr, option.choices)) + "}"
    else:
        type_text = _MODULE_PREFIX.sub("", type_repr(parameter.annotation))
    if parameter.default is not Parameter.empty:
        type_text += f", default {parameter.default!r}"
    description = textwrap.fill(build_message(option.spec.help).keyword_text, _DOCSTRING_WIDTH)
    return f"{parameter.name} : {type_text}\n{textwrap.indent(description, '    ')}"
