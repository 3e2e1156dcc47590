"""Results as text for a terminal."""

from collections.abc import Callable, Sequence
from typing import Any

from urbanchunks.formatting import format_area, format_names, format_size, select_area_format
from urbanchunks.report.comparison_table import list_footnotes, select_columns

_MAX_TABLE_ROWS = 50  # of a table, in a terminal
_MAX_MATRIX_COLUMNS = 12  # of classes, in a terminal

# A command's JSON summary, or an object within it. The keys depend on the command.
type Summary = dict[str, Any]


def format_table(rows: Sequence[Sequence[str]], left_aligned_columns: set[int]) -> list[str]:
    """Format `rows` as lines. Columns not in `left_aligned_columns` are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[j]) if j in left_aligned_columns else cell.rjust(widths[j])
            for j, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]


def _format_summary_rows(summary: Summary) -> list[tuple[str, str]]:
    missing = f"{summary['missing_share']:.1%} missing"
    shape = " x ".join(
        f"{n:,}" for n in (summary["n_samples"], summary["n_features"]) if n is not None
    )
    facts = [("Samples", f"{shape} ({missing})")]
    if "features" in summary:
        facts.append(("Features", format_names(summary["features"], 6)))
    if summary.get("shape"):
        (rows, columns), (width, height) = summary["shape"], summary["cell_m"]
        cell = f"{width:g}" if width == height else f"{width:g} x {height:g}"
        facts.append(
            ("Grid", f"{columns} x {rows} cells of {cell} m, CRS {summary['crs'] or 'none'}")
        )
        facts.append(("Extent", ",".join(f"{edge:.12g}" for edge in summary["extent"])))
    if "size_bytes" in summary:
        facts.append(("Size", format_size(summary["size_bytes"])))
    if summary.get("keys"):
        facts.append(("Keys", format_names(summary["keys"], 6)))
    if summary.get("sources"):
        facts.append(("Sources", format_names(summary["sources"], 2)))
    if "verified_chunks" in summary:
        facts.append(("Verified", f"{summary['verified_chunks']:,} chunks match their checksums"))
    if "seconds" in summary:
        peak, budget = (
            format_size(summary[f"{k}_bytes"]) for k in ("peak_memory", "memory_budget")
        )
        facts.append(
            ("Took", f"{summary['seconds']:.1f} s, with a peak of {peak} in a budget of {budget}")
        )
    return facts


def _format_cluster_description(cluster: Summary) -> str:
    name, description = cluster.get("name"), cluster["description"]
    return f"{name} ({description})" if name and name != description else str(description)


def format_result(summary: Summary) -> str:
    """Return the summary of a result."""
    method = f"{summary['title']}, k = {summary['k']}"
    method += f", m = {summary['m']:.4g}" if summary["m"] else ""
    state = "NOT CONVERGED" if summary["converged"] is False else ""
    state = "COLLAPSED" if summary["collapsed"] else state
    head = [
        ("Result", summary["result"]),
        *[("Store", summary["store"])] * bool(summary["store"]),
        *[("Zones", f"{summary['result']}/zones.csv")] * bool(summary["zone_source"]),
        ("Method", method),
    ]
    if summary["objective"] is not None:
        head.append(
            ("Objective", f"{summary['objective']:.8g} (passes: {summary['passes']}) {state}")
        )
    if accuracy := summary["accuracy"]:
        head.append(
            (
                "Accuracy",
                f"{accuracy['accuracy']:.1%} of {accuracy['n_samples']:,} {accuracy['unit']}",
            )
        )
    rows = [("Cluster", "Samples", "Share", "Area" * bool(summary["shape"]), "Description")]
    format_cluster_area = select_area_format(c["area_m2"] for c in summary["clusters"])
    for c in summary["clusters"][:_MAX_TABLE_ROWS]:
        area = "" if c["area_m2"] is None else format_cluster_area(c["area_m2"])
        rows.append(
            (
                str(c["cluster"]),
                f"{c['size']:,}",
                f"{c['share']:.1%}",
                area,
                _format_cluster_description(c),
            )
        )
    more = ["(clusters.csv has the rest)"] * (summary["k"] > _MAX_TABLE_ROWS)
    return "\n".join(
        [
            *format_table(head + _format_summary_rows(summary), {0, 1}),
            "",
            *format_table(rows, {4}),
            *more,
        ]
    )


def format_store(summary: Summary) -> str:
    """Return the summary of a store."""
    return "\n".join(
        format_table([("Store", summary["store"]), *_format_summary_rows(summary)], {0, 1})
    )


def format_info(summary: Summary) -> str:
    """Return the summary of a store or a result."""
    return format_result(summary) if "result" in summary else format_store(summary)


def format_assessment(summary: Summary) -> str:
    """Return the figures, the table of classes and the confusion matrix."""
    count, kappa, classes = summary["n_samples"], summary["kappa"], summary["classes"]
    area = f" ({format_area(count * summary['cell_m2'])})" if summary["cell_m2"] else ""
    head = [
        ("Result", summary["result"]),
        ("Truth", summary["truth"]),
        ("Compared", f"{count:,} {summary['unit']}{area}"),
        ("Accuracy", _format_interval(summary["accuracy"], summary.get("accuracy_ci95"))),
        ("Kappa", "-" if kappa is None else f"{kappa:.3f}"),
        *([("Report", f"{summary['output']}/report.html")] if "output" in summary else []),
    ]
    rows: list[tuple[str, ...]] = [("Class", "Precision", "Recall", "IoU", "In truth", "In result")]
    for name, c in list(classes.items())[:_MAX_TABLE_ROWS]:
        ratios = (f"{c[metric]:.1%}" for metric in ("precision", "recall", "iou"))
        rows.append((name, *ratios, f"{c['in_truth']:,}", f"{c['in_result']:,}"))
    matrix = ["(--json has every class, and the confusion matrix)"]
    if len(classes) <= _MAX_MATRIX_COLUMNS:
        counts = zip(classes, summary["matrix"], strict=True)
        lines = [(name, *(f"{n:,}" for n in row)) for name, row in counts]
        matrix = format_table([("Truth \\ result", *classes), *lines], {0})
    sections = [format_table(head, {0, 1}), format_table(rows, {0}), matrix]
    if "mapped_m2" in summary:
        sections.append(_format_adjusted_areas(summary))
    if summary.get("zones") and len(classes) <= _MAX_MATRIX_COLUMNS:
        sections.append(_format_adjusted_zones(summary["zones"]))
    return "\n\n".join(map("\n".join, sections))


def _format_interval(fraction: float, half_width: float | None) -> str:
    return f"{fraction:.1%}" + ("" if half_width is None else f" ± {half_width:.1%}")


def _format_adjusted_share(class_areas: Summary, total_m2: float) -> str:
    return _format_interval(
        class_areas["area_m2"] / total_m2, class_areas["area_ci95_m2"] / total_m2
    )


def _format_adjusted_areas(summary: Summary) -> list[str]:
    classes = dict(list(summary["classes"].items())[:_MAX_TABLE_ROWS])
    format_m2 = select_area_format(c["area_m2"] for c in classes.values())
    rows = [
        (
            name,
            format_m2(c["mapped_m2"]),
            f"{format_m2(c['area_m2'])} ± {format_m2(c['area_ci95_m2'])}",
            _format_adjusted_share(c, summary["mapped_m2"]),
        )
        for name, c in classes.items()
    ]
    return format_table([("Class", "On the map", "Adjusted (95%)", "Share"), *rows], {0})


def _format_adjusted_zones(zones: list[Summary]) -> list[str]:
    rows = [
        (
            zone["zone"],
            f"{zone['mapped_share']:.1%}",
            f"{zone['points']:,}",
            *(_format_adjusted_share(c, zone["mapped_m2"]) for c in zone["classes"].values()),
        )
        for zone in zones[:_MAX_TABLE_ROWS]
    ]
    return format_table([("Zone", "Mapped", "Points", *zones[0]["classes"]), *rows], {0})


def format_export(summary: Summary) -> str:
    """Return what was written and, for points, what each label means."""
    lines = [f"Wrote {summary['count']:,} {summary['kind']} to {summary['output']}"]
    if classes := list(summary.get("classes", {}).items())[:_MAX_TABLE_ROWS]:
        rows = [(str(label), name, f"{count:,}") for label, (name, count) in enumerate(classes)]
        lines += ["", *format_table([("Cluster", "Class", "Points"), *rows], {1})]
    return "\n".join(lines)


def format_comparison(summary: Summary) -> str:
    """Return the data's name, the table of runs, and how to read it."""
    runs, columns = summary["runs"], select_columns(summary)
    head = [
        ("Store", summary["store"]),
        ("Samples", f"{runs[0]['n_samples']:,} x {runs[0]['n_features']:,}"),
        ("Report", f"{summary['comparison']}/report.html"),
    ]
    rows = [
        [column.heading for column in columns],
        [column.direction and f"{column.direction} is better" for column in columns],
        *([column.format_cell(run) for column in columns] for run in runs),
    ]
    table = format_table(rows, {j for j, column in enumerate(columns) if column.is_text})
    notes = [*list_footnotes(summary), "", summary["k_note"]]
    return "\n".join([*format_table(head, {0, 1}), "", *table, "", *notes])


FORMATTERS: dict[str, Callable[[Summary], str]] = {
    "assess": format_assessment,
    "compare": format_comparison,
    "export": format_export,
    "sample": format_export,
    "info": format_info,
    "ingest": format_store,
    **dict.fromkeys(("change", "cluster", "cover", "demo", "label", "predict"), format_result),
}
