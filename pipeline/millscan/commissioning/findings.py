"""The diagnostics of a commissioning check."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Diagnostic(NamedTuple):
    """The outcome of one check.

    Attributes:
        level: The severity.
        subject: What was checked, such as a camera or a recipe, preceded by its line if it has one.
        message: The result, and the next step if one is needed.
    """

    level: Literal["fault", "warning", "ok"]
    subject: str
    message: str


@dataclass(slots=True)
class DiagnosticCollector:
    """An accumulator of diagnostics that ignores duplicates.

    Attributes:
        line_name: The line to prefix to each subject. It is empty for site-wide checks.
        diagnostics: The diagnostics in order of addition. Several collectors may share the list.
    """

    line_name: str = ""
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def add_fault(self, subject: str, message: str) -> None:
        """Add a `message` about a problem with `subject` that prevents the site from running."""
        self._add_diagnostic("fault", subject, message)

    def add_warning(self, subject: str, message: str) -> None:
        """Add a `message` about a problem with `subject` that would degrade the results."""
        self._add_diagnostic("warning", subject, message)

    def add_info(self, subject: str, message: str) -> None:
        """Add a `message` about a passed check or a measurement of `subject`, at level "ok"."""
        self._add_diagnostic("ok", subject, message)

    def _add_diagnostic(
        self, level: Literal["fault", "warning", "ok"], subject: str, message: str
    ) -> None:
        """Append a diagnostic, with the line name before `subject`, unless it is a duplicate."""
        diagnostic = Diagnostic(level, ", ".join(filter(None, [self.line_name, subject])), message)
        self.diagnostics += [diagnostic] * (diagnostic not in self.diagnostics)
