// The piece page: the decision form, and a surface viewer for each face.
import { $, fetchWithTimeout, requireReviewerName, showPersistentError } from "./common.js";
import { postJson } from "./saving.js";
import { initSurfaceViewer } from "./viewer.js";

const form = $("#decide");
form?.addEventListener("submit", (event) => event.preventDefault());
form?.addEventListener("click", async ({ target }) => {
  if (!target.matches("button") || form.inert || !form.reportValidity() || !requireReviewerName())
    return;
  form.inert = true;
  const body = {
    ...JSON.parse(form.dataset.piece),
    who: $("#reviewer-name").value,
    decision: target.value,
    reason: form.reason.value,
  };
  try {
    const response = await postJson("decide", body);
    if (response.ok) return location.reload();
    showPersistentError(
      `The decision was not saved. ${(await response.json()).error}${response.status === 409 ? " Reload the page." : ""}`,
    );
  } catch {
    showPersistentError(
      "The server is not responding. Reload the page to see whether the decision was saved.",
    );
  }
  form.inert = false;
});
// A page restored from the back/forward cache would lack any labels and decisions made since.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

const faces = [...document.querySelectorAll(".face")];
if (faces.length) {
  const { line, pass_id } = JSON.parse(faces[0].dataset.piece);
  const layouts = await fetchWithTimeout(
    `api/piece-picture?${new URLSearchParams({ line, pass_id })}`,
  )
    .then((response) => response.json())
    .catch(() => ({}));
  for (const face of faces)
    initSurfaceViewer(face, layouts[face.dataset.surface] ?? { cameras: {}, boxes: [] });
}
