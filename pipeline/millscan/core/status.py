"""The processing status of a frame."""

from enum import StrEnum


class FrameStatus(StrEnum):
    """The outcome of processing a frame.

    `CLIPPED` and the members after it are view faults: the frame was searched for defects, but the
    image quality of some or all of its metal was too poor.

    Attributes:
        INSPECTED: The frame was inspected, and had no view fault.
        NO_METAL: The frame shows no metal.
        UNREADABLE: The frame could not be read or decoded.
        DROPPED: The frame never arrived, or was discarded because a live camera cannot be paused.
        OVERLOADED: The frame was processed, but is too crowded or noisy for a reliable result.
        FAILED: The frame caused an exception in a stage, or crashed its worker repeatedly.
        CLIPPED: The metal is saturated at full white.
        BLANK: The rows or columns are all identical.
        FROZEN: The pixels are identical to those of a recent frame.
        UNLIT: The metal is too dark.
        BLURRED: The metal has lost its fine detail or texture.
        CHANGED: The brightness or texture differs abruptly from the camera's baseline.
    """

    INSPECTED = "inspected"
    NO_METAL = "no_metal"
    UNREADABLE = "unreadable"
    DROPPED = "dropped"
    OVERLOADED = "overloaded"
    FAILED = "failed"
    CLIPPED = "clipped"
    BLANK = "blank"
    FROZEN = "frozen"
    UNLIT = "unlit"
    BLURRED = "blurred"
    CHANGED = "changed"

    @property
    def was_searched(self) -> bool:
        """Whether the frame's `metal_share` was inspected, even if the rest had a view fault."""
        unsearched_statuses = {
            FrameStatus.NO_METAL,
            FrameStatus.UNREADABLE,
            FrameStatus.DROPPED,
            FrameStatus.OVERLOADED,
            FrameStatus.FAILED,
        }
        return self not in unsearched_statuses

    @property
    def is_loss(self) -> bool:
        """Whether metal may have passed the camera uninspected."""
        return self not in {FrameStatus.INSPECTED, FrameStatus.NO_METAL}
