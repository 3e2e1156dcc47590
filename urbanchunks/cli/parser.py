"""Builds each command's argparse parser from its arguments class."""

import argparse
import importlib
from collections.abc import Callable
from dataclasses import MISSING
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from urbanchunks import __version__
from urbanchunks.errors import UserError
from urbanchunks.messages import Option, build_message

if TYPE_CHECKING:
    from urbanchunks.options.base import DeclaredOption
    from urbanchunks.options.resources import ResourceOptions

COMMAND_SUMMARIES = {
    "ingest": "turn tiles, point clouds, arrays or tables into a store",
    "cluster": "cluster a store into a map, a model and a report",
    "predict": "label a store with a saved model",
    "cover": "map ground, low objects, buildings and trees by name",
    "change": "map the loss and gain of trees and buildings between two surveys",
    "label": "name, merge and recolour a result's clusters",
    "sample": "draw random check points on a map, for assess",
    "assess": "measure a result's accuracy against reference data",
    "export": "write a result as polygons, as a table of zones, or onto a point cloud",
    "compare": "compare methods and numbers of clusters",
    "info": "describe a store or a result",
    "demo": "run the main job on a synthetic town",
}


class Invocation(NamedTuple):
    """A parsed command line."""

    command: str
    arguments: ResourceOptions
    prints_json: bool
    is_quiet: bool
    is_verbose: bool


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse_command_line(argv: list[str]) -> Invocation:
    """Parse and validate `argv`, which excludes the program's name."""
    name, parser = _parse_command(argv[0] if argv else "--help")
    module = importlib.import_module(f"urbanchunks.api.arguments.{name}")
    arguments_class: type[ResourceOptions] = getattr(module, f"{name.capitalize()}Arguments")
    _add_arguments(parser, arguments_class)
    if sum(token.partition("=")[0] == "--sheet" for token in argv) > 1:
        parser.error("--sheet can be given only once")
    values = vars(parser.parse_intermixed_args(argv[1:]))
    switches = [values.pop(switch, False) for switch in ("json", "quiet", "verbose")]
    return Invocation(name, arguments_class(**values), *switches)


def _parse_command(token: str) -> tuple[str, argparse.ArgumentParser]:
    """Return the command's name and its empty parser. Exit for `--help` and `--version`."""
    parser = _ArgumentParser(
        prog="urbanchunks", description="Cluster city LIDAR, or any matrix larger than RAM."
    )
    parser.add_argument("--version", action="version", version=f"urbanchunks {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: subparsers.add_parser(name, help=summary, description=summary.capitalize() + ".")
        for name, summary in COMMAND_SUMMARIES.items()
    }
    name = parser.parse_args([token]).command
    return name, parsers[name]


def _add_arguments(parser: argparse.ArgumentParser, arguments_class: type[ResourceOptions]) -> None:
    options = [option for option in arguments_class.list_options() if not option.spec.cli.is_hidden]
    titles = dict.fromkeys(option.help_group for option in options)
    groups = {title: parser.add_argument_group(title) if title else parser for title in titles}
    for option in options:
        groups[option.help_group].add_argument(*_get_names(option), **_get_settings(option))
    add_switch = groups[options[-1].help_group].add_argument
    add_switch("--json", action="store_true", help="Print the result as JSON.")
    add_switch("-q", "--quiet", action="store_true", help="Show no progress or notes.")
    add_switch("-v", "--verbose", action="store_true", help="Show more detail.")


def _get_names(option: DeclaredOption) -> list[str]:
    name, cli = option.field.name, option.spec.cli
    if cli.is_positional:
        return [name]
    flag = Option(name, flag=cli.flag).format_flag()
    has_long_form = len(name) > 1 and not flag.startswith("--")
    return [flag, f"--{name}"] if has_long_form else [flag]


def _get_settings(option: DeclaredOption) -> dict[str, Any]:
    """Return the keyword arguments for `add_argument`."""
    field, cli = option.field, option.spec.cli
    if field.type is bool:
        return {"action": "store_true", "help": _format_help(option)}
    settings: dict[str, object] = {
        "help": _format_help(option),
        "metavar": option.spec.metavar or "|".join(option.choices),
        "type": _build_value_parser(option),
        "nargs": cli.nargs,
        "default": cli.default or argparse.SUPPRESS,
    }
    if cli.is_repeatable:
        settings["action"] = "extend" if cli.nargs else "append"
    if not cli.is_positional:
        settings |= {"dest": field.name, "required": field.default is MISSING}
    return settings


def _build_value_parser(option: DeclaredOption) -> Callable[[str], object] | None:
    """Return the function that converts the option's text, or None if it stays a string."""
    parse = option.spec.cli.parse
    if parse is None:
        return option.numeric_type

    def parse_value(text: str) -> object:
        try:
            return parse(text)
        except ValueError:  # argparse's own message would show the function's name
            message = f"invalid value {text!r}, expected {option.spec.metavar}"
            raise argparse.ArgumentTypeError(message) from None

    return parse_value


def _format_help(option: DeclaredOption) -> str:
    text = build_message(option.spec.help).flag_text
    default = option.spec.cli.default or option.field.default
    if default not in (MISSING, None, ()) and default is not False:
        text += f" Default: {default}."
    return text.replace("%", "%%")
