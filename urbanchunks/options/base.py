"""Option classes: frozen dataclasses whose fields define both a keyword and a flag.

A field's type gives its choices, and the type of its command-line value. Its `OptionSpec` gives
the rest. cyclopts does the same, but importing it takes 0.2 s.
"""

from annotationlib import Format, get_annotations
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import (
    Any,
    ClassVar,
    Literal,
    Protocol,
    Self,
    TypeAliasType,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
)

from urbanchunks.errors import UserError
from urbanchunks.messages import MessageLike, Option
from urbanchunks.validation import validate_choice


@dataclass(frozen=True)
class CommandLine:
    """An option's command-line settings that cannot be derived from its name and type."""

    flag: str | None = None
    parse: Callable[[str], object] | None = None
    nargs: Literal["?", "*", "+"] | None = None
    is_positional: bool = False
    is_repeatable: bool = False
    is_hidden: bool = False
    default: str | None = None  # if it differs from the Python default


REPEATABLE = CommandLine(is_repeatable=True)
POSITIONAL = CommandLine(is_positional=True)
OPTIONAL_POSITIONAL = CommandLine(is_positional=True, nargs="?")
_DEFAULT_FLAG = CommandLine()


@dataclass(frozen=True)
class OptionSpec:
    """The metadata of an option's field."""

    help: MessageLike
    metavar: str | None
    converter: Callable[[Any], object] | None
    cli: CommandLine


class Converted[Accepted, Canonical](Protocol):
    """The annotation of a field whose converter changes its type.

    mypy ignores `converter`, but takes a parameter's type from a descriptor's `__set__`. No
    descriptor exists at run time.
    """

    def __get__(self, instance: object, owner: type | None = None) -> Canonical: ...

    def __set__(self, instance: object, value: Accepted) -> None: ...


def option(
    help: MessageLike,
    metavar: str | None = None,
    *,
    default: object = MISSING,
    converter: Callable[[Any], object] | None = None,
    kw_only: bool = True,
    cli: CommandLine = _DEFAULT_FLAG,
) -> Any:
    """Declare a field of an option class.

    `converter` normalises every accepted form of the value, including the default and its own
    output. It raises `ValueError` or `TypeError` for a value that does not match `metavar`.
    """
    spec = OptionSpec(help, metavar, converter, cli)
    return field(default=default, kw_only=kw_only, metadata={OptionSpec: spec})


# With `frozen_default`, mypy would give an inherited `Converted` field its accepted type.
@dataclass_transform(kw_only_default=True, field_specifiers=(option,))
def option_class[T](cls: type[T]) -> type[T]:
    """Make a subclass of `Options` a frozen, keyword-only dataclass."""
    return dataclass(frozen=True, kw_only=True)(cls)


def get_spec(option_field: Field[object]) -> OptionSpec | None:
    """Return a field's metadata, or None if the field is internal."""
    return option_field.metadata.get(OptionSpec)


def get_member_types(annotation: object) -> list[object]:
    """Return the members of a union other than None, with type aliases resolved."""
    if isinstance(annotation, TypeAliasType):
        return get_member_types(annotation.__value__)
    if get_origin(annotation) is Converted:
        return get_member_types(get_args(annotation)[1])
    if get_origin(annotation) is Union:
        return [member for part in get_args(annotation) for member in get_member_types(part)]
    return [] if annotation is type(None) else [annotation]


def get_choices(annotation: object) -> tuple[str, ...]:
    """Return the values of a `Literal` type, which may be optional. Other types have none."""
    members = get_member_types(annotation)
    return get_args(members[0]) if [*map(get_origin, members)] == [Literal] else ()


@dataclass(frozen=True)
class DeclaredOption:
    """A public field of an option class, with the heading that `--help` lists it under."""

    field: Field[object]
    spec: OptionSpec
    help_group: str | None

    @property
    def choices(self) -> tuple[str, ...]:
        """The values that the field's type allows, if it is a `Literal`."""
        return get_choices(self.field.type)

    @property
    def accepted_type(self) -> object:
        """The type of the keyword, which is wider than the field's if it is converted."""
        annotation = self.field.type
        return get_args(annotation)[0] if get_origin(annotation) is Converted else annotation

    @property
    def numeric_type(self) -> type | None:
        """`int` or `float`, if the field's type is that, or that or None."""
        members = get_member_types(self.field.type)
        return next((member for member in (int, float) if members == [member]), None)


@option_class
class Options:
    """The base of option classes. It converts each field, and validates its choices."""

    help_group: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        for option_field in fields(self):
            if spec := get_spec(option_field):
                value = _convert_value(option_field.name, spec, getattr(self, option_field.name))
                choices = get_choices(option_field.type)
                if choices and not (value is None and option_field.default is None):
                    validate_choice(Option(option_field.name), value, choices)
                object.__setattr__(self, option_field.name, value)

    @classmethod
    def from_options(cls, source: Options, **overrides: object) -> Self:
        """Build this class from the fields that it shares with `source`, and from `overrides`."""
        shared_fields = set(fields(cls)) & set(fields(source))
        return cls(**{f.name: getattr(source, f.name) for f in shared_fields} | overrides)

    @classmethod
    def list_options(cls) -> list[DeclaredOption]:
        """Return the public fields: this class's own, then those of each base in turn."""
        remaining_fields = {option_field.name: option_field for option_field in fields(cls)}
        return [
            DeclaredOption(option_field, spec, vars(owner).get("help_group"))
            for owner in cls.__mro__
            for name in get_annotations(owner, format=Format.FORWARDREF)
            if (option_field := remaining_fields.pop(name, None))
            and (spec := get_spec(option_field))
        ]


def _convert_value(name: str, spec: OptionSpec, value: object) -> object:
    try:
        return spec.converter(value) if spec.converter else value
    except UserError:
        raise
    except ValueError, TypeError:
        raise UserError(
            t"{Option(name)} must have the form {spec.metavar}, got {value!r}."
        ) from None
