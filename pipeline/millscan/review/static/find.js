// The detection page: labeling a single detection.
import { initClassToolbar } from "./classes.js";
import { $, formatClassName, refreshFragments } from "./common.js";
import { addLabelListener, assignLabel, getLabel } from "./labels.js";

const find = $("#find").dataset;
let savedLabel = find.reviewerLabel;

addLabelListener((result) => {
  const label = getLabel(find.id);
  $("#title").textContent = formatClassName(label || find.predictedLabel) || "This box was removed";
  if (result && savedLabel !== (savedLabel = result.labels[find.id] ?? savedLabel))
    refreshFragments().catch(() => {});
});
initClassToolbar({ onLabel: (label) => assignLabel([find], label) });
