"""The writer stage, which turns frames that arrive in any order into committed rows."""

import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from millscan.config.job import Job
from millscan.config.setup import Setup
from millscan.config.site import CameraKey
from millscan.core.block_store import BlockStore
from millscan.core.errors import ConfigError, MillscanError, translate_write_errors
from millscan.engine.resume_schema import deserialize_state, serialize_state
from millscan.engine.resume_state import get_line_topology, group_cameras
from millscan.finders.setups import assign_setup_id, create_hashed_recipe
from millscan.images.frames import CameraSignal, Frame, SourcePosition
from millscan.monitor.alarms.messages import AlarmOutbox
from millscan.monitor.alarms.sink import AlarmRowSink
from millscan.pieces import baseline
from millscan.pieces.announcements import AnnouncementsByLine
from millscan.pieces.boundaries import TRACKER_CLASS_BY_BOUNDARY
from millscan.pieces.tracker import PieceTracker
from millscan.pieces.tracker_state import TrackerState
from millscan.results.accept import is_camera_change_request, list_acceptance_requests
from millscan.results.counters import RunCounters
from millscan.results.decisions import DecisionStore
from millscan.results.progress import MessageDelivery, WriterProgress
from millscan.results.retention import (
    delete_expired_days,
    is_day_expired,
    record_retention_cutoffs,
    to_local_date,
)
from millscan.results.rows import LineRowSink, RowBuffer
from millscan.results.run_manifest import build_run_manifest, merge_run_manifests
from millscan.results.setup_store import StoredSetupReader, read_setup, store_setups
from millscan.results.store import RESUME_STATE_FILE, ResultStore, RowsByTableAndDay

_MAX_BUFFERED_ROWS = 20_000
# A commit frees a stream's spool files for reuse. Writing a new file takes several times as long.
_MAX_SPOOLED_PIXELS, _SPOOL_COMMIT_INTERVAL_S = 1 << 29, 1.0
_DECISION_POLL_INTERVAL_S = 0.5


class _PendingCommit(NamedTuple):
    future: Future[None]
    positions: dict[CameraKey, SourcePosition]
    counters: RunCounters


