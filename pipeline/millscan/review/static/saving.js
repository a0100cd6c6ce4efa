// A queue that sends mutations to the server in order, and retries each until it gets a response.
import { $, fetchWithTimeout, reviewerInput, showPersistentError } from "./common.js";

let queue = Promise.resolve();
let pendingCount = 0;
let retryReason = "";

function renderUnsavedWarning() {
  const textContent = `${pendingCount} ${pendingCount === 1 ? "change is" : "changes are"} not saved yet. ${retryReason} Keep this page open.`;
  Object.assign($("#unsaved"), { textContent, hidden: !(pendingCount && retryReason) });
}

/** POST `body` as JSON to `endpoint` under `api/` once, and resolve to the Response. */
export const postJson = (endpoint, body) =>
  fetchWithTimeout(`api/${endpoint}`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });

// Retries every second after a network error, a 5xx or a 401. Any other error status is final.
async function postWithRetries(endpoint, body) {
  for (;;) {
    try {
      const response = await postJson(endpoint, body);
      const result = await response.json();
      if (response.ok) return result;
      if (response.status < 500 && response.status !== 401)
        return showPersistentError(`Not saved. ${result.error}`);
      retryReason = response.status === 401 ? "Sign in again in another tab." : result.error;
    } catch {
      retryReason = "The server is not responding.";
    }
    renderUnsavedWarning();
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

/**
 * Send a mutation with the reviewer's name, after all earlier mutations have completed.
 * @param {string} endpoint The path under `api/`.
 * @param {() => ?object|Promise<?object>} buildBody Called when the mutation reaches the front of the
 *   queue. A falsy body skips the request.
 * @returns {Promise<?object>} The server's JSON response. It is falsy if rejected or skipped.
 */
export function enqueueMutation(endpoint, buildBody) {
  pendingCount += 1;
  renderUnsavedWarning();
  const reviewerName = reviewerInput.value;
  queue = queue.then(async () => {
    const body = await buildBody();
    const result = body && (await postWithRetries(endpoint, { who: reviewerName, ...body }));
    pendingCount -= 1;
    retryReason = "";
    renderUnsavedWarning();
    return result;
  });
  return queue;
}

/** Return a promise that resolves when all mutations queued so far have completed. */
export const waitUntilSaved = () => queue;
/** Return whether any mutation is queued or in flight. */
export const isSaving = () => pendingCount > 0;
addEventListener("beforeunload", (event) => pendingCount && event.preventDefault());
