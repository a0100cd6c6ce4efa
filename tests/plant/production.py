"""Renders a scenario as the files that its cameras write, and as the site that describes them."""

from dataclasses import dataclass, field
from itertools import count

import cv2
import numpy as np

from tests.plant.scenario import (
    FRAME_HEIGHT,
    MIN_BELT_ROWS,
    SIDE_FACE_WIDTH,
    VIEW_WIDTH,
    SimulatedPiece,
)

BELT_LEVEL = 20
END_MARKER = "END"


@dataclass
class CameraFile:
    path: str  # relative to the input directory
    content: bytes
    time_index: int  # the frame period in which it is written
    has_metal: bool = False
    is_late: bool = False


@dataclass
class ProducedPiece:
    """The ground truth of a piece.

    Attributes:
        defect_rows: The rows of its defects' centers, in the frames of a camera without lag.
        has_boundary_loss: Whether a first or last frame is bad, which may affect a neighbor too.
    """

    truth: SimulatedPiece
    files: list[CameraFile] = field(default_factory=list)
    defect_rows: list[int] = field(default_factory=list)
    has_boundary_loss: bool = False


def create_site_settings(scenario):
    """Return the content of the scenario's site file. Its recipe is `recipe.yaml`."""
    scale, input_key = scenario.mm_per_px, "watch" if scenario.operation == "live" else "source"
    cameras = {}
    for camera in scenario.cameras:
        cameras[camera.name] = {
            input_key: f"in/{camera.name}",
            "face": camera.face,
            "mm_per_px": scale,
            "offset_mm": camera.offset * scale,
            "lag_mm": camera.lag * scale,
            "mirrored": camera.is_mirrored,
        }
        if camera.mask:
            left, right = (x - camera.offset for x in camera.mask)
            if camera.is_mirrored:
                left, right = VIEW_WIDTH - right, VIEW_WIDTH - left
            cameras[camera.name]["masks"] = [{"left_px": left, "right_px": right}]
    pieces = {"by": scenario.grouping}
    if scenario.grouping == "pattern":
        pieces["pattern"] = r"(?P<piece>p\d+-[a-z]+)_"
    if scenario.grouping == "belt":
        pieces["min_gap_mm"] = MIN_BELT_ROWS * scale
    if scenario.ending == "marker":
        pieces["end_marker"] = f"*{END_MARKER}"
    if scenario.ending == "length":
        pieces["length_mm"] = (scenario.pieces[0].frame_count * FRAME_HEIGHT - 8) * scale
    line = {"cameras": cameras, "pieces": pieces}
    site = {"lines": {"mill": line}, "recipe": "recipe.yaml", "time_zone": "UTC"}
    if scenario.has_products:
        line["attributes"] = {"pattern": r"-(?P<product>[a-z]+)$"}
        site["products"] = {"bright": {}, "dull": {}}
    if scenario.operation != "replay":
        site |= {"commit_every_s": 0, "live": {"settle_s": 0}}
    return site


def produce_pieces(scenario):
    """Return a `ProducedPiece` for each of the scenario's pieces."""
    rng, produced_pieces, start_index = np.random.default_rng(scenario.seed), [], 0
    for truth in scenario.pieces:
        piece = ProducedPiece(truth)
        sheets = _draw_faces(scenario, piece, rng)
        affected_camera = scenario.cameras[rng.integers(len(scenario.cameras))]
        for camera in scenario.cameras:
            events = truth.events if camera is affected_camera else []
            files = _capture_frames(scenario, piece, camera, sheets[camera.face], events, rng)
            first_number = 1 + start_index * scenario.has_running_counter
            prefix = {"folder": f"{truth.name}/", "pattern": f"{truth.name}_", "belt": ""}[
                scenario.grouping
            ]
            for file, number in zip(files, count(first_number)):
                file.path = f"{camera.name}/{prefix}{number:04}.bmp"
                file.time_index += start_index
            earlier_files = [file for earlier in produced_pieces for file in earlier.files]
            files = _apply_file_events(scenario, piece, files, earlier_files, events, rng)
            if "cut_short" in truth.events:
                files = [file for file in files if file.time_index < start_index + 2]
                piece.has_boundary_loss = True
            elif scenario.ending == "marker" and files:
                end_index = start_index + truth.frame_count - 1
                files.append(CameraFile(f"{camera.name}/{prefix}{END_MARKER}", b"", end_index))
            piece.files += files
        produced_pieces.append(piece)
        start_index += truth.frame_count
    return produced_pieces