class ResultWriter:
    """The stage that assembles frames into pieces, and commits rows with the resume state.

    It holds the output directory's lock until `close` or `release_resources`.

    Args:
        job: The job to write. A run that its output directory already holds is resumed.

    Raises:
        ConfigError: The output directory is locked, or its resume state is damaged.
    """

    def __init__(self, job: Job) -> None:
        self._store, self._output_directory = (
            ResultStore(job.output_directory, build_run_manifest(job), job.get_active_setups()),
            job.output_directory,
        )
        self._commit_executor = ThreadPoolExecutor(1)
        self._pending_commit: _PendingCommit | None = None
        try:
            self._restore_state(job)
        except BaseException:
            self.release_resources()
            raise

    def _restore_state(self, job: Job) -> None:
        """Load the resume state, rebuild the trackers and alarm outbox, and start a commit.

        Raises `ConfigError` if the resume state is unreadable or damaged.
        """
        self._block_store, manifest = (
            BlockStore(job.output_directory / ".resume"),
            self._store.manifest,
        )
        try:
            self._state = state = deserialize_state(
                self._store.read_resume_state(), self._block_store
            )
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ConfigError(
                f"{job.output_directory} cannot be resumed: {RESUME_STATE_FILE} is damaged."
            ) from error
        state.record_launch(job.launch_id)
        self._row_buffer = RowBuffer(manifest["run"])
        self._outbox = AlarmOutbox(
            state.undelivered_messages,
            state.acknowledged_outputs,
            job.site.alarms.configured_protocols,
            state.counters,
            manifest["run"],
            manifest["started_us"],
        )
        self._job = job = replace(job, setups=self._store.setups, run_id=manifest["run"])
        self._sinks: dict[str, LineRowSink] = {}
        self._trackers: dict[CameraKey, PieceTracker] = {}
        self._create_trackers()
        self._archive_cameras = [
            key for key, camera in job.site.get_cameras().items() if camera.source
        ]
        self._stream_cameras, self._spooled_pixel_count = set(job.site.list_stream_cameras()), 0
        self._tracks = {
            key: tracker.camera_tracks[key[1]] for key, tracker in self._trackers.items()
        }
        self._committed_positions: dict[CameraKey, SourcePosition] = {}
        self._last_delivery_state = self._get_delivery_state()
        self._next_decision_poll_time_s, self._has_new_announcements = 0.0, False
        self._today, self._expired_day_deletions = "", iter(list[str]())
        self._start_commit()
        if job.site.is_live:
            baseline.warm_up()
            pa.array([{"": 0}])  # triggers pyarrow's lazy imports for converting Python values

    def _create_trackers(self) -> None:
        """Create the trackers, adapting the restored state to the current settings.

        An open piece keeps its setup. If its line was removed, or the line's topology (such as its
        cameras) has changed, the piece is interrupted.
        """
        state, job, lines = self._state, self._job, self._job.site.get_selected_lines()
        previous_tracks = {}
        for line_name, trackers in list(state.trackers_by_line.items()):
            stored_setups = self._restore_setups(line_name, trackers)
            line = stored_setups[0].line
            if line_name in lines and get_line_topology(line) == get_line_topology(
                lines[line_name]
            ):
                job.setups.update({setup.id: setup for setup in stored_setups})
                continue
            site = job.site.model_copy(update={"lines": {line_name: line}, "products": {}})
            previous_job = replace(
                job, site=site, setups={setup.id: setup for setup in stored_setups}
            )
            previous_job = replace(
                previous_job, active_setup_ids={(line_name, None): stored_setups[0].id}
            )
            for tracker in dict.fromkeys(
                self._create_line_trackers(previous_job, line_name).values()
            ):
                tracker.interrupt_piece()
            previous_tracks[line_name] = state.retire_line(line_name)
        self._sinks = {}
        for line_name, line in lines.items():
            if line_name not in state.trackers_by_line:
                state.add_line(line_name, line, previous_tracks.get(line_name, {}))
            self._trackers |= self._create_line_trackers(job, line_name)
        self._updated_job: Job | None = job

    def _restore_setups(self, line_name: str, trackers: list[TrackerState]) -> list[Setup]:
        """Return the setups that a line's `trackers` refer to, and update their IDs there.

        An upgrade of millscan may have changed the hashes, and so the IDs.
        """
        setups = {}
        for stored_id in {setup_id for tracker in trackers for setup_id in tracker.get_setup_ids()}:
            if (setup := self._job.setups.get(stored_id)) is None:
                setup = StoredSetupReader(self._output_directory, self._store.manifest).get_setup(
                    line_name, stored_id
                )
                # Formats 1 and 2 store no setup ID.
                if not stored_id and line_name in self._job.site.get_selected_lines():
                    setup = self._job.get_active_setup(line_name, None).model_copy(
                        update={"line": setup.line}
                    )
                setup = assign_setup_id(
                    setup.map_recipes(
                        lambda hashed_recipe: create_hashed_recipe(hashed_recipe.recipe)
                    )
                )
                store_setups(self._output_directory, [setup])
                setup = read_setup(self._output_directory, setup.id)
            setups[stored_id] = setup
        for tracker in trackers:
            tracker.rename_setups({stored_id: setup.id for stored_id, setup in setups.items()})
        return list(setups.values())

    def _create_line_trackers(self, job: Job, line_name: str) -> dict[CameraKey, PieceTracker]:
        """Create and register a line's row sink, and return the line's trackers by camera."""
        site, counters = job.site, self._state.counters
        sink = LineRowSink(line_name, job.setups, self._row_buffer, counters, site.time_zone)
        if site.alarms.configured_protocols and any(
            camera.is_live for camera in site.lines[line_name].cameras.values()
        ):
            sink = AlarmRowSink(line_name, job, self._row_buffer, counters, self._outbox)
        self._sinks[line_name], trackers = sink, dict[CameraKey, PieceTracker]()
        for group in group_cameras(site.lines[line_name]):
            state = next(
                tracker_state
                for tracker_state in self._state.trackers_by_line[line_name]
                if group[0] in tracker_state.camera_tracks
            )
            tracker = TRACKER_CLASS_BY_BOUNDARY[site.lines[line_name].pieces.by](
                job, line_name, group, state, sink
            )
            trackers |= {(line_name, camera): tracker for camera in group}
        return trackers

    def apply_job(self, job: Job) -> WriterProgress:
        """Apply the settings of `job` from each line's next piece, and return the progress.

        The setups of `job` must already be stored in the output directory.
        """
        self._wait_for_commit()
        used_setup_ids = {
            setup_id
            for tracker in self._state.list_tracker_states()
            for setup_id in tracker.get_setup_ids()
        }
        setups = {setup_id: self._job.setups[setup_id] for setup_id in used_setup_ids} | {
            setup.id: setup for setup in job.get_active_setups()
        }
        self._job = self._updated_job = replace(job, setups=setups, run_id=self._job.run_id)
        self._store.update_manifest(
            **merge_run_manifests(self._store.manifest, build_run_manifest(job))
        )
        for tracker in self._trackers.values():
            tracker.apply_job(self._job)
        for sink in self._sinks.values():
            sink.setups = setups
        self._today = ""
        return self.get_progress()

    def record_announcements(self, announcements: AnnouncementsByLine) -> None:
        """Record the plant's piece `announcements`. Call this before writing any later frame."""
        for line, line_announcements in announcements.items():
            for tracker in self._state.trackers_by_line.get(line, ()):
                self._has_new_announcements |= tracker.announcements.add_announcements(
                    line_announcements
                )

    def write_frames(
        self, frames: list[Frame], deliveries: Iterable[MessageDelivery] = ()
    ) -> WriterProgress:
        """Pass frames to their trackers, commit if a commit is due, and return the progress.

        Args:
            frames: Inspected frames in any order. Duplicates are ignored. Pass an empty list
                regularly while the line is idle, so that commits still happen.
            deliveries: The alarm messages that the plant has acknowledged since the last call.

        Raises:
            MillscanError: The output directory cannot be written.
        """
        self._outbox.record_deliveries(deliveries)
        self._enqueue_new_decisions()
        now = time.time()
        latencies_s = [
            (frame.camera, now - frame.arrival_time)
            for frame in frames
            if frame.width and frame.arrival_time
        ]
        postponed_frames = [
            frame.copy_for_reinspection(frame.setup_id) for frame in frames if frame.is_postponed
        ]
        for frame in frames:
            if not frame.is_postponed:
                self._tracks[frame.camera].add_frame(frame)
        for tracker in dict.fromkeys(self._trackers[frame.camera] for frame in frames):
            tracker.consume_ready_segments()
        requeued_frames = []
        for track in self._tracks.values():
            requeued_frames += track.frames_to_reinspect
            track.frames_to_reinspect.clear()
        if self._pending_commit and self._pending_commit.future.done():
            self._wait_for_commit()
        commit_interval_s = self._job.site.commit_every_s
        self._spooled_pixel_count += sum(
            frame.width * (frame.height or 0)
            for frame in frames
            if frame.width and frame.camera in self._stream_cameras
        )
        if self._spooled_pixel_count > _MAX_SPOOLED_PIXELS:
            commit_interval_s = min(commit_interval_s, _SPOOL_COMMIT_INTERVAL_S)
        is_commit_due = time.monotonic() - self._last_commit_time_s >= commit_interval_s
        if (is_commit_due and not self._pending_commit) or len(
            self._row_buffer
        ) > _MAX_BUFFERED_ROWS:
            self._start_commit(blocking=not (self._job.site.is_live and commit_interval_s))
        return replace(
            self.get_progress(),
            latencies_s=latencies_s,
            postponed_frames=postponed_frames,
            requeued_frames=requeued_frames,
            new_messages=self._outbox.consume_new_messages(),
        )

    def close(self, deliveries: Iterable[MessageDelivery] = ()) -> WriterProgress:
        """Record `deliveries`, commit, release the output lock, and return the final progress."""
        self._outbox.record_deliveries(deliveries)
        try:
            self._start_commit()
            progress = self.get_progress()
            for _ in self._expired_day_deletions if progress.is_finished else ():
                pass
            self._store.update_manifest(state="finished" if progress.is_finished else "stopped")
        finally:
            self.release_resources()
        return progress

    def release_resources(self) -> None:
        """Release the output lock without committing the buffered rows."""
        self._commit_executor.shutdown()
        self._store.close()

    def get_progress(self) -> WriterProgress:
        """Return each camera's written and committed position, and the totals so far.

        `updated_job` is set only in the first result after construction or a job change.
        """
        job, self._updated_job = self._updated_job, None
        return WriterProgress(
            next_sequences={
                key: position.sequence_number
                for key, position in self._get_source_positions().items()
            },
            committed_positions=self._committed_positions,
            counters=self._state.counters,
            committed_counters=self._committed_counters,
            pending_alarm_count=len(self._state.undelivered_messages),
            run_id=self._job.run_id,
            processed_file_count=sum(
                self._tracks[key].state.processed_file_count for key in self._archive_cameras
            ),
            is_finished=all(
                track.state.idle_signal is CameraSignal.END for track in self._tracks.values()
            ),
            open_piece_count=sum(
                state.open_piece is not None for state in self._state.list_tracker_states()
            ),
            camera_health={
                key: (track.health, track.repeated_frame_count)
                for key, track in self._tracks.items()
                if track.health
            },
            active_setups={
                key: active_setup
                for key, tracker in self._trackers.items()
                if (active_setup := tracker.get_active_setup())
            },
            open_piece_summaries=self._summarize_open_pieces(),
            updated_job=job,
        )

    def _summarize_open_pieces(self) -> dict[str, dict[str, object]]:
        """Return a summary of each line's open piece by line name, omitting lines without one.

        The keys are `piece`, `pass_id`, `provisional`, `product`, `doubt`, and the counts `frames`
        and `defects`.
        """
        return {
            line: {
                "piece": piece.name,
                "pass_id": piece.pass_id,
                "provisional": piece.is_provisional,
                "product": self._job.setups[piece.setup].product,
                "doubt": piece.doubt,
                "frames": piece.frame_count,
                "defects": len(piece.defect_table) + len(piece.open_defects),
            }
            for line, trackers in self._state.trackers_by_line.items()
            if (piece := trackers[0].open_piece)
        }

    def _enqueue_new_decisions(self) -> None:
        """Queue new reviewer decisions as messages. A locked database is retried later."""
        alarm_lines, state = self._job.site.list_alarm_lines(), self._state
        if not alarm_lines or time.monotonic() < self._next_decision_poll_time_s:
            return
        self._next_decision_poll_time_s = time.monotonic() + _DECISION_POLL_INTERVAL_S
        with suppress(MillscanError):
            for row in (
                DecisionStore(self._output_directory)
                .read_decisions(self._job.run_id, state.last_sent_decision_number, 0)
                .to_pylist()
            ):
                if row["line"] in alarm_lines:
                    self._outbox.enqueue_decision(row)
                state.last_sent_decision_number = row["number"]

    def _get_source_positions(self) -> dict[CameraKey, SourcePosition]:
        return {key: track.state.source_position for key, track in self._tracks.items()}

    def _get_delivery_state(self) -> tuple[set[str], set[str], int]:
        """Return a snapshot of the outbox state, for detecting changes between commits."""
        state = self._state
        return (
            set(state.undelivered_messages),
            set(state.acknowledged_outputs),
            state.last_sent_decision_number,
        )

    def _start_commit(self, *, blocking: bool = True) -> None:
        """Snapshot the rows and the state, if they changed, and write them in the commit thread.

        With `blocking`, wait until they are on disk.
        """
        self._wait_for_commit()
        positions, delivery_state = self._get_source_positions(), self._get_delivery_state()
        acceptance_requests = list_acceptance_requests(
            self._output_directory, self._state.trackers_by_line
        )
        for (line, _), track in self._tracks.items():
            if line in acceptance_requests:
                track.reset_baseline(
                    has_camera_changed=is_camera_change_request(acceptance_requests[line])
                )
        for (line, _), tracker in self._trackers.items():
            if line in acceptance_requests:
                tracker.reset_expected_outline()
        self._apply_retention()
        has_state_changed = (
            positions != self._committed_positions or delivery_state != self._last_delivery_state
        )
        if (
            has_state_changed
            or self._row_buffer
            or acceptance_requests
            or self._has_new_announcements
        ):
            serialized_state = serialize_state(self._state, self._block_store)
            rows, request_paths = (
                self._row_buffer.drain_tables(self._get_partition_day),
                list(acceptance_requests.values()),
            )
            future = self._commit_executor.submit(
                self._store_commit, rows, serialized_state, request_paths
            )
            self._pending_commit = _PendingCommit(future, positions, deepcopy(self._state.counters))
            self._last_delivery_state, self._has_new_announcements = delivery_state, False
        self._last_commit_time_s, self._spooled_pixel_count = time.monotonic(), 0
        if blocking:
            self._wait_for_commit()

    def _store_commit(
        self, rows: RowsByTableAndDay, serialized_state: bytes, request_paths: list[Path]
    ) -> None:
        """Write the blocks, rows and state, then delete unused blocks and `request_paths`."""
        with translate_write_errors(self._output_directory):
            self._block_store.write_blocks()
            self._store.commit(rows, serialized_state)
            self._block_store.remove_unreferenced_blocks()
        for request_path in request_paths:
            request_path.unlink(missing_ok=True)

    def _wait_for_commit(self) -> None:
        """Wait for any pending commit, and only then record it as committed.

        The store may be used from this thread afterwards.
        """
        if commit := self._pending_commit:
            commit.future.result()
            self._committed_positions, self._committed_counters = commit.positions, commit.counters
            self._pending_commit = None

    def _apply_retention(self) -> None:
        """Delete at most one expired day per commit, so that a backlog never stalls a line."""
        if (today := to_local_date(None, self._job.site.time_zone)) != self._today:
            record_retention_cutoffs(self._store, self._job.site.retention, today)
            self._today, self._expired_day_deletions = today, delete_expired_days(self._store)
        next(self._expired_day_deletions, None)

    def _get_partition_day(self, day: str) -> str:
        """Return `day`, or today if it has expired, so that its rows get the full retention."""
        return self._today if is_day_expired(self._store.manifest, "pictures", day) else day
