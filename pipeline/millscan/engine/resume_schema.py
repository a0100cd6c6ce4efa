"""The format of `.resume.json`: its keys, its version, and the migration of older versions.

The keys are part of the stored format and never change with an identifier. To rename a field,
change only its entry's value in `STORED_KEYS`. Named tuples are stored as arrays, so the order of
their fields is part of the format too.
"""

import json
from dataclasses import fields
from functools import partial
from itertools import chain
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config

from millscan.core.block_store import BlockStore
from millscan.engine.resume_state import ResumeState
from millscan.images.frames import SourcePosition
from millscan.pieces.announcements import AnnouncementBuffer
from millscan.pieces.baseline import BaselineSample, BaselineState
from millscan.pieces.camera_coverage import CameraCoverage
from millscan.pieces.camera_track import CameraTrackState
from millscan.pieces.defect_table import DefectTable
from millscan.pieces.defects import Defect
from millscan.pieces.geometry import FrameLocation
from millscan.pieces.outline import OutlineSample
from millscan.pieces.piece import Piece
from millscan.pieces.segments import FrameRecord, FrameSegment
from millscan.pieces.sensor_baseline import SensorState
from millscan.pieces.tracker_state import VISIBLE_ENDS_VOTE_THRESHOLD, TrackerState
from millscan.results.counters import CameraCounters, LineCounters, RunCounters

FORMAT = 4

STORED_KEYS: dict[Any, dict[str, str]] = {
    ResumeState: {
        "format": "format_version",
        "launch": "launch_id",
        "followers": "trackers_by_line",
        "retired": "retired_positions",
        "counts": "retired_piece_counts",
        "cut_short": "interrupted_piece_names",
        "tally": "counters",
        "undelivered": "undelivered_messages",
        "decisions_sent": "last_sent_decision_number",
        "accepted_by": "acknowledged_outputs",
    },
    DefectTable: {
        "cameras": "camera_names",
        "labels": "label_names",
        "data": "packed_records",
        "doubted": "doubted_indices",
        "areas": "outline_areas",
    },
    OutlineSample: {"widths": "widths", "visible_edges": "visible_edges"},
    CameraCoverage: {
        "edges_in_view": "is_edge_in_view",
        "border_contacts": "border_contacts",
        "camera": "camera",
        "reached": "end_position",
        "began": "start_position",
        "frame_length": "frame_length",
        "field_x": "field_x_range",
        "metal": "metal_box",
        "head_in_view": "is_head_in_view",
        "tail_in_view": "is_tail_in_view",
        "after_end": "is_after_end_signal",
        "ended": "has_end_signal",
        "missing_before": "missing_head_count",
        "missing_behind": "missing_tail_count",
        "body": "last_body_extent",
        "narrowed": "is_narrowed",
        "lost_to": "loss_end_position",
        "gaps": "gaps",
    },
    Piece: {
        "name": "name",
        "pass_id": "pass_id",
        "sequence": "sequence",
        "provisional": "is_provisional",
        "origin": "y_origin",
        "reach": "end_position",
        "frames": "frame_count",
        "inspected_frames": "inspected_frame_count",
        "first_us": "start_time_us",
        "last_us": "end_time_us",
        "dismissed": "dismissed_count",
        "coverages": "coverage_by_camera",
        "growing": "open_defects",
        "ledger": "defect_table",
        "timed_out": "has_timed_out",
        "continues": "continued_pass_id",
        "cut_off": "is_truncated",
        "setup": "setup",
        "attributes": "attributes",
        "doubt": "doubt",
        "announced_before": "previous_announcement_time_s",
        "day": "partition_day",
    },
    Defect: {
        "key": "key",
        "start": "start_location",
        "box": "box",
        "edge": "edge_distance",
        "parts": "fragments",
        "votes": "label_votes",
        "dismissed": "is_dismissed",
        "picture": "thumbnail",
        "picture_area": "thumbnail_box_area",
        "strength": "strength",
        "joined": "joined_keys",
        "alarmed": "has_raised_alarm",
        "doubt": "doubt",
        "harmless_to": "max_harmless_size",
        "area": "outline_area",
        "measured_box": "measured_box",
    },
    FrameLocation: {
        "camera": "camera",
        "frame": "frame_number",
        "source": "source",
        "page": "page_index",
        "time_us": "time_us",
        "top_row": "top_row",
        "width": "width",
        "height": "height",
    },
    SourcePosition: {
        "sequence": "sequence_number",
        "number": "frame_number",
        "last_file": "last_file",
    },
    BaselineSample: {
        "lanes": "column_log_features",
        "middle": "median_log_features",
        "edge_sharpness": "edge_sharpness",
        "sides": "metal_edge_fractions",
        "belt": "belt_levels",
        "is_backlit": "is_backlit",
    },
    BaselineState: {
        "first_pieces": "first_piece_samples",
        "recent_pieces": "recent_piece_samples",
        "first_frames": "first_frame_samples",
        "pieces": "fault_free_piece_count",
        "has_fault": "has_fault",
        "hashes": "recent_tile_hashes",
        "is_new_piece": "is_new_piece",
        "levels": "reference_row_levels",
        "shrink": "shrink",
    },
    SensorState: {
        "frame_width": "frame_width",
        "piece_sharpness": "piece_sharpness",
        "frame_sharpness": "frame_sharpness",
        "frame_hashes": "frame_hashes",
    },
    CameraCounters: {
        "frames": "frames_by_status",
        "defects": "defects_by_label",
        "dismissed": "dismissed_by_label",
        "lanes": "defects_by_lane",
        "inspected_m2": "inspected_area_m2",
        "unfamiliar": "unfamiliar_frame_count",
        "inferred_depths": "inferred_bit_depths",
    },
    LineCounters: {
        "cameras": "cameras",
        "pieces": "pieces_by_verdict",
        "coverage": "coverage_sum",
        "pieces_with_gaps": "pieces_with_gaps_count",
    },
    RunCounters: {
        "lines": "lines",
        "losses": "loss_messages",
        "alarms_dropped": "dropped_alarm_count",
    },
    AnnouncementBuffer: {
        "latest": "entries",
    },
    FrameRecord: {
        "status": "status",
        "detail": "detail",
        "width": "width",
        "height": "height",
        "bit_depth": "bit_depth",
        "metal_share": "metal_share",
        "span": "span",
        "inferred_depth": "is_depth_inferred",
        "checksum": "checksum",
        "is_unfamiliar": "is_unfamiliar",
    },
    FrameSegment: {
        "kind": "kind",
        "place": "location",
        "piece": "piece",
        "box": "box",
        "rows": "row_range",
        "widths": "metal_widths_px",
        "loss": "loss_reason",
        "blind": "view_faults",
        "starts_piece": "starts_piece",
        "finds": "finds",
        "row": "frame_record",
        "missing_before": "missing_head_count",
        "missing_behind": "missing_previous_tail_count",
        "is_late": "is_late",
        "attributes": "attributes",
        "setup": "setup",
    },
    CameraTrackState: {
        "next_row": "next_row",
        "height": "frame_height",
        "belt": "belt_levels",
        "sides": "metal_edges_px",
        "bare": "last_belt_tile_levels",
        "history": "baseline",
        "sensor": "sensor",
        "position": "source_position",
        "strips": "pending_segments",
        "resting": "idle_signal",
        "on_belt": "is_on_belt",
        "after_end": "is_after_end_signal",
        "interrupted": "interrupted_piece_name",
        "files_done": "processed_file_count",
        "arrived": "last_arrival_time_s",
        "final_attributes": "final_attributes",
        "pages": "last_page_count",
        "late": "last_late_index",
        "finds_cut": "last_find_count",
        "product": "product",
        "other_looks": "inactive_baselines",
    },
    TrackerState: {
        "outlines": "outline_samples",
        "tracks": "camera_tracks",
        "piece": "open_piece",
        "count": "piece_count",
        "ends_shown": "visible_ends_vote_count",
        "announced": "last_announcement_time_s",
        "announcements": "announcements",
        "taken_to": "consumed_position",
        "recent": "recent_piece_names",
        "closed": "closed_pieces",
        "reopened": "reopened_piece",
        "setup": "setup",
    },
}
"""For each class in the resume state, the field that each stored key holds."""


