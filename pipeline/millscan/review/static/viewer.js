// A zoomable image of one face of a piece, stitched from the frames that are in view.
// Line coordinates are in mm, or in pixels if the line has no scale. As on the defect map, they are
// transposed on the screen: y (along the line) runs to the right, and x (across it) runs down.
import { $ } from "./common.js";
import { addGestureListeners } from "./gestures.js";
import { createImageCache } from "./pictures.js";

const MAX_VISIBLE_FRAMES = 24; // per camera. It limits zooming out, which keeps a long coil fast.
const MAX_VISIBLE_THUMBNAILS = 200;
const SHRINK_LEVELS = [1, 2, 4, 8, 16, 32];

function createHatchTile() {
  const tileContext = new OffscreenCanvas(14, 14).getContext("2d");
  tileContext.strokeStyle = "#e5302a";
  tileContext.stroke(new Path2D("M0 14L14 0"));
  return tileContext.canvas;
}

/**
 * Start the viewer of one face, or remove its canvas and controls if no frame has an image.
 * Where a source frame is unavailable, the viewer draws the defects' stored thumbnails.
 * @param {Element} face The `.face` element, which holds the defect map, canvas and controls.
 * @param {object} layout The face's entry in the response of `api/piece-picture`.
 * @param {object} layout.cameras The `transform` and `frames` of each camera, by name.
 * @param {Array[]} layout.boxes [x0, y0, x1, y1, ID, label] for each defect, in line coordinates.
 */
