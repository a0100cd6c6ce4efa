"""Conversion of components to regions: duplicates are suppressed and touching components merged."""

from typing import Any

import numpy as np

from millscan.core.arrays import FloatArray, jit_compile
from millscan.core.parameters import declare_parameter
from millscan.finders.adaptive.component_rows import (
    compute_box_area,
    compute_enclosing_size,
    merge_groups,
    propagate_max_strengths,
)
from millscan.finders.adaptive.region_growing import ComponentPoints
from millscan.finders.adaptive.tuning import MergeParameters
from millscan.finders.columns import (
    CONTRAST,
    INTEGRATED_CONTRAST,
    KIND,
    KIND_LINE,
    POLARITY,
    SCALE,
    STRENGTH,
    X0,
    X1,
    Y0,
    Y1,
)
from millscan.finders.union_find import find_root
from millscan.images.cells import CELL_PX

# The maximum area of a merged box, divided by the summed areas of the two boxes that it replaces.
_MAX_MERGED_AREA_RATIO = declare_parameter("adaptive.max_merged_area_ratio", 3.5)
# A duplicate propagates its strengths to a component that it touches only if it has more than this
# fraction of that component's integrated contrast.
_MIN_PROPAGATION_FRACTION = declare_parameter("adaptive.min_propagation_fraction", 0.2)


@jit_compile
def _get_neighborhood(point: Any, scale: int, x_radius: int, y_radius: int, owner_map: Any) -> Any:
    """Return a view of the cells of `owner_map` around `point`. Radii are in working pixels."""
    x, y = point[1] * scale + scale // 2, point[2] * scale + scale // 2
    rows = owner_map[max(y - y_radius, 0) // CELL_PX : (y + max(y_radius - 1, 0)) // CELL_PX + 1]
    return rows[:, max(x - x_radius, 0) // CELL_PX : (x + max(x_radius - 1, 0)) // CELL_PX + 1]


@jit_compile
def merge_touching_components(
    components: FloatArray,
    order: Any,
    points: ComponentPoints,
    point_offsets: Any,
    owner_map: Any,
    salience: FloatArray,
    parameters: MergeParameters,
) -> None:
    """Suppress duplicate components and merge touching ones, in place.

    Each component in turn is assigned its cells in `owner_map`. One with more than
    `duplicate_overlap_fraction` of its points at assigned cells is a duplicate: the same anomaly,
    detected by another search. Cells of a less salient component (see `min_salience_ratio`) do not
    count, so that a defect within a stain is kept.

    Args:
        components: (N, COLUMN_COUNT) scored components. A row that is suppressed, or merged into
            another, gets strength 0.
        order: Indices of the rows to process, highest priority first.
        points: The points of all components, sorted by component index.
        point_offsets: (N + 1,) start of each component's rows in `points`, then the total count.
        owner_map: (rows, columns) index of the component that owns each cell, initially -1.
        salience: (N,) salience of each component.
        parameters: The tuning's merge thresholds.
    """
    originals, parent = components.copy(), np.arange(len(components))
    neighbors, last_visitor = np.empty(len(components), np.int64), np.full(len(components), -1)
    for i in order:
        component, component_points, scale = (
            originals[i],
            points[point_offsets[i] : point_offsets[i + 1]],
            int(originals[i, SCALE]),
        )
        radius, covered_count, neighbor_count = int(parameters.touch_radius_px * scale) + 1, 0, 0
        for k in range(len(component_points)):
            cells, is_covered = (
                _get_neighborhood(component_points[k], scale, radius, radius, owner_map),
                False,
            )
            for y in range(cells.shape[0]):
                for x in range(cells.shape[1]):
                    j = cells[y, x]
                    if j >= 0:
                        is_covered |= salience[i] < parameters.min_salience_ratio * salience[j]
                        if last_visitor[j] != i:
                            last_visitor[j], neighbors[neighbor_count] = i, j
                            neighbor_count += 1
            covered_count += is_covered
        is_duplicate = covered_count > parameters.duplicate_overlap_fraction * len(component_points)
        for k in range(neighbor_count):
            neighbor_root, root = find_root(parent, neighbors[k]), find_root(parent, i)
            if component[POLARITY] != originals[neighbors[k], POLARITY] or neighbor_root == root:
                continue
            if is_duplicate:
                if (
                    component[INTEGRATED_CONTRAST]
                    > _MIN_PROPAGATION_FRACTION * originals[neighbors[k], INTEGRATED_CONTRAST]
                ):
                    propagate_max_strengths(component, components[neighbor_root])
                continue
            width, height = compute_enclosing_size(components[neighbor_root], components[root])
            if (
                1 / parameters.max_touching_contrast_ratio
                < component[CONTRAST] / components[neighbor_root, CONTRAST]
                < parameters.max_touching_contrast_ratio
                and component[STRENGTH]
                > max(
                    parameters.min_touching_strength,
                    min(0.17 * components[neighbor_root, STRENGTH], 1),
                )
                and width * height
                < _MAX_MERGED_AREA_RATIO
                * (compute_box_area(components[neighbor_root]) + compute_box_area(components[root]))
            ):
                keep_root = (
                    root != i
                    and components[root, INTEGRATED_CONTRAST]
                    > components[neighbor_root, INTEGRATED_CONTRAST]
                )
                merge_groups(
                    components,
                    parent,
                    root if keep_root else neighbor_root,
                    neighbor_root if keep_root else root,
                )
        if is_duplicate:
            components[i, STRENGTH] = 0
            continue
        x_radius = y_radius = scale // 2
        if component[KIND] == KIND_LINE:  # a line has only one point per band
            is_vertical = component[Y1] - component[Y0] > component[X1] - component[X0]
            x_radius, y_radius = (scale, 4 * scale) if is_vertical else (4 * scale, scale)
        for k in range(len(component_points)):
            cells = _get_neighborhood(component_points[k], scale, x_radius, y_radius, owner_map)
            for y in range(cells.shape[0]):
                for x in range(cells.shape[1]):
                    if cells[y, x] < 0 or originals[cells[y, x], CONTRAST] < component[CONTRAST]:
                        cells[y, x] = i
    for i in range(len(components)):
        components[i, STRENGTH] *= parent[i] == i
