"""Verification, before a replay resumes, that its inspected files still hold the same images."""

from contextlib import suppress

import pyarrow.compute as pc

from millscan.config.job import Job
from millscan.core.errors import ConfigError, UnreadableError
from millscan.core.file_names import unescape_path
from millscan.core.page import ImagePage
from millscan.images.health import compute_frame_checksum
from millscan.images.listing import iter_pages
from millscan.images.reader import ImageReader
from millscan.results.read import open_table


def verify_inputs_unchanged(job: Job) -> None:
    """Compare the first page of each file that `job` has inspected with its stored checksum.

    Only files whose modification time has changed are decoded. Missing files are skipped, since
    the archive listing detects them, and so are cameras on other nodes.

    Raises:
        ConfigError: A modified file has a different checksum or can no longer be decoded.
    """
    cameras = {
        key: camera
        for key, camera in job.site.get_cameras().items()
        if camera.source and not camera.node
    }
    if not cameras:
        return
    column_names, reader = ["line", "camera", "source", "time", "checksum"], ImageReader()
    first_page_filter = (pc.field("page") == 0) & pc.field("checksum").is_valid()
    for batch in open_table(job.output_directory, "frames").to_batches(
        column_names, filter=first_page_filter
    ):
        columns = (
            column.cast("int64") if name == "time" else column
            for name, column in zip(column_names, batch, strict=True)
        )
        for line_name, camera_name, source, time_us, stored_checksum in zip(
            *(column.to_pylist() for column in columns), strict=True
        ):
            camera, path, checksum = (
                cameras.get((line_name, camera_name)),
                unescape_path(source),
                None,
            )
            with suppress(OSError):
                if not camera or path.stat().st_mtime_ns // 1000 == time_us:
                    continue
                with suppress(UnreadableError):
                    page = next(iter_pages(ImagePage(str(path))))
                    checksum = compute_frame_checksum(
                        reader.read_page(page, camera.bit_depth).pixels
                    )
                if checksum != stored_checksum:
                    raise ConfigError(
                        f"{source} is no longer the picture that was inspected for "
                        f"{job.output_directory}. Choose another --out directory, "
                        "or pass --append to inspect it again."
                    )