export function initSurfaceViewer(face, { cameras, boxes }) {
  const canvas = $("canvas", face);
  const context = canvas.getContext("2d");
  const { line, day } = JSON.parse(face.dataset.piece);
  const [edgeX, headY] = JSON.parse(face.dataset.origin);
  const frames = Object.entries(cameras).flatMap(([camera, { transform, frames }]) =>
    frames.map(([frame, row, width, height, hasImage]) => {
      const y0 = row * transform.y_scale - transform.lag;
      return {
        camera,
        frame,
        hasImage,
        transform,
        y0,
        y1: y0 + height * transform.y_scale,
        x0: transform.offset,
        x1: transform.offset + width * transform.x_scale,
      };
    }),
  );
  const imageFrames = frames.filter((frame) => frame.hasImage);
  if (!imageFrames.length)
    return [canvas, $(".pager", face)].forEach((element) => element.remove());
  const map = $(".map", face);
  const [bounds, gaps] = [map.dataset.bounds, map.dataset.gaps].map((json) => JSON.parse(json));
  const extent = { x0: bounds[0], y0: bounds[1], x1: bounds[2], y1: bounds[3] };
  const pixelSize = Math.min(
    ...Object.values(cameras).map(({ transform }) =>
      Math.min(transform.x_scale, transform.y_scale),
    ),
  );
  const frameLength = Math.max(...imageFrames.slice(0, 9).map((frame) => frame.y1 - frame.y0));
  const cache = createImageCache(requestRedraw);
  const viewportRect = map.appendChild($(".plot-area", map).cloneNode());
  viewportRect.setAttribute("class", "viewport");
  let centerY = extent.y0;
  let centerX = (extent.x0 + extent.x1) / 2;
  let scale = 0; // CSS pixels per unit of line coordinates
  let isRedrawPending = false;

  const toScreenPoint = (y, x) => [
    (y - centerY) * scale + canvas.clientWidth / 2,
    (x - centerX) * scale + canvas.clientHeight / 2,
  ];
  // Returns [y, x].
  const toLinePoint = ([left, top]) => [
    centerY + (left - canvas.clientWidth / 2) / scale,
    centerX + (top - canvas.clientHeight / 2) / scale,
  ];
  const buildFrameUrl = ({ camera, frame }, shrink) =>
    `frame.${shrink > 1 ? "jpg" : "png"}?${new URLSearchParams({ line, camera, frame, day, shrink })}`;

  function setScale(requestedScale) {
    const fitScale = Math.min(
      canvas.clientWidth / (extent.y1 - extent.y0),
      canvas.clientHeight / (extent.x1 - extent.x0),
    );
    const minScale = Math.max(fitScale, canvas.clientWidth / (MAX_VISIBLE_FRAMES * frameLength));
    scale = Math.max(Math.min(requestedScale, 8 / pixelSize), minScale);
  }

  function requestRedraw() {
    if (!isRedrawPending) requestAnimationFrame(drawView);
    isRedrawPending = true;
  }

  function drawFrame(frame, image) {
    const [[left, top], [right, bottom]] = [
      toScreenPoint(frame.y0, frame.x0),
      toScreenPoint(frame.y1, frame.x1),
    ].map((point) => point.map(Math.round));
    context.save();
    context.transform(
      0,
      frame.transform.mirrored ? -1 : 1,
      1,
      0,
      left,
      frame.transform.mirrored ? bottom : top,
    );
    context.fillStyle = frame.hasImage ? "#3a4148" : "#7a2a26";
    if (image) context.drawImage(image, 0, 0, bottom - top, right - left);
    else context.fillRect(0, 0, bottom - top, right - left);
    context.restore();
  }

  // The `Mark` header gives the defect's box as fractions of the thumbnail.
  function drawThumbnail([x0, y0, x1, y1], { image, headers }) {
    const [x, y, width, height] = headers.get("Mark").split(",").map(Number);
    const [imageWidth, imageLength] = [(x1 - x0) / width, (y1 - y0) / height];
    const [imageX, imageY] = [x0 - x * imageWidth, y0 - y * imageLength];
    drawFrame(
      { x0: imageX, y0: imageY, x1: imageX + imageWidth, y1: imageY + imageLength, transform: {} },
      image,
    );
  }

  function drawView() {
    isRedrawPending = false;
    setScale(scale);
    const clampCenter = (center, halfSize, min, max) =>
      max - min < 2 * halfSize
        ? (min + max) / 2
        : Math.max(min + halfSize, Math.min(center, max - halfSize));
    centerY = clampCenter(centerY, canvas.clientWidth / 2 / scale, extent.y0, extent.y1);
    centerX = clampCenter(centerX, canvas.clientHeight / 2 / scale, extent.x0, extent.x1);
    const [[minY, minX], [maxY, maxX]] = [
      toLinePoint([0, 0]),
      toLinePoint([canvas.clientWidth, canvas.clientHeight]),
    ];
    [canvas.width, canvas.height] = [
      canvas.clientWidth * devicePixelRatio,
      canvas.clientHeight * devicePixelRatio,
    ];
    context.scale(devicePixelRatio, devicePixelRatio);
    context.imageSmoothingEnabled = scale * pixelSize < 1;
    const level =
      SHRINK_LEVELS.findLast((shrink) => shrink * scale * pixelSize * devicePixelRatio <= 1) ?? 1;
    const visibleFrames = frames.filter(
      (frame) => frame.y1 > minY && frame.y0 < maxY && frame.x1 > minX && frame.x0 < maxX,
    );
    const failedFrames = [];
    for (const frame of visibleFrames) {
      drawFrame(
        frame,
        [level, ...SHRINK_LEVELS]
          .map((shrink) => cache.get(buildFrameUrl(frame, shrink))?.image)
          .find(Boolean),
      );
      if (cache.get(buildFrameUrl(frame, level))?.error) failedFrames.push(frame);
    }
    const visibleBoxes = boxes.filter(
      ([x0, y0, x1, y1]) => y1 > minY && y0 < maxY && x1 > minX && x0 < maxX,
    );
    const fallbackBoxes = visibleBoxes
      .filter(([, y0, , y1]) => failedFrames.some((frame) => y1 > frame.y0 && y0 < frame.y1))
      .slice(0, MAX_VISIBLE_THUMBNAILS);
    const thumbnailUrls = fallbackBoxes.map(
      ([, , , , id]) => `api/kept-picture?${new URLSearchParams({ id, day })}`,
    );
    thumbnailUrls.forEach(
      (url, i) => cache.get(url)?.image && drawThumbnail(fallbackBoxes[i], cache.get(url)),
    );
    context.fillStyle = context.createPattern(createHatchTile(), "repeat");
    for (const [x0, y0, x1, y1] of gaps)
      context.fillRect(...toScreenPoint(y0, x0), (y1 - y0) * scale, (x1 - x0) * scale);
    context.strokeStyle = "#ff5a4d";
    for (const [x0, y0, x1, y1] of $("[type=checkbox]", face).checked ? visibleBoxes : []) {
      const [left, top] = toScreenPoint(y0, x0);
      context.strokeRect(left - 3, top - 3, (y1 - y0) * scale + 6, (x1 - x0) * scale + 6);
    }
    const errorMessage =
      failedFrames.length && cache.get(buildFrameUrl(failedFrames[0], level)).error;
    Object.assign($(".fault", face), {
      hidden: !errorMessage,
      textContent: `${errorMessage} The defects' stored thumbnails are shown instead.`,
    });
    const isLoaded = cache.requestImages([
      ...visibleFrames
        .filter((frame) => frame.hasImage)
        .map((frame) => buildFrameUrl(frame, level)),
      ...thumbnailUrls,
    ]);
    Object.assign(canvas.dataset, { level: isLoaded ? level : "", centerY: Math.round(centerY) });
    const toMapX = (y) =>
      Math.max(0, Math.min((y - extent.y0) / (extent.y1 - extent.y0), 1)) *
      $(".plot-area", map).width.baseVal.value;
    viewportRect.setAttribute("x", toMapX(minY));
    viewportRect.setAttribute("width", Math.max(toMapX(maxY) - toMapX(minY), 2));
  }

  // Keeps `screenPoint` fixed, and returns whether the scale changed.
  function zoomView(factor, screenPoint = [canvas.clientWidth / 2, canvas.clientHeight / 2]) {
    const [oldPoint, oldScale] = [toLinePoint(screenPoint), scale];
    setScale(scale * factor);
    const newPoint = toLinePoint(screenPoint);
    [centerY, centerX] = [centerY + oldPoint[0] - newPoint[0], centerX + oldPoint[1] - newPoint[1]];
    requestRedraw();
    return scale !== oldScale;
  }

  function panView(rightPx, downPx) {
    [centerY, centerX] = [centerY - rightPx / scale, centerX - downPx / scale];
    requestRedraw();
  }

  function findBoxAt(screenPoint) {
    const [[y, x], tolerance] = [toLinePoint(screenPoint), 8 / scale];
    return boxes.find(
      ([x0, y0, x1, y1]) =>
        x > x0 - tolerance && x < x1 + tolerance && y > y0 - tolerance && y < y1 + tolerance,
    );
  }

  addGestureListeners(canvas, {
    onPan: panView,
    onZoom: zoomView,
    onTap: (point) =>
      findBoxAt(point) &&
      location.assign(`find?${new URLSearchParams({ id: findBoxAt(point)[4], day })}`),
    onHover(point) {
      const [y, x] = toLinePoint(point);
      const formatDistance = (distance) =>
        `${Math.round(distance).toLocaleString("en")} ${face.dataset.unit}`;
      $(".position", face).textContent =
        `${formatDistance(y - headY)} from the head, ${formatDistance(x - edgeX)} from the near edge ${findBoxAt(point) ? `· ${findBoxAt(point)[5]}` : ""}`;
    },
  });
  canvas.addEventListener("keydown", (event) => {
    const step = {
      ArrowLeft: [100, 0],
      ArrowRight: [-100, 0],
      ArrowUp: [0, 100],
      ArrowDown: [0, -100],
    }[event.key];
    if (!step) return;
    event.preventDefault();
    panView(...step);
  });
  map.addEventListener("click", (event) => {
    const plotBounds = $(".plot-area", map).getBoundingClientRect();
    centerY =
      extent.y0 + ((event.clientX - plotBounds.left) / plotBounds.width) * (extent.y1 - extent.y0);
    centerX =
      extent.x0 + ((event.clientY - plotBounds.top) / plotBounds.height) * (extent.x1 - extent.x0);
    requestRedraw();
  });
  $(".pager", face).addEventListener("click", ({ target: { dataset } }) =>
    zoomView(dataset.zoom === "source" ? 1 / pixelSize / scale : Number(dataset.zoom ?? 1)),
  );
  new ResizeObserver(requestRedraw).observe(canvas);
  setScale(0);
  requestRedraw();
}
