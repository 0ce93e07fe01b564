// Entry point: routes by URL hash, renders the header, and polls the server for changes.

import { catalogName, clearThumbnailCache, getJson, hasApiKey, isWorkspace, pollJson, promptForApiKey } from "./api.js";
import { abortPendingLoads, waitForPendingLoads } from "./async-region.js";
import { renderCatalogList } from "./catalog-list.js";
import { renderClassesView } from "./classes-view.js";
import { renderDescribeView } from "./describe-view.js";
import { renderDiscoverView } from "./discover-view.js";
import { createButton, createEmptyState, setChildren } from "./dom.js";
import { forgetFocus, rememberFocus, restoreFocus } from "./focus.js";
import { renderHistoryView } from "./history-view.js";
import { renderItemsView } from "./items-view.js";
import { getJobTitle } from "./jobs.js";
import { renderModelView } from "./model-view.js";
import { createActionHandler, dismissNotice, showNotice } from "./notices.js";
import { renderQualityView } from "./quality-view.js";
import { renderReviewView } from "./review-view.js";
import { renderSearchView } from "./search-view.js";
import { refreshState, requestRender, setStateListener, state, updateState } from "./state.js";
import { formatCount } from "./text.js";
import { updateTour } from "./tour.js";

const VIEW_RENDERERS = new Map([
  ["search", renderSearchView],
  ["items", renderItemsView],
  ["classes", renderClassesView],
  ["describe", renderDescribeView],
  ["review", renderReviewView],
  ["discover", renderDiscoverView],
  ["quality", renderQualityView],
  ["history", renderHistoryView],
  ["model", renderModelView],
]);
const POLL_INTERVAL_MS = 2000;
const ROLE_LABELS = { read: "Read-only key", label: "Labelling key" };

const mainElement = document.querySelector("main");
const countsLabel = document.querySelector("#counts");
const runningJobLink = document.querySelector("#running-job");
const apiKeyButton = document.querySelector("#change-key");
const roleBadge = document.querySelector("#key-role");
const tourElement = document.querySelector("#tour");

// Replaced by each call of renderRoute, so an earlier call detects by identity that it is stale.
let latestRender = { hash: null, modelDigest: null, isComplete: false };
let shownRoute = { viewName: null, hash: null };
let hasTypedText = false; // since the latest call of renderRoute, or since the form submission that caused it
let isSubmissionPending = false; // keys can arrive between a submission and its hashchange event

function highlightActiveTab(viewName) {
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#${viewName}` ? "page" : null;
    if (tab.ariaCurrent) document.title = `${tab.textContent} · zerobit`;
  }
}

async function renderRoute() {
  if (isWorkspace && !catalogName) {
    setChildren(mainElement, await renderCatalogList());
    return updateHeader();
  }
  const [requestedView, queryString] = location.hash.slice(1).split("?");
  const viewName = VIEW_RENDERERS.has(requestedView) ? requestedView : "search";
  highlightActiveTab(viewName);
  if (latestRender.isComplete) state.scrollOffsets.set(latestRender.hash, scrollY);
  const currentRender = { hash: location.hash, modelDigest: latestRender.modelDigest, isComplete: false };
  latestRender = currentRender;
  abortPendingLoads();
  setStateListener("view", () => {});

  // Within one view the old content stays usable until it is replaced, so that typing goes on in the focused field.
  const isSameView = viewName === shownRoute.viewName;
  mainElement.inert = !isSameView;
  hasTypedText &&= isSameView && isSubmissionPending;
  isSubmissionPending = false;
  const refreshError = await refreshState().catch((error) => error);
  if (currentRender !== latestRender) return;
  mainElement.inert = false;
  if (refreshError) {
    dismissNotice();
    const errorState = createEmptyState(refreshError.message, createButton("", "Try again", requestRender));
    errorState.role = "alert";
    setChildren(mainElement, errorState);
    return;
  }

  if (currentRender.modelDigest !== state.model.digest) updateState({ exclusiveGroups: null });
  currentRender.modelDigest = state.model.digest;
  clearThumbnailCache();
  const routeParameters = Object.fromEntries(new URLSearchParams(queryString));
  if (isSameView) rememberFocus({ keepText: hasTypedText, isSameContent: currentRender.hash === shownRoute.hash });
  else forgetFocus();
  setChildren(mainElement, VIEW_RENDERERS.get(viewName)(routeParameters));
  shownRoute = { viewName, hash: location.hash };
  scrollTo(0, 0);
  restoreFocus();
  if (document.activeElement === document.body) mainElement.focus({ preventScroll: true });

  // The scroll offset can be restored only after the content has loaded and the page has its full height.
  await waitForPendingLoads();
  if (currentRender !== latestRender) return;
  restoreFocus(true);
  const savedScrollOffset = state.scrollOffsets.get(currentRender.hash);
  if (savedScrollOffset && !scrollY) scrollTo(0, savedScrollOffset);
  currentRender.isComplete = true;
}

