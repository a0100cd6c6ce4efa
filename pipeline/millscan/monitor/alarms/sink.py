"""A row sink that also enqueues a plant message for each severe defect and each verdict."""

from millscan.config.job import Job
from millscan.monitor.alarms.messages import AlarmOutbox
from millscan.pieces.defects import Defect
from millscan.pieces.piece import IncrementalGrader, Piece, PieceResult
from millscan.pieces.setup_context import SetupContext
from millscan.results.counters import RunCounters
from millscan.results.rows import LineRowSink, RowBuffer, format_defect_id

_MAX_ALARMS_PER_FRAME = 20
_MAX_DEFECT_IDS_PER_VERDICT = 100


class AlarmRowSink(LineRowSink):
    """The row sink of a line that sends alarms.

    Args:
        line_name: The line whose rows and messages it produces.
        job: Provides the setups, the time zone and `alarms.severe`.
        row_buffer: Receives the rows.
        counters: Updated in place for each row.
        outbox: Receives the messages.
    """

    def __init__(
        self,
        line_name: str,
        job: Job,
        row_buffer: RowBuffer,
        counters: RunCounters,
        outbox: AlarmOutbox,
    ) -> None:
        super().__init__(line_name, job.setups, row_buffer, counters, job.site.time_zone)
        self._outbox, self._severe_verdicts = outbox, job.site.alarms.severe
        self._grader: IncrementalGrader | None = None

    def report_open_defects(
        self, defects: list[Defect], piece: Piece, context: SetupContext
    ) -> None:
        """Enqueue an alarm for each open defect that matches a severe rule for the first time.

        One call enqueues at most `_MAX_ALARMS_PER_FRAME`.

        Args:
            defects: Defects that may still grow. `has_raised_alarm` is set on those reported.
            piece: The piece that contains them.
            context: The context of the piece's setup, which provides the grading rules.
        """
        undismissed_defects = [defect for defect in defects if not defect.is_dismissed]
        if not context.defers_alarms and all(
            defect.has_raised_alarm for defect in undismissed_defects
        ):
            return
        if self._grader is None or self._grader.piece is not piece:
            self._grader = IncrementalGrader(piece, context)
        alarm_count = 0
        for defect, grade in self._grader.grade_open_defects(undismissed_defects):
            if (
                defect.has_raised_alarm
                or grade.verdict not in self._severe_verdicts
                or alarm_count == _MAX_ALARMS_PER_FRAME
            ):
                continue
            defect.has_raised_alarm, alarm_count = True, alarm_count + 1
            defect_id = format_defect_id(self._line_name, defect.key)
            self._outbox.enqueue_piece_message(
                "defect",
                defect_id,
                self._line_name,
                piece,
                defect_id=defect_id,
                camera=defect.key[0],
                label=defect.label,
                score=round(defect.score, 4),
                rule=grade.rule,
                verdict=grade.verdict,
                **self.build_position_columns(defect, piece),
            )

    def write_piece(self, piece: Piece, result: PieceResult) -> None:
        """Write the rows of a finished `piece`, and enqueue the verdict from its `result`."""
        super().write_piece(piece, result)
        verdict_columns = self.build_verdict_columns(piece, result.piece_grade)
        del verdict_columns["defect_ids"][_MAX_DEFECT_IDS_PER_VERDICT:]
        self._outbox.enqueue_piece_message(
            "verdict",
            f"{self._line_name}/{piece.pass_id}",
            self._line_name,
            piece,
            sequence=piece.sequence,
            **verdict_columns,
            coverage=result.coverage.inspected_fraction,
            defects=len(piece.defect_table),
            product=self.setups[piece.setup].product,
            attributes=dict(piece.attributes),
        )
