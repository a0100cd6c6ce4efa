"""Text formatting of a run's summary."""

from collections import Counter
from collections.abc import Iterator

from millscan.api import Summary
from millscan.cli.terminal import format_counts
from millscan.core.finds import UNCLASSIFIED_LABEL
from millscan.core.status import FrameStatus


def format_summary_lines(summary: Summary) -> Iterator[str]:
    """Yield the lines printed when a run ends: the counts in `summary`, then warnings and hints."""
    counters = summary.tally
    for title, counts in (
        ("Frames", counters.frames),
        ("Pieces", counters.pieces),
        ("Defects", counters.defects),
        ("Dismissed", counters.dismissed),
    ):
        if counts or title != "Dismissed":
            yield f"{title:<11}{format_counts(counts)}"
    if summary.skipped:
        suffix_counts = Counter(
            {suffix or "no suffix": count for suffix, count in summary.skipped.items()}
        )
        yield f"{'Skipped':<11}{format_counts(suffix_counts)}: files that are not frames"
    if summary.device:
        yield f"{'Model':<11}{summary.device}"
    if summary.engine == "inline":
        yield f"{'Engine':<11}inline, in one process. `--engine ray` uses every core"
    if summary.new_frames:
        frame_rate = summary.new_frames / max(summary.seconds, 1e-3)
        yield (
            f"{'Speed':<11}{summary.new_frames:,} frames in {summary.seconds:.1f} s, "
            f"{frame_rate:,.1f} a second"
        )
    if summary.restarts:
        yield f"{'Restarts':<11}{summary.restarts} actors were replaced"
    yield f"{'Results':<11}{summary.out}"
    for notice in _format_notices(summary):
        yield f"\n{notice}"


def _format_notices(summary: Summary) -> Iterator[str]:
    """Yield a paragraph for each condition in `summary` that the user may need to act on."""
    counters = summary.tally
    if counters.loss_messages:
        unlisted_count = counters.lost_frame_count - len(counters.loss_messages)
        footer = [f"and {unlisted_count:,} more: see `status` in the frames table"] * (
            unlisted_count > 0
        )
        yield "\n  ".join(["Not inspected:", *counters.loss_messages, *footer])
    if counters.pieces_with_gaps_count > counters.lost_frame_count:
        yield (
            f"{counters.pieces_with_gaps_count:,} pieces were not fully inspected. "
            "The gaps table lists the positions and reasons."
        )
    if counters.frames and counters.frames["no_metal"] == counters.frames.total():
        yield (
            "No metal was detected in any frame. "
            "If the metal is dark, lower region.min_metal_level in the recipe."
        )
    if bit_depths := sorted(
        {depth for camera in counters.get_camera_counters() for depth in camera.inferred_bit_depths}
    ):
        yield (
            f"The bit depth of 16-bit files was inferred as {' or '.join(map(str, bit_depths))} "
            "from their pixel values. If the camera's differs, set `bit_depth` or pass --bit-depth."
        )
    if unfamiliar_count := sum(
        camera.unfamiliar_frame_count for camera in counters.get_camera_counters()
    ):
        yield (
            f"{unfamiliar_count:,} frames are outside the model's training distribution, so it "
            "dismissed no detections in them. Use `millscan calibrate` or `millscan train` on this "
            "surface."
        )
    if any(
        counters.frames[status]
        for status in (FrameStatus.UNLIT, FrameStatus.BLURRED, FrameStatus.CHANGED)
    ):
        yield (
            "If the camera is working and the product has changed, reset the baseline: use "
            "`millscan accept` on a live run, or list the first new piece in pieces.new_products."
        )
    if counters.defects[UNCLASSIFIED_LABEL]:
        yield (
            "Detections are `unclassified` because no model assigned them a class. Use --recipe "
            "ingot or --recipe strip, or train a model with `millscan train` and pass --model."
        )
    if not summary.finished:
        open_pieces_clause = (
            f", with {summary.open_pieces} pieces still open" if summary.open_pieces else ""
        )
        yield f"Stopped{open_pieces_clause}. Run the same command again to resume."
    elif not summary.new_frames:
        yield "This run was already finished, so nothing was added."
