// The frame page: viewing one frame, and drawing a box around a missed defect.
import { initClassToolbar } from "./classes.js";
import { $, formatClassName, showNotice } from "./common.js";
import { addLabelListener, getLabel, performAction } from "./labels.js";

const canvas = $("#canvas");
const getBoxLinks = () => [...document.querySelectorAll("#canvas [data-id]")];
const MIN_DRAG_PX = 4; // in screen pixels. A shorter movement is a click.
let dragStart;
let draftBox; // x0, y0, x1 and y1 in frame pixels

function toFramePoint(event) {
  const bounds = canvas.getBoundingClientRect();
  const { width, height } = $("#canvas svg").viewBox.baseVal;
  const toClampedPixel = (fraction, size) => Math.round(Math.max(0, Math.min(fraction, 1)) * size);
  return [
    toClampedPixel((event.clientX - bounds.left) / bounds.width, width),
    toClampedPixel((event.clientY - bounds.top) / bounds.height, height),
  ];
}

function setRectBounds(rect, [x, y, x1, y1]) {
  for (const [name, value] of Object.entries({ x, y, width: x1 - x, height: y1 - y }))
    rect?.setAttribute(name, value);
}

function setDraftBox(box) {
  draftBox = box;
  setRectBounds($("#draft-box"), draftBox ?? [0, 0, 0, 0]);
}

function renderLabels() {
  for (const link of getBoxLinks()) {
    const label = getLabel(link.dataset.id);
    link.classList.toggle("labelled", Boolean(label));
    $("title", link).textContent = formatClassName(label || link.dataset.predictedLabel);
  }
}

function applyZoom() {
  const isFullSize = $("#zoom").checked;
  canvas.classList.toggle("full", isFullSize);
  if (!isFullSize) return;
  $("img", canvas).src = canvas.dataset.pngUrl;
  const target =
    getBoxLinks().find((link) => link.dataset.id === canvas.dataset.targetId) ?? getBoxLinks()[0];
  target?.scrollIntoView({ block: "center", inline: "center" });
}

function saveDraftBox(label) {
  if (!draftBox) return showNotice("Drag a box on the frame first.", true);
  const frame = JSON.parse(canvas.dataset.frame);
  const key = [...crypto.getRandomValues(new Uint8Array(6))]
    .map((byte) => byte.toString(16).padStart(2, "0"))
    .join("");
  const id = `${frame.line}/${frame.camera}/${frame.frame}/drawn-${key}`;
  const [link, rect, title] = ["a", "rect", "title"].map((tag) =>
    document.createElementNS($("#draft-box").namespaceURI, tag),
  );
  Object.assign(link.dataset, { id, predictedLabel: "" });
  link.setAttribute("href", `find?${new URLSearchParams({ id, day: frame.day })}`);
  rect.classList.add("drawn");
  setRectBounds(rect, draftBox);
  rect.append(title);
  link.append(rect);
  $("#draft-box").before(link);
  performAction({ [id]: label }, "draw", { ...frame, key, box: draftBox, label });
  setDraftBox();
}

canvas?.addEventListener("pointerdown", (event) => {
  const canDraw = event.pointerType !== "touch" || canvas.classList.contains("touch-draw");
  dragStart = canDraw && event.button === 0 ? { point: toFramePoint(event), event } : undefined;
});
canvas?.addEventListener("dragstart", (event) => event.preventDefault());
canvas?.addEventListener("pointermove", (event) => {
  if (
    !dragStart ||
    Math.hypot(event.clientX - dragStart.event.clientX, event.clientY - dragStart.event.clientY) <
      MIN_DRAG_PX
  )
    return;
  const [[x0, y0], [x, y]] = [dragStart.point, toFramePoint(event)];
  if (x === x0 || y === y0) return;
  canvas.setPointerCapture(event.pointerId); // so that the drag does not end as a click on a box
  setDraftBox([Math.min(x, x0), Math.min(y, y0), Math.max(x, x0), Math.max(y, y0)]);
});
for (const eventType of ["pointerup", "pointercancel"])
  document.addEventListener(eventType, () => (dragStart = undefined));
$("#touch-draw input")?.addEventListener("change", ({ target }) =>
  canvas.classList.toggle("touch-draw", target.checked),
);
$("#zoom")?.addEventListener("change", applyZoom);
if (canvas) applyZoom();
addLabelListener(renderLabels);
renderLabels();
initClassToolbar({
  onLabel: saveDraftBox,
  shortcuts: {
    Escape: () => setDraftBox(),
    ArrowLeft: () => $("[rel=prev]")?.click(),
    ArrowRight: () => $("[rel=next]")?.click(),
  },
});
