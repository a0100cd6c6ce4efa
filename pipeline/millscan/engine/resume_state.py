"""The state from which a run resumes after a commit, and its adaptation to changed settings."""

from dataclasses import dataclass, field, replace
from itertools import chain

from millscan.config.line import Line
from millscan.core.block_store import BlockStored
from millscan.images.frames import CameraSignal, SourcePosition
from millscan.monitor.alarms.messages import AlarmMessage
from millscan.pieces.camera_track import CameraTrackState
from millscan.pieces.tracker_state import TrackerState
from millscan.results.counters import RunCounters


@dataclass(slots=True)
class ResumeState:
    """The writer's state, which each commit stores in `.resume.json`.

    Attributes:
        format_version: The version of the stored format.
        launch_id: The ID of the launch that last opened this state.
        trackers_by_line: Each line's tracker states, one per camera group.
        retired_positions: The last positions of cameras that are no longer in the site, by line and
            camera, so that no frame number is reused.
        retired_piece_counts: The piece count of each retired line, so that no piece number is
            reused.
        interrupted_piece_names: The name of each retired line's last piece, which may continue when
            the line is added again.
        counters: The totals for the output directory.
        undelivered_messages: The alarm messages that still await delivery, by message ID.
        last_sent_decision_number: The number of the last reviewer decision that was forwarded.
        acknowledged_outputs: The outputs that have acknowledged each partly delivered message, by
            message ID.
    """

    format_version: int = 1
    launch_id: str = ""
    trackers_by_line: dict[str, list[TrackerState]] = field(default_factory=dict)
    retired_positions: dict[str, dict[str, SourcePosition]] = field(default_factory=dict)
    retired_piece_counts: dict[str, int] = field(default_factory=dict)
    interrupted_piece_names: dict[str, str] = field(default_factory=dict)
    counters: RunCounters = field(default_factory=RunCounters)
    undelivered_messages: BlockStored[dict[str, AlarmMessage]] = field(default_factory=dict)
    last_sent_decision_number: int = 0
    acknowledged_outputs: dict[str, list[str]] = field(default_factory=dict)

    def list_tracker_states(self) -> list[TrackerState]:
        """Return the tracker states of all lines."""
        return list(chain.from_iterable(self.trackers_by_line.values()))

    def retire_line(self, line_name: str) -> dict[str, CameraTrackState]:
        """Remove a line whose pieces have been closed, and return its track states by camera.

        The line's positions, piece count and interrupted piece name are kept for `add_line`.
        """
        trackers = self.trackers_by_line.pop(line_name)
        tracks = {
            camera: track for tracker in trackers for camera, track in tracker.camera_tracks.items()
        }
        self.retired_positions.setdefault(line_name, {}).update(
            {camera: track.source_position for camera, track in tracks.items()}
        )
        self.retired_piece_counts[line_name] = max(tracker.piece_count for tracker in trackers)
        self.interrupted_piece_names[line_name] = max(
            track.interrupted_piece_name or "" for track in tracks.values()
        )
        return tracks

    def add_line(
        self, line_name: str, line: Line, previous_tracks: dict[str, CameraTrackState]
    ) -> None:
        """Create the tracker states for a line.

        Args:
            line_name: The line's name in the site.
            line: The line's current settings.
            previous_tracks: The result of `retire_line`, or empty for a new line. Each camera in it
                keeps its position and its baseline.
        """
        positions = self.retired_positions.get(line_name, {})
        retained_tracks = (
            track for camera_name, track in previous_tracks.items() if camera_name in line.cameras
        )
        leading_track = max(
            retained_tracks, key=lambda track: track.next_row, default=CameraTrackState()
        )
        tracks = {}
        for camera_name, camera in line.cameras.items():
            position = positions.pop(camera_name, SourcePosition())
            # A new camera starts at the leading camera's row. Streams are synchronized by frame
            # number.
            previous_track = previous_tracks.get(camera_name) or CameraTrackState(
                next_row=leading_track.next_row
            )
            if camera.is_stream and camera_name not in previous_tracks:
                position = replace(
                    position,
                    frame_number=max(
                        position.frame_number, leading_track.source_position.frame_number
                    ),
                )
            tracks[camera_name] = CameraTrackState(
                source_position=position,
                next_row=previous_track.next_row,
                frame_height=previous_track.frame_height,
                baseline=previous_track.baseline,
                sensor=previous_track.sensor,
                product=previous_track.product,
                inactive_baselines=previous_track.inactive_baselines,
                interrupted_piece_name=self.interrupted_piece_names.get(line_name),
            )
        self.trackers_by_line[line_name] = [
            TrackerState(
                {camera_name: tracks[camera_name] for camera_name in group},
                piece_count=self.retired_piece_counts.get(line_name, 0),
            )
            for group in group_cameras(line)
        ]

    def record_launch(self, launch_id: str) -> None:
        """Store `launch_id`, and clear the cameras' end-of-input signals if it is new.

        Each launch lists the archives again, so their ends must be signaled again.
        """
        for tracker in self.list_tracker_states() if launch_id != self.launch_id else ():
            for track in tracker.camera_tracks.values():
                track.idle_signal = (
                    None if track.idle_signal is CameraSignal.END else track.idle_signal
                )
        self.launch_id = launch_id


def group_cameras(line: Line) -> list[list[str]]:
    """Return the camera names of `line`, grouped so that each group sees the same pieces."""
    return [[camera] for camera in line.cameras] if line.pieces.by == "frame" else [[*line.cameras]]


def get_line_topology(line: Line) -> tuple[object, ...]:
    """Return the settings of `line` that cannot change while a piece is open."""
    return (
        line.pieces.by,
        line.has_scale,
        {name: camera.is_live for name, camera in line.cameras.items()},
    )