def _get_stored_key(key_by_field: dict[str, str], field_name: str) -> str:
    """Return the serialized key of `field_name`, or the name itself if it has no mapping."""
    # pydantic also calls this for the fields of nested named tuples, which have no keys.
    return key_by_field.get(field_name, field_name)


def _create_adapter() -> TypeAdapter[ResumeState]:
    """Apply `STORED_KEYS` to each state class as pydantic aliases, and return the adapter."""
    for state_class, field_by_key in STORED_KEYS.items():
        key_by_field = {name: key for key, name in field_by_key.items()}
        if mismatched_fields := key_by_field.keys() ^ {field.name for field in fields(state_class)}:
            raise TypeError(
                f"STORED_KEYS and {state_class.__name__} disagree on {mismatched_fields}"
            )
        config = ConfigDict(
            alias_generator=partial(_get_stored_key, key_by_field),
            extra="forbid",
            ser_json_bytes="base64",
            val_json_bytes="base64",
            ser_json_inf_nan="constants",
        )
        with_config(config)(state_class)
    return TypeAdapter(ResumeState)


_ADAPTER = _create_adapter()


def serialize_state(state: ResumeState, block_store: BlockStore) -> bytes:
    """Return `state` as JSON in the current format, buffering its long fields in `block_store`."""
    state.format_version = FORMAT
    return _ADAPTER.dump_json(state, by_alias=True, context=block_store)


def deserialize_state(content: bytes, block_store: BlockStore) -> ResumeState:
    """Parse the resume state of any released format.

    Args:
        content: The content of `.resume.json`. Empty for a new run.
        block_store: Holds the blocks that `content` refers to.

    Raises:
        ValueError: `content` is malformed, has an unknown key, or is in a newer format.
        OSError: A block cannot be read.
    """
    document = json.loads(content or "{}")
    if "format" not in document:
        content = json.dumps(_migrate_format_1(document)).encode()
    elif document["format"] > FORMAT:
        raise ValueError(f"format {document['format']} is newer than {FORMAT}")
    return _ADAPTER.validate_json(content, context=block_store)


def _migrate_format_1(document: dict[str, Any]) -> dict[str, Any]:
    """Rename the three keys that differ in format 1, modifying `document` in place.

    Format 1 has no version number. The keys that it lacks have defaults.
    """
    for tracker in chain.from_iterable(document.get("followers", {}).values()):
        tracker["ends_shown"] = VISIBLE_ENDS_VOTE_THRESHOLD * tracker.pop("ends_due")
        if piece := tracker["piece"]:
            piece["coverages"] = piece.pop("sights")
        for track in tracker["tracks"].values():
            track["position"]["sequence"] = track["position"].pop("turn")
    return document
