// Shared by all pages: DOM helpers, the reviewer's name, notifications and partial page refreshes.

/** Return the first element under `root` that matches `selector`, or null. */
export const $ = (selector, root = document) => root.querySelector(selector);
/** Create a `tag` element, and assign `properties` to it. */
export const createElement = (tag, properties) =>
  Object.assign(document.createElement(tag), properties);
/** Return the display text for the class `name`. */
export const formatClassName = (name) => (name === "background" ? "not a defect" : name);

/** The input for the reviewer's name, whose value persists in local storage. */
export const reviewerInput = $("#reviewer-name");
reviewerInput.value = localStorage.getItem("millscan-name") ?? "";
reviewerInput.addEventListener("input", () =>
  localStorage.setItem("millscan-name", reviewerInput.value),
);
reviewerInput.addEventListener("keydown", (event) => event.key === "Enter" && reviewerInput.blur());

/** Return whether the reviewer has entered a name, and prompt for it if not. */
export function requireReviewerName() {
  if (reviewerInput.value.trim()) return true;
  showNotice("Enter your name first. It is stored with each label and decision.", true);
  reviewerInput.focus();
  return false;
}

let noticeTimer;
/** Replace the notice with `message`, or hide it if that is empty. It lasts 3 s unless `isError`. */
export function showNotice(message, isError = false) {
  Object.assign($("#notice"), {
    textContent: message,
    className: isError ? "error" : "",
    hidden: !message,
  });
  clearTimeout(noticeTimer);
  if (!isError) noticeTimer = setTimeout(() => showNotice("", true), 3000);
}

/** Show `message` as an error that stays until the user dismisses it. */
export function showPersistentError(message) {
  const paragraph = createElement("p", { textContent: message });
  paragraph.append(
    createElement("button", { textContent: "OK", onclick: () => paragraph.remove() }),
  );
  $("#errors").append(paragraph);
}

/** Call `fetch` with `url` and `options`, and abort it after 8 s. */
export const fetchWithTimeout = (url, options) =>
  fetch(url, { signal: AbortSignal.timeout(8000), ...options });

/**
 * Fetch the page again, and replace each `data-refresh` element that has changed.
 * @throws {Error} If the request fails or times out.
 */
export async function refreshFragments() {
  const response = await fetchWithTimeout(location.href);
  if (!response.ok) throw new Error(response.statusText);
  const newDocument = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const fragment of document.querySelectorAll("[data-refresh]")) {
    const newFragment = newDocument.getElementById(fragment.id);
    if (newFragment && newFragment.outerHTML !== fragment.outerHTML)
      fragment.replaceWith(newFragment);
  }
}

// After Back, browsers restore a form's edited values, which would not match the page's results.
addEventListener("pageshow", () =>
  setTimeout(() => document.querySelectorAll("form.filters").forEach((form) => form.reset())),
);
$("#print")?.addEventListener("click", () => print());

// Replace a source image that fails to load with the server's error and the stored thumbnail.
for (const image of document.querySelectorAll("img.source")) {
  const showFallback = async () => {
    const { error } = await fetchWithTimeout(image.src)
      .then((response) => response.json())
      .catch(() => ({ error: "The server is not responding." }));
    (image.closest(".scroll") ?? image).replaceWith(
      createElement("p", { className: "fault", textContent: error }),
    );
    $(".fallback")?.removeAttribute("hidden");
  };
  if (image.complete && !image.naturalWidth) showFallback();
  else image.addEventListener("error", showFallback);
}
