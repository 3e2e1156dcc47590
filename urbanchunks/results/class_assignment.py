"""Parsing of class specifications, and the mapping from clusters to classes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count

from urbanchunks.engine.storage.label_map import Legend, LegendEntry
from urbanchunks.errors import UserError
from urbanchunks.results.legend import get_default_colour
from urbanchunks.results.relabel import Relabelling

ClassSpecs = Mapping[str, object] | Iterable[str]

_HEX_COLOUR_PATTERN = re.compile(r"#[0-9a-fA-F]{6}")
_MAX_DESCRIBED_MEMBERS = 3  # members whose descriptions a class repeats
# Conventional map colours for keywords in a class name. The first match is used.
_CONVENTIONAL_COLOURS = {
    "water|river|lake|pond|sea": "#62a8c9",
    "building|built|roof|house|terrace": "#c8553d",
    "low|shrub|bush|hedge|grass|lawn|park": "#9bc56d",
    "tree|wood|woodland|forest|canopy|vegetation": "#1f6b47",
    "road|street|paved": "#7f7f7f",
    "ground|open|bare": "#ece7d5",
}


@dataclass(frozen=True)
class NamedClass:
    """A class and its member labels."""

    name: str | None
    members: tuple[int, ...]
    colour: str | None = None


def parse_class_specs(class_specs: ClassSpecs, legend: Legend) -> list[NamedClass]:
    """Parse strings such as `trees=3,4:#1f6b47`, or a mapping such as `{"trees": [3, 4]}`."""
    if isinstance(class_specs, Mapping):
        pairs = [(str(name), _format_members(members)) for name, members in class_specs.items()]
    else:
        pairs = [
            _split_class_spec(token)
            for token in ([class_specs] if isinstance(class_specs, str) else class_specs)
        ]
    classes = []
    for name, text in pairs:
        members, separator, digits = text.partition(":#")
        if separator and not _HEX_COLOUR_PATTERN.fullmatch(f"#{digits}"):
            raise UserError(f"The colour of {name!r} must be like #1f6b47, not {'#' + digits!r}.")
        labels = tuple(_resolve_label(token.strip(), legend) for token in members.split(","))
        classes.append(
            NamedClass(name.strip(), labels, f"#{digits.lower()}" if separator else None)
        )
    name_by_label: dict[int, str | None] = {}
    for named_class in classes:
        for member in named_class.members:
            if name_by_label.setdefault(member, named_class.name) != named_class.name:
                raise UserError(
                    f"Cluster {member} is given to both {name_by_label[member]!r} "
                    f"and {named_class.name!r}."
                )
    return classes


def _format_members(members: object) -> str:
    if isinstance(members, Iterable) and not isinstance(members, str):
        return ",".join(map(str, members))
    return str(members)


def _split_class_spec(class_spec: str) -> tuple[str, str]:
    name, _, members = class_spec.rpartition("=")
    if not name.strip():
        raise UserError(f"A class is given as NAME=0,1 or NAME=0,1:#rrggbb, not as {class_spec!r}.")
    return name, members


def _resolve_label(token: str, legend: Legend) -> int:
    """Return the label whose index or name in `legend` is `token`."""
    names = [entry.name for entry in legend]
    if token.isdecimal() and int(token) < len(legend):
        return int(token)
    if token in names:
        return names.index(token)
    name_list = "".join(f", {name}" for name in names if name)
    raise UserError(f"There is no cluster {token!r}. There are 0 to {len(legend) - 1}{name_list}.")


def build_relabelling(
    named_classes: Sequence[NamedClass],
    legend: Legend,
    cluster_sizes: Sequence[int],
    min_area_m2: float | None,
) -> Relabelling:
    """Number `named_classes` in order, followed by the unassigned labels of `legend`.

    A label goes to the first class that claims it, and classes with one name are one class.
    """
    default_classes = [NamedClass(entry.name, (j,), entry.colour) for j, entry in enumerate(legend)]
    merged: dict[str | int, NamedClass] = {}
    class_by_label: dict[int, int] = {}
    for named_class in [*named_classes, *default_classes]:
        members = tuple(dict.fromkeys(j for j in named_class.members if j not in class_by_label))
        if not members:
            continue
        key = named_class.name or members[0]
        first = merged.get(key, replace(named_class, members=()))
        merged[key] = NamedClass(
            first.name, first.members + members, first.colour or named_class.colour
        )
        class_by_label |= dict.fromkeys(members, list(merged).index(key))
    entries: list[LegendEntry] = []
    used_colours = {named_class.colour for named_class in merged.values() if named_class.colour}
    for named_class in merged.values():
        entries.append(_build_legend_entry(named_class, legend, cluster_sizes, used_colours))
        used_colours.add(entries[-1].colour)
    return Relabelling(
        tuple(class_by_label[j] for j in range(len(legend))), tuple(entries), min_area_m2
    )


def append_class(relabelling: Relabelling, name: str) -> Relabelling:
    """Return `relabelling` with a last class that no label belongs to."""
    used_colours = {entry.colour for entry in relabelling.legend}
    entry = _build_legend_entry(NamedClass(name, ()), (), (), used_colours)
    entry = replace(entry, description="added by a correction")
    return replace(relabelling, legend=(*relabelling.legend, entry))


def _build_legend_entry(
    named_class: NamedClass, legend: Legend, cluster_sizes: Sequence[int], used_colours: set[str]
) -> LegendEntry:
    members = [legend[j] for j in sorted(named_class.members, key=lambda j: -cluster_sizes[j])]
    description = "; ".join(entry.description for entry in members[:_MAX_DESCRIBED_MEMBERS])
    description += "; and others" * (len(members) > _MAX_DESCRIBED_MEMBERS)
    existing_colours = [entry.colour for entry in members if entry.name == named_class.name]
    conventional_colours = [
        colour
        for pattern, colour in _CONVENTIONAL_COLOURS.items()
        if re.search(rf"(?<![a-z])({pattern})s?(?![a-z])", (named_class.name or "").lower())
    ]
    choices = chain(
        existing_colours,
        conventional_colours[:1],
        (entry.colour for entry in members),
        map(get_default_colour, count()),
    )
    return LegendEntry(
        description,
        named_class.colour or next(c for c in choices if c not in used_colours),
        named_class.name,
    )