function updateHeader() {
  const { model, jobs } = state;
  const runningJob = jobs.find((job) => job.state === "running");
  countsLabel.textContent = model
    ? `${formatCount(model.items, "item")} · ${formatCount(model.classes, "class", "classes")}`
    : "";
  runningJobLink.hidden = !runningJob;
  runningJobLink.textContent = runningJob ? `${getJobTitle(runningJob)}…` : "";
  roleBadge.textContent = ROLE_LABELS[model?.role] ?? "";
  roleBadge.hidden = !roleBadge.textContent;
  apiKeyButton.hidden = !hasApiKey();
  updateTour(tourElement);
}

/** Renders the view again, unless that would discard text that the user has typed. */
async function handleModelSwap(model, jobs) {
  const message = "The model has been swapped, so predictions may have changed.";
  if (hasTypedText || document.querySelector("dialog")) {
    latestRender.modelDigest = model.digest;
    updateState({ jobs, model, exclusiveGroups: null, ...(await getJson("classes")) });
    return showNotice("warning", message, { label: "Show them", onClick: requestRender });
  }
  updateState({ jobs });
  await renderRoute();
  showNotice("warning", message);
}

async function pollServer() {
  if (latestRender.modelDigest && !document.hidden) {
    try {
      const [model, { jobs }] = await Promise.all([pollJson("model"), pollJson("jobs")]);
      const hasClassChanges =
        model.learnt.version !== state.model.learnt.version || model.classes !== state.model.classes;
      if (model.digest === latestRender.modelDigest) {
        updateState({ jobs, model, ...(hasClassChanges && (await getJson("classes"))) });
      } else {
        await handleModelSwap(model, jobs);
      }
    } catch {
      // Polling errors are ignored: the user's next request reports a persistent failure.
    }
  }
  setTimeout(pollServer, POLL_INTERVAL_MS);
}

document.querySelector("nav").hidden = isWorkspace && !catalogName;
Object.assign(document.querySelector("#current-catalog"), { hidden: !catalogName, textContent: catalogName });
setStateListener("header", updateHeader);
apiKeyButton.onclick = createActionHandler(async () => {
  const isKeyAccepted = await promptForApiKey("Enter the key to use from now on.");
  if (isKeyAccepted) await renderRoute(); // The new key may have another role, and other catalogs.
});
mainElement.addEventListener("input", (event) => (hasTypedText ||= event instanceof InputEvent));
mainElement.addEventListener("submit", () => ([hasTypedText, isSubmissionPending] = [false, true]), { capture: true });
history.scrollRestoration = "manual";
addEventListener("hashchange", () => {
  const hasErrorNotice = document.querySelector("#notices [role=alert]") !== null;
  if (hasErrorNotice) dismissNotice();
  renderRoute();
});
addEventListener("renderrequest", renderRoute);
renderRoute().then(pollServer);
