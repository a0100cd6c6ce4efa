// The labeling grid: selecting and labeling many detections at once.
import { initClassToolbar } from "./classes.js";
import { $, formatClassName, requireReviewerName, showNotice } from "./common.js";
import {
  addLabelListener,
  assignLabel,
  getLabel,
  hasPendingLabel,
  performAction,
} from "./labels.js";
import { waitUntilSaved } from "./saving.js";

const cards = [...document.querySelectorAll(".grid figure")];
const showsLabeled = $(".grid").dataset.show === "labelled";
let cursorIndex = 0;
let anchorIndex = 0;

const isSelected = (card) => card.ariaSelected === "true";
// A detection whose label has changed since the page loaded is relabeled only if explicitly selected.
const isUnchanged = (card) => getLabel(card.dataset.id) === card.dataset.reviewerLabel;
const selectCards = (predicate) =>
  cards.forEach((card, i) => (card.ariaSelected = predicate(card, i)));
const toggleCursorCard = () => selectCards((card, i) => isSelected(card) !== (i === cursorIndex));
const countColumns = () => cards.filter((card) => card.offsetTop === cards[0].offsetTop).length;
const openCursorCard = () => cards.length && window.open(cards[cursorIndex].dataset.url);
const findCardIndex = (ids) => cards.findIndex((card) => ids.includes(card.dataset.id));
let isCursorExplicit = false; // whether the user moved the cursor, as opposed to `advanceCursor`

function moveCursor(index, { extend = false, explicit = true, focus = true } = {}) {
  cursorIndex = Math.max(0, Math.min(index, cards.length - 1));
  isCursorExplicit = explicit;
  if (extend)
    selectCards(
      (_, i) => i >= Math.min(anchorIndex, cursorIndex) && i <= Math.max(anchorIndex, cursorIndex),
    );
  else anchorIndex = cursorIndex;
  if (focus) cards[cursorIndex]?.focus();
}

// The cursor advances before the server responds, so each rapid keystroke labels the next detection.
function advanceCursor(fromIndex, focus = true) {
  const nextIndex = cards.findIndex((card, i) => i > fromIndex && isUnchanged(card));
  moveCursor(nextIndex < 0 ? fromIndex : nextIndex, { explicit: false, focus });
}

async function labelSelection(label) {
  const selectedCards = cards.filter(isSelected);
  const targetCards = selectedCards.length
    ? selectedCards
    : cards
        .slice(cursorIndex, cursorIndex + 1)
        .filter((card) => isCursorExplicit || isUnchanged(card));
  if (!targetCards.length)
    return showNotice(
      cards.length
        ? "This detection is already labelled. Move to another, or load the next batch."
        : "There are no detections to label.",
      true,
    );
  selectCards(() => false);
  const resultPromise = assignLabel(
    targetCards.map((card) => card.dataset),
    label,
  );
  advanceCursor(cards.indexOf(targetCards[0]));
  const hasFailed = !(await resultPromise);
  for (const card of targetCards) card.classList.toggle("failed", hasFailed);
}

async function loadNextBatch() {
  await waitUntilSaved();
  if (showsLabeled || !$("#next")) location.reload();
  else $("#next").click();
}

addLabelListener((_, remoteIds) => {
  // Deselect the detections that another page has labeled since they were selected.
  const conflictingCards = cards.filter(
    (card) => isSelected(card) && remoteIds.includes(card.dataset.id),
  );
  selectCards((card) => isSelected(card) && !conflictingCards.includes(card));
  if (conflictingCards.length)
    showNotice(
      `${conflictingCards.length} of the selected detections have just been labelled elsewhere.`,
    );
  if (remoteIds.includes(cards[cursorIndex]?.dataset.id))
    advanceCursor(cursorIndex, !document.activeElement.matches("input, select"));
  for (const card of cards) {
    $(".reviewer-label", card).textContent = formatClassName(getLabel(card.dataset.id));
    card.classList.toggle("pending", hasPendingLabel(card.dataset.id));
  }
});
cards.forEach((card, i) => {
  card.addEventListener("click", (event) => {
    moveCursor(i, { extend: event.shiftKey });
    if (!event.shiftKey) toggleCursorCard();
  });
  card.addEventListener("dblclick", openCursorCard);
});
$("#rename").addEventListener("submit", (event) => {
  event.preventDefault();
  const { old: classSelect, new: nameInput } = event.target.elements;
  const isRemoval = event.submitter.value === "remove";
  if (!classSelect.value || !requireReviewerName() || !(isRemoval || nameInput.value.trim()))
    return nameInput.focus();
  if (isRemoval && !confirm(`Remove the class ${classSelect.value}, and clear its labels?`)) return;
  const label = isRemoval ? "" : nameInput.value.trim();
  const classCards = cards.filter((card) => getLabel(card.dataset.id) === classSelect.value);
  performAction(Object.fromEntries(classCards.map((card) => [card.dataset.id, label])), "rename", {
    old: classSelect.value,
    new: label,
  });
  event.target.reset();
});
const createMoveHandler = (getStep) => (event) =>
  moveCursor(cursorIndex + getStep(), { extend: event.shiftKey });
initClassToolbar({
  onLabel: labelSelection,
  onUndo: (ids) =>
    findCardIndex(ids) >= 0 &&
    (selectCards((card) => ids.length > 1 && ids.includes(card.dataset.id)),
    moveCursor(findCardIndex(ids))),
  onRedo: (ids) =>
    findCardIndex(ids) >= 0 && (selectCards(() => false), advanceCursor(findCardIndex(ids))),
  shortcuts: {
    ArrowLeft: createMoveHandler(() => -1),
    ArrowRight: createMoveHandler(() => 1),
    ArrowUp: createMoveHandler(() => -countColumns()),
    ArrowDown: createMoveHandler(countColumns),
    " ": toggleCursorCard,
    g: () =>
      selectCards(
        (card) =>
          isSelected(card) ||
          (isUnchanged(card) && card.dataset.cluster === cards[cursorIndex].dataset.cluster),
      ),
    a: () => selectCards(isUnchanged),
    Escape: () => selectCards(() => false),
    Enter: openCursorCard,
    r: loadNextBatch,
  },
});
history.scrollRestoration = "manual";
moveCursor(0, { explicit: false });
