// The class toolbar and the keyboard shortcuts of the labeling pages.
import { $, createElement, formatClassName, requireReviewerName } from "./common.js";
import { addLabelListener, redoAction, undoAction } from "./labels.js";

const CLASS_SHORTCUTS = "0123456789qwetiopsdfhjklxcvbm";
let renderedJson = "";

function renderClasses(classCounts) {
  if (renderedJson === (renderedJson = JSON.stringify(classCounts))) return;
  $("#classes").replaceChildren(
    ...classCounts.map(([name, count], i) => {
      const button = createElement("button", { value: name });
      if (CLASS_SHORTCUTS[i])
        button.append(createElement("kbd", { textContent: CLASS_SHORTCUTS[i] }), " ");
      button.append(
        i ? name : "Not a defect",
        " ",
        createElement("small", { textContent: count || "" }),
      );
      return button;
    }),
  );
  const renameSelect = $("#rename select");
  const selectedName = renameSelect?.value;
  renameSelect?.replaceChildren(
    new Option("", ""),
    ...classCounts
      .slice(1)
      .map(([name]) => new Option(formatClassName(name), name, false, name === selectedName)),
  );
}

/**
 * Render the class buttons, and bind the toolbar and the keyboard shortcuts.
 * @param {object} options
 * @param {(label: ?string) => void} options.onLabel Receives a class name, null to confirm the
 *   prediction, or "" to clear the label.
 * @param {(ids: string[]) => void} [options.onUndo] Receives the IDs of the affected detections.
 * @param {(ids: string[]) => void} [options.onRedo] Receives the IDs of the affected detections.
 * @param {Object<string, Function>} [options.shortcuts] The page's own handlers, by `event.key`.
 */
export function initClassToolbar({
  onLabel,
  onUndo = () => {},
  onRedo = () => {},
  shortcuts = {},
}) {
  renderClasses(JSON.parse($("#classes").dataset.classes));
  addLabelListener((result) => result && renderClasses(result.classes));
  const newClassInput = $("#new-class input");
  const applyLabel = (label) => requireReviewerName() && onLabel(label);
  const handlers = {
    n: () => newClassInput.focus(),
    y: () => $("#confirm") && applyLabel(null),
    Delete: () => $("#clear") && applyLabel(""),
    u: () => onUndo(undoAction()),
    U: () => onRedo(redoAction()),
    ...shortcuts,
  };
  const keyByButtonId = { confirm: "y", clear: "Delete", undo: "u", redo: "U" };
  $("#toolbar").addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (!button || event.detail > 1) return; // ignore the second click of a double click
    if (button.value) applyLabel(button.value);
    else handlers[keyByButtonId[button.id] ?? button.dataset.key]?.(event);
  });
  $("#new-class").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!newClassInput.value.trim() || !requireReviewerName()) return;
    onLabel(newClassInput.value.trim());
    newClassInput.value = "";
    if (document.activeElement === newClassInput) newClassInput.blur();
  });
  document.addEventListener("keydown", (event) => {
    const { target } = event;
    if (target.matches("input:not([type=checkbox]), select"))
      return event.key === "Escape" && target.blur();
    if (
      event.altKey ||
      (target.matches("button, a, summary, input") && [" ", "Enter"].includes(event.key))
    )
      return;
    // Only Shift sets the case, so that Caps Lock does not turn an undo into a redo.
    const key = /^[a-z]$/i.test(event.key)
      ? event.key[event.shiftKey ? "toUpperCase" : "toLowerCase"]()
      : event.key;
    const button = key.length === 1 && $("#classes").children[CLASS_SHORTCUTS.indexOf(key)];
    const controlHandlers = { z: handlers.u, Z: handlers.U, y: handlers.U };
    const handler =
      event.ctrlKey || event.metaKey
        ? controlHandlers[key]
        : button
          ? () => applyLabel(button.value)
          : handlers[key];
    if (!handler) return;
    event.preventDefault();
    if (!event.repeat || key.startsWith("Arrow")) handler(event);
  });
}