def _draw_faces(scenario, piece, rng):
    """Return, by face, the noise-free image that a camera without lag would see of the whole face."""
    truth, row_count = piece.truth, piece.truth.frame_count * FRAME_HEIGHT
    head, tail = 0, row_count
    if scenario.ending == "visible":
        max_lag = max(camera.lag for camera in scenario.cameras)
        head = MIN_BELT_ROWS + rng.integers(40)
        tail = row_count - max_lag - MIN_BELT_ROWS - rng.integers(40)
    view_width = scenario.get_view_width("top")
    width = (view_width - 2 * scenario.margin) * truth.product.width_fraction
    width *= rng.uniform(0.99, 1)
    clearance = (view_width - width) / 2
    shift = np.zeros(row_count)
    # The drift eases in and out, because a kink in the edge would be a defect.
    ramp = np.sin(np.pi / 2 * np.clip((np.arange(row_count) - head) / (tail - head), 0, 1)) ** 2
    if "wander_out_of_view" in truth.events:
        shift += (clearance + rng.uniform(20, 70)) * (ramp if rng.random() < 0.5 else 1)
    elif "wander_in_view" in truth.events:
        shift += (scenario.margin - 16) * rng.uniform(0.3, 1) * (ramp if rng.random() < 0.5 else 1)
    shift *= rng.choice([-1, 1])

    sheets, metal_masks = {}, {}
    for face in dict.fromkeys(camera.face for camera in scenario.cameras):
        y, x = np.ogrid[:row_count, : scenario.get_view_width(face)]
        distance = abs(x - x.size / 2 - (0 if face == "side" else shift[:, None]))
        half_width = (SIDE_FACE_WIDTH if face == "side" else width) / 2
        metal_masks[face] = (distance < half_width) & (head <= y) & (y < tail)
        grain = cv2.GaussianBlur(rng.standard_normal((row_count, x.size), np.float32), (0, 0), 0.8)
        level = truth.product.gray_level * rng.uniform(0.97, 1.03)
        sheets[face] = np.where(metal_masks[face], level * (1 + 0.08 * grain), BELT_LEVEL)
    for event in truth.events:
        face = str(rng.choice(list(sheets)))
        _draw_defect(event, sheets[face], metal_masks[face], piece, rng)
    return sheets


def _draw_defect(event, sheet, is_metal, piece, rng):
    """If `event` is a defect, darken `sheet` with it at a random position on the metal."""
    if event not in {"hole", "stain", "scratch"}:
        return
    is_interior = cv2.erode(is_metal.astype(np.uint8), np.ones((41, 41)), borderValue=0)
    rows, columns = np.nonzero(is_interior)
    index = rng.integers(len(rows))
    center, shape = np.array([columns[index], rows[index]]), np.zeros(sheet.shape, np.uint8)
    if event == "scratch":
        angle = rng.uniform(0, np.pi)
        arm = (rng.uniform(30, 90) * np.array([np.cos(angle), np.sin(angle)])).astype(int)
        cv2.line(shape, (center - arm).tolist(), (center + arm).tolist(), 1, 3)
    else:
        radius = rng.integers(6, 14) if event == "hole" else rng.integers(20, 45)
        cv2.circle(shape, center.tolist(), int(radius), 1, cv2.FILLED)
    sheet[(shape > 0) & is_metal] *= {"hole": 0.15, "stain": 0.6, "scratch": 0.5}[event]
    piece.defect_rows.append(int(center[1]))


def _capture_frames(scenario, piece, camera, sheet, events, rng):
    """Return the files of `camera` for one piece, without their paths."""
    # The rows that a lag moves to the top are belt.
    image = np.roll(sheet[:, camera.offset : camera.offset + VIEW_WIDTH], camera.lag, axis=0)
    metal_row_counts = (image > 2 * BELT_LEVEL).any(axis=1).reshape(-1, FRAME_HEIGHT).sum(axis=1)
    if "defocus" in events:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(4, 7))
    if "lamp_failure" in events:
        index = rng.choice(np.flatnonzero(metal_row_counts >= FRAME_HEIGHT // 2))
        frame_count = rng.choice([1, piece.truth.frame_count])
        image[index * FRAME_HEIGHT : (index + frame_count) * FRAME_HEIGHT] *= rng.uniform(0, 0.4)
        piece.has_boundary_loss = True
    if camera.mask:
        image[:, camera.mask[0] - camera.offset : camera.mask[1] - camera.offset] = 60
    if camera.is_mirrored:
        image = image[:, ::-1]
    pixels = (image + 2 * rng.standard_normal(image.shape, np.float32)).clip(0, 255)
    frames = np.split(pixels.astype(np.uint8), piece.truth.frame_count)
    return [
        CameraFile("", cv2.imencode(".bmp", frame)[1].tobytes(), index, row_count >= 16)
        for index, (frame, row_count) in enumerate(zip(frames, metal_row_counts, strict=True))
    ]


def _apply_file_events(scenario, piece, files, earlier_files, events, rng):
    """Return one camera's `files` for `piece`, after the `events` that affect whole files."""
    if "missing_camera" in events:
        piece.has_boundary_loss = True
        return []
    camera_directory = files[0].path.partition("/")[0]
    history = [file for file in earlier_files if file.path.startswith(f"{camera_directory}/")]
    # Nothing reveals the loss of the last file of a strip whose length is unknown.
    has_known_end = scenario.ending in {"visible", "length"}
    candidates = [file for file in files[: None if has_known_end else -1] if file.has_metal]
    remaining_files = list(files)
    for event in events:
        if event not in {"lost_file", "half_written_file", "repeated_frame", "late_file"}:
            continue
        originals = [file for file in history if file.has_metal]
        if event == "repeated_frame" and not originals:
            originals = [candidates.pop(0)]
        file = candidates.pop(rng.integers(len(candidates)))
        piece.has_boundary_loss |= file is files[0] or file is files[-1]
        if event == "lost_file":
            remaining_files.remove(file)
        elif event == "half_written_file":
            file.content = file.content[: rng.integers(2000, len(file.content) - 2000)]
        elif event == "repeated_frame":
            file.content = originals[rng.integers(len(originals))].content
        else:
            file.is_late = True
    return remaining_files
