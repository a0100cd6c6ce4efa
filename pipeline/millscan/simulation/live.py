"""A simulated plant that keeps writing frames to watched directories, with periodic faults."""

import shutil
import threading
from collections import deque
from itertools import count
from pathlib import Path

import cv2
import yaml

from millscan.simulation.archive import write_simulated_archive
from millscan.simulation.line import SimulationSettings, simulate_ingot_pass

_PLANT_SETTINGS = SimulationSettings(
    seed=3, lines=2, cameras=2, frames=6, width=2048, height=512, marks=0.3
)
_FRAME_INTERVAL_S = 1.0
_RETAINED_INGOT_COUNT = 20
# Each entry lasts for eight ingots, about a minute. The lines start at different entries.
# "surge" raises the defect rate. The other incidents are faults of camera-2.
_INCIDENT_SCHEDULE = (
    None,
    None,
    "surge",
    None,
    "fading lamp",
    None,
    "dead camera",
    None,
    "frozen",
    None,
    "lost frames",
)
_INGOTS_PER_INCIDENT = 8


def create_simulated_site(root_directory: Path) -> Path:
    """Create a site in `root_directory`, and return the path of its site file.

    It has two live lines with empty watched directories, and a line that replays a short archive.
    """
    write_simulated_archive(
        root_directory / "archive",
        _PLANT_SETTINGS.model_copy(update={"lines": 1, "cameras": 1, "ingots": 8, "format": "jpg"}),
    )
    lines = {
        f"line-{number}": _PLANT_SETTINGS.build_line_settings(f"line-{number}", "watch")
        for number in (1, 2)
    }
    for line in lines.values():
        for camera in line["cameras"].values():
            (root_directory / camera["watch"]).mkdir(parents=True)
    lines["replay"] = _PLANT_SETTINGS.model_copy(update={"cameras": 1}).build_line_settings(
        "archive/line-1"
    )
    site = {
        "recipe": "ingot",
        "lines": lines,
        "replay": {"pace": 0.05},
        "live": {"settle_s": 0, "silent_after_s": 8},
    }
    (root_directory / "site.yaml").write_text(yaml.safe_dump(site, sort_keys=False), "utf-8")
    return root_directory / "site.yaml"


def run_simulated_line(root_directory: Path, line_number: int, stop_event: threading.Event) -> None:
    """Write one line's frames in real time, and delete all but the last 20 ingots.

    Args:
        root_directory: The directory that was passed to `create_simulated_site`.
        line_number: 1 or 2.
        stop_event: The call blocks until this is set.
    """
    retained_pieces: deque[str] = deque()
    frozen_content = b""
    cameras = simulate_ingot_pass(_PLANT_SETTINGS, line_number, 0).cameras
    for ingot_number in count(1):
        period_index, index_in_period = divmod(ingot_number, _INGOTS_PER_INCIDENT)
        incident = _INCIDENT_SCHEDULE[
            (period_index + 5 * (line_number - 1)) % len(_INCIDENT_SCHEDULE)
        ]
        settings = (
            _PLANT_SETTINGS.model_copy(update={"marks": 3})
            if incident == "surge"
            else _PLANT_SETTINGS
        )
        piece = f"ingot-{line_number}-{ingot_number:06}"
        for index, camera, frame in simulate_ingot_pass(
            settings, line_number, ingot_number, cameras
        ).render_frames():
            fault = incident if camera == "camera-2" else None
            gain = 0.9 - 0.05 * index_in_period if fault == "fading lamp" else 1
            content = cv2.imencode(".bmp", cv2.convertScaleAbs(frame.image, alpha=gain))[
                1
            ].tobytes()
            if camera == "camera-2" and index == 3 and fault != "frozen":
                frozen_content = content
            if fault != "dead camera" and not (fault == "lost frames" and index == 2):
                path = (
                    root_directory / f"line-{line_number}" / camera / piece / f"{index + 1:04}.bmp"
                )
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(frozen_content if fault == "frozen" else content)
            if camera == "camera-2" and stop_event.wait(_FRAME_INTERVAL_S):
                return
        retained_pieces.append(piece)
        if len(retained_pieces) > _RETAINED_INGOT_COUNT:
            for directory in root_directory.glob(
                f"line-{line_number}/*/{retained_pieces.popleft()}"
            ):
                shutil.rmtree(directory)
