// Discover view: clusters of items that match no class, each with a form that registers it as a class.

import { catalogName, fetchItemsById, requestJson } from "./api.js";
import { renderAsyncRegion } from "./async-region.js";
import { formatAttributeLabel } from "./attribute-controls.js";
import { renderCard, renderEmptyCatalog, renderGrid } from "./cards.js";
import { createClass, showClassSavedNotice } from "./class-names.js";
import { promptForClass } from "./class-picker.js";
import { createButton, createElement, createEmptyState, createField, createForm, createRouteLink } from "./dom.js";
import { startDraft } from "./draft.js";
import { confirmItems } from "./labeling.js";
import { createActionHandler } from "./notices.js";
import { canAdminister, canLabel, navigateTo, refreshState, requestRender, state } from "./state.js";
import { formatCount, insertWordBreaks } from "./text.js";

const MAX_CLUSTERS = 10;
const MAX_CLUSTER_EXAMPLES = 8;
const MAX_CLUSTER_ATTRIBUTES = 4;
const MAX_DISMISSED_IDS = 2000;
const DISMISSED_STORAGE_KEY = `zerobit-dismissed:${catalogName ?? ""}`;

const loadDismissedIds = () => JSON.parse(localStorage.getItem(DISMISSED_STORAGE_KEY)) ?? [];

function dismissCluster({ ids }) {
  localStorage.setItem(
    DISMISSED_STORAGE_KEY,
    JSON.stringify([...ids, ...loadDismissedIds()].slice(0, MAX_DISMISSED_IDS)),
  );
}

/** Clusters vary between runs, so one counts as dismissed if most of its displayed items were in a dismissed one. */
function isDismissed({ ids }) {
  const displayedIds = ids.slice(0, MAX_CLUSTER_EXAMPLES);
  return 2 * new Set(displayedIds).intersection(new Set(loadDismissedIds())).size > displayedIds.length;
}

function showDismissedClusters() {
  localStorage.removeItem(DISMISSED_STORAGE_KEY);
  requestRender();
}

function formatClusterSummary({ nearest: [nearestClass], attributes }) {
  const topAttributeLabels = Object.entries(attributes)
    .sort(([, a], [, b]) => b - a)
    .slice(0, MAX_CLUSTER_ATTRIBUTES)
    .filter(([, value]) => value >= 0.5)
    .map(([name]) => formatAttributeLabel(name));
  return [nearestClass && `Nearest to ${nearestClass.class}`, topAttributeLabels.join(", ")]
    .filter(Boolean)
    .join(" · ");
}

/** The displayed items that remain checked become the examples of the new class. */
async function renderCluster(cluster, signal) {
  const items = await fetchItemsById(cluster.ids.slice(0, MAX_CLUSTER_EXAMPLES), signal);
  const checkboxes = items.map(({ id }) =>
    createElement("input.item-checkbox", { type: "checkbox", checked: true, "aria-label": `Example ${id}` }),
  );
  const cells = items.map((item, index) => createElement("li", {}, checkboxes[index], renderCard(item)));
  function getCheckedItems() {
    const checkedItems = items.filter((_, index) => checkboxes[index].checked);
    if (!checkedItems.length) throw new Error("Tick at least one item.");
    return checkedItems;
  }
  const getCheckedIds = () => getCheckedItems().map(({ id }) => id);
  const nameInput = createField("input", "Name this group", { required: true });

  const handleSave = createActionHandler(async () => {
    const savedClass = await createClass(nameInput.value, { items: getCheckedIds() });
    if (!savedClass) return;
    await refreshState();
    showClassSavedNotice(savedClass);
    const classLink = createRouteLink("search", { class: savedClass.name }, insertWordBreaks(savedClass.name));
    form.replaceWith(createElement("p", {}, "✓ Named ", classLink));
  });
  const handlePreview = createActionHandler(async () => {
    const isStarted = await startDraft({ name: nameInput.value, exampleIds: getCheckedIds(), hasUnsavedChanges: true });
    if (isStarted) navigateTo("#describe");
  });
  const handleAdd = createActionHandler(async () => {
    const checkedItems = getCheckedItems();
    const name = await promptForClass(`Confirm ${formatCount(checkedItems.length, "item")} as`, "Confirm");
    if (name) confirmItems(checkedItems, name);
  });
  const handleDismiss = () => {
    dismissCluster(cluster);
    const element = form.closest(".cluster");
    (element.nextSibling ?? element.previousSibling)?.querySelector("button")?.focus();
    element.remove();
  };
  const form = createForm(
    ".row.wrap",
    handleSave,
    canAdminister() && [
      nameInput,
      createElement("button.primary", {}, "Save class"),
      createButton("", "Preview", handlePreview),
    ],
    canLabel() && state.classes.length > 0 && createButton("", "Add to a class", handleAdd),
    createButton(".subtle", "Dismiss group", handleDismiss),
  );
  const title = createElement(
    "div",
    {},
    createElement("h2", {}, formatCount(cluster.size, "item")),
    createElement("p.muted", {}, formatClusterSummary(cluster)),
  );
  const header = createElement("div.row.space-between.wrap", {}, title, form);
  return createElement("li.panel.stack.cluster", {}, header, renderGrid(cells));
}

async function renderClusterList(signal) {
  if (!state.model.items) return renderEmptyCatalog();
  const { groups } = await requestJson("POST", "discover", { limit: 2 * MAX_CLUSTERS }, signal);
  const dismissedCount = groups.filter(isDismissed).length;
  const clusters = groups.filter((cluster) => !isDismissed(cluster)).slice(0, MAX_CLUSTERS);
  const showButton = createButton(".subtle", `Show ${dismissedCount} dismissed`, showDismissedClusters);
  return [
    clusters.length
      ? createElement("ul.stack", {}, await Promise.all(clusters.map((cluster) => renderCluster(cluster, signal))))
      : createEmptyState("No new group", "The classes cover every other group that is large enough to notice."),
    dismissedCount > 0 && createElement("div", {}, showButton),
  ];
}

export function renderDiscoverView() {
  const introduction =
    "Groups that no class covers, likeliest first. " +
    "Look before you name one: it may be one form of a class that you have.";
  return createElement(
    "div.stack",
    {},
    createElement("h1", {}, "Discover"),
    createElement("p.muted", {}, introduction),
    renderAsyncRegion(renderClusterList),
  );
}
