"""The inspection certificate of one piece, for the customer."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from millscan.config.grading import GradingRule
from millscan.core.errors import ConfigError
from millscan.queries.catalog import ResultCatalog
from millscan.queries.good_lengths import compute_good_lengths, get_disqualifying_reason
from millscan.queries.piece_rows import PieceRows, Row
from millscan.queries.piece_service import PieceService
from millscan.reports.detail import build_piece_detail
from millscan.reports.page import read_final_passes
from millscan.reports.render import create_palette, create_template_environment, write_page
from millscan.results.decisions import DecisionStore
from millscan.results.run_manifest import parse_manifest_time_zone

_MAX_PLOTTED_DEFECTS = 1500
_CONDITION_FORMATS = {
    "faces": "on {}",
    "min_size_mm": "at least {:g} mm",
    "min_length_mm": "at least {:g} mm long",
    "min_width_mm": "at least {:g} mm wide",
    "min_area_mm2": "at least {:g} mm² each",
    "max_size_mm": "at most {:g} mm",
    "max_length_mm": "at most {:g} mm long",
    "max_width_mm": "at most {:g} mm wide",
    "max_area_mm2": "at most {:g} mm² each",
    "min_score": "with a score of {:g} or more",
    "repeating": "that repeat",
    "min_count": "{} or more",
    "min_count_per_m2": "{:g} or more per m²",
    "min_total_area_mm2": "{:g} mm² or more in total",
    "per_length_mm": "within any {:g} mm",
}


def build_certificate_context(
    piece_service: PieceService, piece: PieceRows, decisions: pa.Table, min_length_m: float | None
) -> Row:
    """Return the template context of a piece's certificate.

    Args:
        piece_service: Applies the reviewers' labels to the piece.
        piece: The piece to certify.
        decisions: The decisions on all pieces, oldest first.
        min_length_m: The minimum length of the good lengths to list. None omits that section.

    Raises:
        ConfigError: `min_length_m` is set, but the piece has no length in millimeters.
    """
    review, good_lengths, disqualifying_reason = piece_service.compute_review(piece), [], None
    detail = build_piece_detail(
        piece, decisions, piece_service.get_correction_times(), review, _MAX_PLOTTED_DEFECTS
    )
    if min_length_m is not None:
        if piece.row["end_mm"] is None:
            raise ConfigError(
                "Good lengths require a line with mm_per_px, and a piece with detected metal. "
                "Omit the minimum length."
            )
        if detail["decision_state"] == "reject":
            disqualifying_reason = "a reviewer has rejected it"
        elif not (disqualifying_reason := get_disqualifying_reason(piece)):
            good_lengths = compute_good_lengths(piece, review.defects, 1000 * min_length_m)
    cameras_by_grading = piece.context.cameras_by_grading
    limits = [
        (cameras, grading, [(rule, ", ".join(_format_conditions(rule))) for rule in grading.rules])
        for grading, cameras in cameras_by_grading.items()
    ]
    return {
        "detail": detail,
        "limits": limits,
        "min_length_m": min_length_m,
        "good_lengths": good_lengths,
        "disqualifying_reason": disqualifying_reason,
    }


def write_certificate(
    output_directory: Path, path: Path, piece_name: str, min_length_m: float | None
) -> None:
    """Write a piece's certificate as a self-contained HTML file.

    Args:
        output_directory: The run's results directory.
        path: The file to write.
        piece_name: The name of a piece that has exactly one final pass.
        min_length_m: The minimum length of the good lengths to list. None omits that section.

    Raises:
        ConfigError: `piece_name` matches no pass or several, the good lengths cannot be computed,
            or `path` is a directory.
    """
    passes, catalog = (
        read_final_passes(output_directory, piece_name).to_pylist(),
        ResultCatalog(output_directory, track_latest=False),
    )
    if len(passes) > 1:
        raise ConfigError(
            f"{len(passes)} passes are named {piece_name!r}. Choose one in `millscan serve`."
        )
    piece_service = PieceService(catalog)
    piece = piece_service.get_piece(passes[0]["day"], passes[0]["line"], passes[0]["pass_id"])
    assert piece is not None
    template_context = build_certificate_context(
        piece_service,
        piece,
        DecisionStore(output_directory).read_decisions(catalog.manifest["run"]),
        min_length_m,
    )
    write_page(
        path,
        create_template_environment().get_template("certificate.html"),
        **template_context,
        manifest=catalog.manifest,
        time_zone=parse_manifest_time_zone(catalog.manifest),
        get_class_color=create_palette(
            label for label, _ in template_context["detail"]["label_counts"]
        ),
    )


def _format_conditions(rule: GradingRule) -> Iterator[str]:
    """Yield a phrase for the classes of `rule`, and one for each condition that it sets."""
    yield " or ".join(rule.classes or ["any class"])
    if rule.zone:
        yield (
            f"over {rule.zone_mm:g} mm from the edge"
            if rule.zone == "centre"
            else f"within {rule.zone_mm:g} mm of the {rule.zone}"
        )
    if period_range := rule.period_range_mm:
        yield "with a period of {:g} to {:g} mm".format(*period_range)
    conditions = rule.model_dump(exclude_defaults=True)
    for key, format_string in _CONDITION_FORMATS.items():
        if key in conditions:
            yield format_string.format(
                " or ".join(conditions[key]) if key == "faces" else conditions[key]
            )
