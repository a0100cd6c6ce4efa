// The label state of a page's detections, with undo and redo. The server is authoritative, and
// pending changes are displayed optimistically on top of its labels.
import {
  formatClassName,
  requireReviewerName,
  reviewerInput,
  showNotice,
  showPersistentError,
} from "./common.js";
import { enqueueMutation, isSaving, postJson } from "./saving.js";

const savedLabels = new Map();
const pendingChanges = [];
const undoStack = [];
const redoStack = [];
const listeners = [];
let responseCount = 0;

/** Return the reviewer label of the detection `id`, including pending changes, or "" for none. */
export const getLabel = (id) =>
  pendingChanges.findLast((labels) => id in labels)?.[id] ?? savedLabels.get(id) ?? "";
/** Return whether the detection `id` has a change that the server has not answered yet. */
export const hasPendingLabel = (id) => pendingChanges.some((labels) => id in labels);
/**
 * Call `listener` whenever a label may have changed.
 * @param {(result: object|undefined, remoteIds: string[]) => void} listener Receives the server's
 *   response, if there is one, and the IDs of the detections that another page changed.
 */
export const addLabelListener = (listener) => listeners.push(listener);
const notifyListeners = (result, remoteIds = []) =>
  listeners.forEach((listener) => listener(result, remoteIds));
const getLabels = (ids) => Object.fromEntries(ids.map((id) => [id, getLabel(id)]));
const formatLabelCount = (count) => `${count} ${count === 1 ? "label" : "labels"}`;

function applyResult(result, isLocal = true) {
  const changedEntries = Object.entries(result?.labels ?? {}).filter(
    ([id, label]) => savedLabels.has(id) && savedLabels.get(id) !== label,
  );
  for (const [id, label] of changedEntries) savedLabels.set(id, label);
  notifyListeners(result, isLocal ? [] : changedEntries.map(([id]) => id));
}

async function submitChange(labels, endpoint, buildBody, noticeVerb) {
  for (const id in labels) if (!savedLabels.has(id)) savedLabels.set(id, "");
  pendingChanges.push(labels);
  notifyListeners();
  const result = await enqueueMutation(endpoint, buildBody);
  pendingChanges.splice(pendingChanges.indexOf(labels), 1);
  responseCount += 1;
  applyResult(result);
  if (!result) return;
  const conflicts = Object.entries(result.taken);
  if (conflicts.length) {
    const [id, reviewer] = conflicts[0];
    showPersistentError(
      `${formatLabelCount(conflicts.length)} not changed, because ${reviewer} saved first: ${formatClassName(result.labels[id]) || "cleared"}.`,
    );
  }
  showNotice(
    `${noticeVerb} ${formatLabelCount(Object.keys(result.labels).length - conflicts.length)}.`,
  );
  return result;
}

/**
 * Submit a change to the server, and push it on the undo stack.
 * @param {Object<string, string>} labels The labels to display by ID until the server responds.
 * @param {string} endpoint The path under `api/`: "label", "draw" or "rename".
 * @param {object} body The request body, without the reviewer's name.
 * @param {boolean} [isRedo] Whether to preserve the redo stack.
 * @returns {Promise<object|undefined>} The server's response, or undefined if it rejected the change.
 */
export function performAction(labels, endpoint, body, isRedo = false) {
  if (!isRedo) redoStack.length = 0;
  const action = {
    labels,
    previousLabels: getLabels(Object.keys(labels)),
    endpoint,
    body,
    who: reviewerInput.value,
  };
  undoStack.push(action);
  const buildBody = () => ({
    ...body,
    ...(endpoint === "label" && { expected: action.previousLabels }),
  });
  action.resultPromise = submitChange(labels, endpoint, buildBody, "Saved").then((result) => {
    action.id = result?.action;
    if (!action.id && undoStack.includes(action)) undoStack.splice(undoStack.indexOf(action), 1);
    return result;
  });
  return action.resultPromise;
}

/**
 * Assign one label to several detections, as one undoable action.
 * @param {{id: string, predictedLabel: string}[]} finds The `dataset` of each detection's element.
 * @param {?string} label A class name, null to confirm the predictions, or "" to clear the labels.
 * @returns {Promise<object|undefined>} The same as `performAction`.
 */
export const assignLabel = (finds, label) =>
  performAction(
    Object.fromEntries(finds.map(({ id, predictedLabel }) => [id, label ?? predictedLabel])),
    "label",
    {
      ids: finds.map(({ id }) => id),
      label,
    },
  );

/** Undo this page's latest action, and return the IDs of the affected detections. */
export function undoAction() {
  if (!requireReviewerName()) return [];
  const action = undoStack.pop();
  if (!action) return (showNotice("There is nothing to undo on this page."), []);
  redoStack.push(action);
  submitChange(
    action.previousLabels,
    "undo",
    async () => (await action.resultPromise, action.id && { action: action.id, who: action.who }),
    "Undid",
  );
  return Object.keys(action.labels);
}

/** Redo the most recently undone action, and return the IDs of the affected detections. */
export function redoAction() {
  if (!requireReviewerName()) return [];
  const action = redoStack.pop();
  if (!action) return (showNotice("There is nothing to redo."), []);
  const ids = Object.keys(action.labels);
  if (action.endpoint === "draw")
    performAction(action.labels, "label", { ids, label: action.body.label }, true);
  else performAction(action.labels, action.endpoint, action.body, true);
  return ids;
}

// Fetches the labels that other pages have changed. A response that overlaps a save is discarded.
async function pollLabels() {
  const initialResponseCount = responseCount;
  if (isSaving() || document.hidden) return;
  const result = await postJson("look", { ids: [...savedLabels.keys()].slice(0, 5000) })
    .then((response) => response.ok && response.json())
    .catch(() => false);
  if (result && !isSaving() && initialResponseCount === responseCount) applyResult(result, false);
}

for (const { dataset } of document.querySelectorAll("[data-id]"))
  savedLabels.set(dataset.id, dataset.reviewerLabel);
setInterval(pollLabels, 2000);
for (const eventType of ["focus", "pageshow", "visibilitychange"])
  addEventListener(eventType, pollLabels);
