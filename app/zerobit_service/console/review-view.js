// Review view: queues of items to label.

import { fetchItemsById, getJson, requestJson } from "./api.js";
import { AsyncRegion, waitForPendingLoads } from "./async-region.js";
import { renderCard, renderEmptyCatalog, renderGrid } from "./cards.js";
import { buildRouteHash, createElement, createEmptyState, createRouteLink, createSelect, setChildren } from "./dom.js";
import { createLearnButton } from "./jobs.js";
import { renderSelectableGrid } from "./selectable-grid.js";
import { findClassByName, navigateTo, setStateListener, state } from "./state.js";
import { createRandomId, formatCount, insertWordBreaks } from "./text.js";

const QUEUE_SIZE = 12;
const TOP_MATCH_COUNT = 6;
const MAX_LABEL_ISSUES = 48;
const REVIEWER_STORAGE_KEY = "zerobit-reviewer";

/** Each tab is a reviewer of its own, so the server gives concurrent ones different items. */
function getReviewerId() {
  if (!sessionStorage.getItem(REVIEWER_STORAGE_KEY)) sessionStorage.setItem(REVIEWER_STORAGE_KEY, createRandomId());
  return sessionStorage.getItem(REVIEWER_STORAGE_KEY);
}

async function fetchReviewItems(parameters, signal) {
  return (await getJson("review", { limit: QUEUE_SIZE, reviewer: getReviewerId(), ...parameters }, signal)).items;
}

/** Asking for more items than are pending would extend the audit. */
async function fetchAuditItems(_, signal) {
  const { audit } = await getJson("quality", { classes: "false" }, signal);
  if (!audit?.pending) return [];
  return (await requestJson("POST", "audit", { size: Math.min(QUEUE_SIZE, audit.pending) }, signal)).items;
}

async function fetchLabelIssues(_, signal) {
  const { items: issues } = await getJson("label-issues", { limit: MAX_LABEL_ISSUES }, signal);
  const suggestions = new Map(issues.map(({ id, suggested, class: doubted }) => [id, { suggested, doubted }]));
  const items = await fetchItemsById([...suggestions.keys()], signal);
  return items.map((item) => ({ ...item, ...suggestions.get(item.id) }));
}

// Each fetchItems(className, signal) resolves to the next items. Confirmed labels stay on a list that `isFixed`.
const QUEUES = {
  "": {
    label: "Most informative",
    title: "Is the prediction right?",
    note: "The queue holds hard cases, so it says nothing about accuracy. An audit measures that.",
    fetchItems: (className, signal) => fetchReviewItems({ class: className }, signal),
  },
  audit: {
    label: "The audit",
    title: "What is each item?",
    note: "Predictions are hidden, so that they cannot sway you. Decide every item: skipping widens the interval.",
    excludedKeys: ["y", "s", "n", "0", "m", "delete"],
    hidePredictions: true,
    fetchItems: fetchAuditItems,
  },
  unaccepted: {
    label: "Not accepted",
    title: "Is the prediction right?",
    note: "The policy does not accept these predictions. The most informative come first.",
    fetchItems: (_, signal) => fetchReviewItems({ filter: JSON.stringify({ $accepted: false }) }, signal),
  },
  issues: {
    label: "Probably wrong labels",
    title: "Is the label right?",
    note: "The other labels contradict these, the likeliest error first.",
    excludedKeys: ["n"],
    isFixed: true,
    fetchItems: fetchLabelIssues,
  },
};

async function renderTopMatches(className, signal) {
  const query = { class: className, k: TOP_MATCH_COUNT, filter: { $class: null } };
  const { hits } = await requestJson("POST", "search", query, signal);
  if (!hits.length) return null;
  const cells = hits.map((hit) => createElement("li", {}, renderCard(hit, true)));
  return [createElement("h2", {}, "Its best matches now"), renderGrid(cells)];
}

async function renderAuditProgress(signal) {
  const { audit } = await getJson("quality", { classes: "false" }, signal);
  return (
    audit && createElement("p.panel", {}, `${audit.pending} of the audit's ${formatCount(audit.size, "item")} left.`)
  );
}

export function renderReviewView(routeParameters) {
  const queueName = Object.hasOwn(QUEUES, routeParameters.queue) ? routeParameters.queue : "";
  const { title, note, excludedKeys, hidePredictions, isFixed, fetchItems } = QUEUES[queueName];
  const className = queueName ? undefined : routeParameters.class;
  const queueRegion = new AsyncRegion();
  const detailsRegion = new AsyncRegion();
  const statistics = createElement("div.stack");
  let lastRenderKey;

  const loadQueue = () =>
    queueRegion.loadContent(async (signal) => {
      if (!state.model.items) return renderEmptyCatalog();
      if (!state.classes.length) {
        return createEmptyState("There is no class yet", createRouteLink("describe", {}, "Describe one"));
      }
      const items = await fetchItems(className, signal);
      const onQueueEmpty = isFixed ? null : () => loadQueue() && waitForPendingLoads();
      const grid = renderSelectableGrid(items, {
        targetClassName: className,
        onQueueEmpty,
        excludedKeys,
        hidePredictions,
      });
      // An empty grid is kept, so that an undone item can return to it.
      const emptyState = createEmptyState(
        "Nothing is left to review",
        createRouteLink("quality", {}, "See the quality"),
      );
      return [grid, !items.length && emptyState];
    });

  function updateSidebar() {
    const reviewedClasses = className ? [findClassByName(className)].filter(Boolean) : state.classes;
    const confirmedCount = reviewedClasses.reduce((sum, { confirmed }) => sum + confirmed, 0);
    const itemCount = reviewedClasses.reduce((sum, { items }) => sum + items, 0);
    const renderKey = [confirmedCount, itemCount, state.labelChangeCount, state.model.learnt.version].join();
    if (renderKey === lastRenderKey) return;
    lastRenderKey = renderKey;
    const totalText = formatCount(itemCount, "item") + (className ? " confirmed or predicted as it" : "");
    const summary = `${confirmedCount.toLocaleString("en")} confirmed, of ${totalText}.`;
    setChildren(statistics, createElement("p", {}, summary), createElement("p.muted", {}, note));
    if (className) detailsRegion.loadContent((signal) => renderTopMatches(className, signal));
    if (queueName === "audit") detailsRegion.loadContent(renderAuditProgress);
  }

  setStateListener("view", updateSidebar);
  updateSidebar();
  const classOptions = [["", "All classes"], ...state.classes.map(({ name }) => [name, name])];
  const classSelect = createSelect("Class to review", classOptions, className, (selectedName) =>
    navigateTo(buildRouteHash("review", { class: selectedName })),
  );
  const queueOptions = Object.entries(QUEUES).map(([name, { label }]) => [name, label]);
  const queueSelect = createSelect("Queue", queueOptions, queueName, (queue) =>
    navigateTo(buildRouteHash("review", { queue })),
  );
  const controls = [
    createElement("h1", {}, "Review"),
    queueSelect,
    !queueName && classSelect,
    statistics,
    createLearnButton(),
  ];
  const queueTitle = className ? ["Is it ", insertWordBreaks(className), "?"] : title;
  return createElement(
    "div.split.review",
    {},
    createElement("div.stack.sidebar", {}, createElement("section.panel.stack", {}, controls), detailsRegion.element),
    createElement("section.stack.queue", {}, createElement("h2", {}, queueTitle), loadQueue()),
  );
}
