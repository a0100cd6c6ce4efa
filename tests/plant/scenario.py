"""Draws a random plant, the pieces that it produces, and the events that disturb them.

All sizes are in pixels.
"""

import random
from dataclasses import dataclass, field

VIEW_WIDTH, FRAME_HEIGHT = 416, 128
SIDE_FACE_WIDTH = 150
MIN_BELT_ROWS = 64  # before a head and after a tail, in every camera

DEFECT_EVENTS = ("hole", "stain", "scratch")
UNSEEN_METAL_EVENTS = (
    "wander_out_of_view",
    "defocus",
    "lamp_failure",
    "lost_file",
    "repeated_frame",
    "half_written_file",
    "missing_camera",
    "cut_short",
)
HARMLESS_EVENTS = ("wander_in_view", "late_file")


@dataclass(frozen=True)
class SimulatedCamera:
    name: str
    face: str
    offset: int
    lag: int
    is_mirrored: bool
    mask: tuple[int, int] | None  # face columns behind a fixture, where no metal is lost


@dataclass(frozen=True)
class SimulatedProduct:
    name: str
    gray_level: float
    width_fraction: float


@dataclass
class SimulatedPiece:
    name: str
    product: SimulatedProduct
    frame_count: int
    events: list[str] = field(default_factory=list)


@dataclass
class Scenario:
    """One plant and its production.

    Attributes:
        grouping: The value of `pieces.by`.
        ending: How a piece's end is known: `visible`, `marker`, `length` or `next_piece`.
        operation: How the files reach millscan. The keys of `operations.OPERATIONS`.
        margin: The belt beside the widest product. Negative if the metal overfills the view.
    """

    seed: int
    cameras: list[SimulatedCamera]
    grouping: str
    ending: str
    operation: str
    has_running_counter: bool
    has_products: bool
    uses_second_opinion: bool
    shrink: int
    mm_per_px: float
    margin: int
    pieces: list[SimulatedPiece] = field(default_factory=list)

    def get_view_width(self, face):
        return max(camera.offset for camera in self.cameras if camera.face == face) + VIEW_WIDTH


def draw_scenario(seed):
    rng = random.Random(seed)
    grouping = rng.choice(["folder", "folder", "pattern", "belt"])
    is_belt = grouping == "belt"
    ending = "visible" if is_belt else rng.choice(["visible", "marker", "length", "next_piece"])
    operations = ["replay", "crash", "append", "live"] + ["retention"] * (not is_belt)
    has_visible_edges = ending == "visible" or rng.random() < 0.7
    scenario = Scenario(
        seed,
        _draw_cameras(rng, allows_lag=ending == "visible"),
        grouping,
        ending,
        rng.choice(operations),
        has_running_counter=is_belt or rng.random() < 0.5,
        has_products=not is_belt and rng.random() < 0.4,
        uses_second_opinion=rng.random() < 0.2,
        shrink=rng.choice([1, 1, 2]),
        mm_per_px=rng.choice([0.3, 0.5, 1]),
        margin=rng.randrange(36, 60) if has_visible_edges else -30,
    )
    products = [SimulatedProduct("bright", rng.uniform(140, 180), 1)]
    if scenario.has_products:
        products.append(SimulatedProduct("dull", rng.uniform(80, 110), 1 - 0.2 * has_visible_edges))
    coil_frame_count = rng.randrange(4, 7)
    for index in range(rng.randrange(4, 7)):
        product = rng.choice(products)
        frame_count = coil_frame_count if ending == "length" else rng.randrange(4, 7)
        frame_count += 2 * any(camera.lag for camera in scenario.cameras)
        piece = SimulatedPiece(f"p{index}-{product.name}", product, frame_count)
        candidates = _list_observable_events(scenario, piece)
        piece.events = rng.sample(candidates, rng.choice([0, 0, 0, 1, 1, 1, 2]))
        scenario.pieces.append(piece)
    return scenario


def _draw_cameras(rng, *, allows_lag):
    faces = rng.choice([["top"], ["top"], ["top", "bottom"], ["top", "side"]])
    camera_count, overlap = rng.choice([1, 1, 2, 2, 3]), rng.randrange(48, 90)
    cameras = []
    for face in faces:
        for index in range(1 if face == "side" else camera_count):
            offset = index * (VIEW_WIDTH - overlap)
            # The neighbor sees what a fixture in the overlap hides.
            mask = (offset, offset + 14) if index and rng.random() < 0.3 else None
            lag = rng.choice([0, 0, rng.randrange(200)]) if allows_lag and cameras else 0
            cameras.append(
                SimulatedCamera(f"{face}{index}", face, offset, lag, rng.random() < 0.3, mask)
            )
    return cameras


def _list_observable_events(scenario, piece):
    """Return the events that can happen to the next `piece`, and that leave any evidence.

    The exclusions are the limits that docs/evidence.md states.
    """
    events = [*DEFECT_EVENTS, *UNSEEN_METAL_EVENTS, *HARMLESS_EVENTS]
    excluded = set()
    # A camera's first good piece is its baseline, and a product's first good piece is the product's.
    references = [earlier for earlier in scenario.pieces if not earlier.events]
    if not references:
        excluded |= {"defocus", "wander_out_of_view"}
    has_enough_tiles = scenario.shrink == 1
    has_product_reference = any(earlier.product == piece.product for earlier in references)
    if not (has_enough_tiles and has_product_reference):
        excluded.add("lamp_failure")
    if not has_product_reference and (scenario.margin < 0 or len(scenario.cameras) > 2):
        excluded.add("defocus")  # a camera may see no edge
    if scenario.margin < 0:
        excluded |= {"wander_out_of_view", "wander_in_view"}
    if scenario.ending == "next_piece":
        excluded.add("cut_short")
    if scenario.operation != "live" or scenario.grouping == "belt":
        excluded.add("late_file")
    # A line's cameras must start together, which nothing but a piece's name can confirm.
    if scenario.grouping == "belt" and not scenario.pieces:
        excluded |= {"missing_camera", "lost_file"}
    if scenario.operation == "live":
        excluded.add("half_written_file")  # a live line waits `live.silent_after_s` for the rest
    if len(scenario.cameras) == 1:
        excluded.add("missing_camera")
    return [event for event in events if event not in excluded]
