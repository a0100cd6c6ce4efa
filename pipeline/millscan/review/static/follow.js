// Polls the server to keep a page current during a run, and marks the page when it is stale.
import { $, fetchWithTimeout, refreshFragments, showNotice } from "./common.js";

const STALE_AFTER_S = 6;
let displayedVersion = $("main").dataset.version;
let lastUpdateMs = Date.now();

async function pollVersion() {
  try {
    const { version, error } = await (await fetchWithTimeout("api/version")).json();
    if (!error && (version !== displayedVersion || $("[data-always-refresh]")))
      await refreshFragments();
    if (!error) [displayedVersion, lastUpdateMs] = [version, Date.now()];
    showNotice(error ?? "", true);
  } catch {
    showNotice("The server is not responding, so this page may be out of date.", true);
  }
  setTimeout(pollVersion, 2000);
}

function renderAge() {
  const ageS = Math.round((Date.now() - lastUpdateMs) / 1000);
  document.body.classList.toggle("outdated", ageS > STALE_AFTER_S);
  if ($("#age"))
    Object.assign($("#age"), {
      textContent: `updated ${ageS} s ago`,
      className: ageS > STALE_AFTER_S ? "error" : "",
    });
}

setTimeout(pollVersion, 2000);
setInterval(renderAge, 1000);
renderAge();
