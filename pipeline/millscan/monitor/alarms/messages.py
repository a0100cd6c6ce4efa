"""Plant messages, and the outbox that persists them with each commit until they are delivered."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from millscan.pieces.piece import Piece
from millscan.results.counters import RunCounters
from millscan.results.progress import MessageDelivery

FORMAT = 1
AlarmMessage = dict[str, Any]


MAX_PENDING_MESSAGES = 10_000
_MAX_CLOCK_SKEW_US = 60_000_000  # between this machine and the one that writes the frame files


def format_iso_timestamp(unix_time_us: float | None) -> str | None:
    """Format `unix_time_us` as ISO 8601 in UTC. Return None if it is None."""
    return (
        None
        if unix_time_us is None
        else datetime.fromtimestamp(unix_time_us / 1e6, UTC).isoformat()
    )


class AlarmOutbox:
    """A queue that retains each message until every output has delivered it.

    Beyond `MAX_PENDING_MESSAGES`, the oldest message is dropped. Both dicts belong to the writer's
    resume state and are updated in place, so each commit persists them.

    Args:
        pending_messages: The undelivered messages by ID, oldest first.
        delivered_outputs: By ID of a pending message, the outputs that have already delivered it.
        output_names: The configured outputs.
        counters: Its `dropped_alarm_count` is incremented for each dropped message.
        run_id: The prefix of each message ID.
        start_time_us: The Unix time at which the run started.
    """

    def __init__(
        self,
        pending_messages: dict[str, AlarmMessage],
        delivered_outputs: dict[str, list[str]],
        output_names: list[str],
        counters: RunCounters,
        run_id: str,
        start_time_us: int,
    ) -> None:
        self._delivered_outputs, self._output_names, self._counters = (
            delivered_outputs,
            output_names,
            counters,
        )
        self._pending_messages, self._run_id, self._cutoff_time_us = (
            pending_messages,
            run_id,
            start_time_us - _MAX_CLOCK_SKEW_US,
        )
        self._is_before_cutoff_by_line: dict[str, bool] = {}
        self._new_messages = list(pending_messages.values())

    def enqueue_piece_message(
        self, message_type: str, subject_id: str, line: str, piece: Piece, **fields: Any
    ) -> None:
        """Enqueue a message about a piece, unless the piece's frames predate the run.

        Args:
            message_type: `defect` or `verdict`.
            subject_id: Identifies the defect or the pass. It is the suffix of the message ID.
            line: The line name.
            piece: It is ignored if its end time is over a minute before the start of the run.
            **fields: Additional JSON-serializable fields of the message.
        """
        # A piece that consists of lost frames has no end time, and is treated like its predecessor.
        if piece.end_time_us is not None:
            self._is_before_cutoff_by_line[line] = piece.end_time_us < self._cutoff_time_us
        if self._is_before_cutoff_by_line.get(line):
            return
        message: AlarmMessage = {
            "format": FORMAT,
            "id": f"{self._run_id}/{message_type}/{subject_id}",
            "type": message_type,
            "run": self._run_id,
            "line": line,
            "piece": piece.name,
            "pass_id": piece.pass_id,
            "provisional": piece.is_provisional,
            "time": format_iso_timestamp(piece.end_time_us),
        } | fields
        self._enqueue_message(message)

    def enqueue_decision(self, row: dict[str, Any]) -> None:
        """Enqueue a message that contains one `row` of the `decisions` table."""
        header = {
            "format": FORMAT,
            "id": f"{self._run_id}/decision/{row['number']}",
            "type": "decision",
        }
        self._enqueue_message(header | row | {"time": row["time"].isoformat()})

    def _enqueue_message(self, message: AlarmMessage) -> None:
        """Add `message` as new and pending. Over the limit, drop and count the oldest message."""
        self._new_messages.append(message)
        self._pending_messages[message["id"]] = message
        if len(self._pending_messages) > MAX_PENDING_MESSAGES:
            self._remove_message(next(iter(self._pending_messages)))
            self._counters.dropped_alarm_count += 1

    def consume_new_messages(self) -> list[tuple[str, AlarmMessage]]:
        """Return the (output name, message) pairs to send that no earlier call has returned.

        The first call includes the messages that an earlier run left undelivered.
        """
        new_messages, self._new_messages = self._new_messages, []
        return [
            (output_name, message)
            for message in new_messages
            for output_name in self._output_names
            if output_name not in self._delivered_outputs.get(message["id"], ())
        ]

    def record_deliveries(self, deliveries: Iterable[MessageDelivery]) -> None:
        """Record `deliveries`, and remove each message that every output has now delivered."""
        for output_name, message_id in deliveries:
            if message_id in self._pending_messages:
                self._delivered_outputs.setdefault(message_id, []).append(output_name)
                if set(self._delivered_outputs[message_id]).issuperset(self._output_names):
                    self._remove_message(message_id)

    def _remove_message(self, message_id: str) -> None:
        """Remove a pending message, and the record of the outputs that delivered it."""
        del self._pending_messages[message_id]
        self._delivered_outputs.pop(message_id, None)
