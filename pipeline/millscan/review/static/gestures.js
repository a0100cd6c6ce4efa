// Drag, pinch, wheel and tap recognition, for both mouse and touch input.
const MAX_TAP_DISTANCE_PX = 6;

/**
 * Call the handlers for gestures on `target`. Points are [x, y] in CSS pixels from its top left.
 * @param {Element} target
 * @param {object} handlers
 * @param {(dx: number, dy: number) => void} handlers.onPan Receives the movement in CSS pixels.
 * @param {(factor: number, center: number[]) => boolean} handlers.onZoom Keeps `center` fixed, and
 *   returns whether the scale changed. If not, a wheel event scrolls the page.
 * @param {(point: number[]) => void} handlers.onTap Called for a click or tap without a drag.
 * @param {(point: number[]) => void} handlers.onHover Called on hover, and when a pointer goes down.
 */
export function addGestureListeners(target, { onPan, onZoom, onTap, onHover }) {
  const activePointers = new Map();
  let dragDistance = 0;
  const getPoint = (event) => {
    const { left, top } = target.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  };
  const computeCentroid = () =>
    [0, 1].map(
      (axis) =>
        [...activePointers.values()].reduce((sum, point) => sum + point[axis], 0) /
        activePointers.size,
    );
  const computePinchDistance = () => {
    const [first, second] = activePointers.values();
    return second ? Math.hypot(first[0] - second[0], first[1] - second[1]) : 1;
  };
  target.addEventListener("pointerdown", (event) => {
    dragDistance = activePointers.size ? Infinity : 0;
    activePointers.set(event.pointerId, getPoint(event));
    target.setPointerCapture(event.pointerId);
    onHover(getPoint(event));
  });
  target.addEventListener("pointermove", (event) => {
    if (!activePointers.has(event.pointerId)) return onHover(getPoint(event));
    const [previousCentroid, previousDistance] = [computeCentroid(), computePinchDistance()];
    activePointers.set(event.pointerId, getPoint(event));
    const [x, y] = computeCentroid();
    dragDistance += Math.hypot(x - previousCentroid[0], y - previousCentroid[1]);
    onPan(x - previousCentroid[0], y - previousCentroid[1]);
    if (activePointers.size > 1) onZoom(computePinchDistance() / previousDistance, [x, y]);
  });
  target.addEventListener(
    "pointerup",
    (event) =>
      activePointers.delete(event.pointerId) &&
      dragDistance < MAX_TAP_DISTANCE_PX &&
      onTap(getPoint(event)),
  );
  target.addEventListener("pointercancel", (event) => activePointers.delete(event.pointerId));
  target.addEventListener(
    "wheel",
    (event) => {
      const deltaPx = Math.max(-200, Math.min(event.deltaY * (event.deltaMode ? 30 : 1), 200));
      if (onZoom(2 ** (-deltaPx / 300), getPoint(event))) event.preventDefault(); // suppress page scrolling
    },
    { passive: false },
  );
}
