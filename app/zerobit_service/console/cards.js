// Item cards and their grid. Each card links to a search with its item as the query.

import { fetchThumbnailUrl } from "./api.js";
import { buildRouteHash, createElement, createEmptyState, createRouteLink } from "./dom.js";
import { showChoiceDialog } from "./notices.js";
import { state } from "./state.js";
import { formatCount, formatPercent, insertWordBreaks } from "./text.js";

export const GRID_ITEM_COUNT = 24;

export function renderThumbnail(id) {
  const container = createElement("span.thumbnail");
  fetchThumbnailUrl(id).then((url) => {
    container.append(url ? createElement("img", { src: url, alt: "" }) : createElement("span.muted", {}, "No image"));
  });
  return container;
}

export const formatMetadataValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export const formatMetadataLines = ({ metadata }) =>
  Object.entries(metadata).map(([key, value]) => `${key}: ${formatMetadataValue(value)}`);

/** Renders the item's confirmed class if it has one, and otherwise its prediction and rejected classes. */
export function renderItemLabels({ class: className, classes, predicted: prediction, not: rejectedClasses, none }) {
  const confirmedClass = className ?? classes?.join(", ");
  if (none) return createElement("span.confirmed", { title: "Confirmed" }, "✓ No class");
  if (confirmedClass)
    return createElement("span.confirmed", { title: "Confirmed" }, "✓ ", insertWordBreaks(confirmedClass));
  return [
    prediction &&
      createElement(
        "span.predicted",
        { title: "Predicted" },
        insertWordBreaks(prediction.labels ? prediction.labels.join(", ") || "No class" : prediction.class),
        !prediction.labels && ` ${formatPercent(prediction.probability)}`,
      ),
    rejectedClasses && createElement("span.rejected", {}, "not ", insertWordBreaks(rejectedClasses.join(", "))),
  ];
}

function formatSuggestion({ suggested, doubted }) {
  if (!state.model.multi_label) return suggested ?? "no class";
  return suggested === null ? `not ${doubted}` : `also ${suggested}`;
}

function formatHitScore({ score, distance }, isClassQuery) {
  if (score === null) return `${formatCount(distance, "bit")} off`;
  return isClassQuery ? `${formatPercent(score)} likely` : `score ${score?.toFixed(2)}`;
}

/** If `isClassQuery`, `item.score` is the probability that the item belongs to the queried class. */
export function renderCard(item, isClassQuery = false) {
  const isImageModel = state.model.pictures;
  const isSearchHit = "distance" in item;
  const metadataLines = formatMetadataLines(item);
  const tooltip = [item.id, item.text, ...metadataLines].filter(Boolean).join("\n");
  const visibleLines = isImageModel
    ? Object.values(item.metadata).slice(0, 1).map(formatMetadataValue)
    : metadataLines.slice(0, 3);
  return createElement(
    "a.card",
    { href: buildRouteHash("search", { item: item.id }), title: tooltip },
    isImageModel && renderThumbnail(item.id),
    item.text && createElement("span.text", {}, item.text),
    !isImageModel && !item.text && createElement("strong", {}, insertWordBreaks(item.id)),
    renderItemLabels(item),
    item.suggested !== undefined && createElement("span.suggested", {}, "perhaps ", formatSuggestion(item)),
    item.predicted?.accepted && createElement("span.muted", {}, "accepted"),
    isImageModel && createElement("span.id", {}, insertWordBreaks(item.id)),
    visibleLines.map((line) => createElement("span.line.muted", {}, line)),
    isSearchHit && createElement("span.hit-score", {}, formatHitScore(item, isClassQuery)),
  );
}

/** Shows all of the item's text and metadata, which a card truncates. */
export function showItemDialog(item) {
  const historyLink = createRouteLink("history", { item: item.id }, "Its history");
  historyLink.onclick = () => historyLink.closest("dialog").close();
  const content = createElement(
    "div.stack.item-details",
    { tabIndex: 0 },
    state.model.pictures && renderThumbnail(item.id),
    item.text && createElement("p", {}, item.text),
    renderItemLabels(item),
    formatMetadataLines(item).map((line) => createElement("span.muted", {}, line)),
  );
  return showChoiceDialog(item.id, {}, content, historyLink);
}

export const renderGrid = (cells) => createElement(state.model.texts ? "ul.grid.texts" : "ul.grid", {}, cells);

export function renderEmptyCatalog() {
  const instruction = [createRouteLink("items", {}, "Add some"), ", or use "];
  return createEmptyState("No items yet", instruction, createElement("code", {}, "zerobit import"), ".");
}
