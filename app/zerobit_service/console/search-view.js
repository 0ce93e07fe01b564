// Search view: predicted classes and similar items for a text, image, vector, stored item or class.

import { buildClassPath, buildItemPath, getJson, requestJson } from "./api.js";
import { AsyncRegion, renderAsyncRegion } from "./async-region.js";
import {
  formatMetadataLines,
  GRID_ITEM_COUNT,
  renderEmptyCatalog,
  renderItemLabels,
  renderThumbnail,
} from "./cards.js";
import {
  buildRouteHash,
  createElement,
  createEmptyState,
  createField,
  createForm,
  createRouteLink,
  createSeenBadge,
  createSelect,
} from "./dom.js";
import { createActionHandler } from "./notices.js";
import { renderPredictions } from "./predictions.js";
import { renderSelectableGrid } from "./selectable-grid.js";
import { navigateTo, setStateListener, state } from "./state.js";
import { formatCount, insertWordBreaks } from "./text.js";
import { createDropZone, readFileAsBase64 } from "./uploads.js";

const MAX_UPLOADED_QUERIES = 20;

/** Parses a hexadecimal code, or a feature vector formatted as JSON, a CSV row or a NumPy repr, into a query. */
function parseVectorQuery(text, { bits, dims, digest }) {
  const [, code] = text.match(/^"?(?:0x)?([0-9a-f]{4,})"?$/i) ?? [];
  if (code?.length === bits / 4) return { code, model: digest };
  if (code && dims > 1) throw new Error(`A code has ${bits / 4} hex digits, and this has ${code.length}.`);
  const tokens = text
    .replace(/^\w+\(|,\s*dtype=[\w.]+/g, "")
    .split(/[\s,;[\]()]+/)
    .filter(Boolean);
  const invalidIndex = tokens.findIndex((token) => !Number.isFinite(Number(token)));
  if (invalidIndex >= 0) {
    throw new Error(`Value ${invalidIndex + 1} is not a number: “${tokens[invalidIndex].slice(0, 30)}”.`);
  }
  if (tokens.length !== dims) throw new Error(`Expected ${dims} numbers, got ${tokens.length}.`);
  return { features: tokens.map(Number) };
}

/** Stores `query` in memory and navigates to a URL with its id, so that browser history can return to it. */
function searchByUpload(query, label) {
  const { uploadedQueries } = state;
  const uploadId = Date.now().toString(36);
  uploadedQueries.set(uploadId, { query, label });
  if (uploadedQueries.size > MAX_UPLOADED_QUERIES) {
    const [oldestId] = uploadedQueries.keys();
    uploadedQueries.delete(oldestId);
  }
  navigateTo(buildRouteHash("search", { upload: uploadId }));
}

function createVectorForm(model) {
  const input = createField("textarea.code", "Vector", {
    rows: 3,
    required: true,
    spellcheck: false,
    placeholder: `${model.dims} numbers, or a hex code`,
  });
  const handleSubmit = createActionHandler(() =>
    searchByUpload(parseVectorQuery(input.value.trim(), model), "A pasted vector"),
  );
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    handleSubmit();
  };
  return createForm(".stack", handleSubmit, input, createElement("button.primary", {}, "Search"));
}

function createTextForm(initialText) {
  const input = createField("input", "Words", { required: true, placeholder: "Search by words", value: initialText });
  const handleSubmit = () => navigateTo(buildRouteHash("search", { text: input.value }));
  return createForm(".row", handleSubmit, input, createElement("button.primary", {}, "Search"));
}

function createQueryControls(routeParameters) {
  const { model } = state;
  const vectorForm = createVectorForm(model);
  if (!model.pictures && !model.words) return vectorForm;
  const searchByImage = async ([file]) => searchByUpload({ image: await readFileAsBase64(file) }, file.name);
  return [
    model.words && createTextForm(routeParameters.text ?? ""),
    model.pictures && createDropZone("Drop an image", searchByImage, { multiple: false }),
    createElement("details", {}, createElement("summary", {}, "Paste a vector"), vectorForm),
  ];
}

async function renderItemSummary(id, signal) {
  const item = await getJson(buildItemPath(id), {}, signal);
  const details = createElement(
    "div",
    {},
    createElement("strong", {}, insertWordBreaks(id)),
    item.text && createElement("span.full-text", { tabIndex: 0 }, item.text),
    renderItemLabels(item),
    formatMetadataLines(item).map((line) => createElement("span.muted", {}, line)),
    createElement("code", {}, item.code),
    createRouteLink("history", { item: id }, "Its history"),
  );
  return createElement("div.query-summary", {}, state.model.pictures && renderThumbnail(id), details);
}

async function renderClassSummary(name, signal) {
  const { seen: isSeen, text, examples: exampleCount } = await getJson(buildClassPath(name), {}, signal);
  const details = createElement(
    "div",
    {},
    createElement("strong", {}, insertWordBreaks(name), " ", createSeenBadge(isSeen)),
    text && createElement("span", {}, text),
    exampleCount > 0 && createElement("span.muted", {}, formatCount(exampleCount, "example")),
    createRouteLink("review", { class: name }, "Review it"),
    createRouteLink("history", { class: name }, "Its history"),
    createRouteLink("describe", { edit: name }, "Edit it"),
    createRouteLink("describe", { like: name }, "Start a new class from this one"),
  );
  return createElement("div.query-summary", {}, details);
}

function renderUploadSummary({ query, label }) {
  const image = query.image && createElement("img", { src: `data:image;base64,${query.image}`, alt: "" });
  const thumbnail = image && createElement("span.thumbnail", {}, image);
  if (image) image.onerror = () => thumbnail.remove();
  return createElement("div.query-summary", {}, thumbnail, createElement("strong", {}, label));
}

/** Returns a region that is loaded again whenever this page has changed labels. */
function renderLiveRegion(listenerKey, renderContent) {
  const region = new AsyncRegion();
  let shownChangeCount = state.labelChangeCount;
  setStateListener(listenerKey, () => {
    if (region.element.isConnected && shownChangeCount !== state.labelChangeCount) region.loadContent(renderContent);
    shownChangeCount = state.labelChangeCount;
  });
  return region.loadContent(renderContent);
}

function renderQuerySummary({ item: itemId, class: className }, upload) {
  if (itemId) return renderLiveRegion("summary", (signal) => renderItemSummary(itemId, signal));
  if (className) return renderAsyncRegion((signal) => renderClassSummary(className, signal));
  return upload && renderUploadSummary(upload);
}

function renderPredictionPanel(query, routeParameters) {
  const hasSeenClasses = state.classes.some(({ seen }) => seen);
  const hasUnseenClasses = state.classes.some(({ seen }) => !seen);
  const classSubsets = ["all", hasSeenClasses && "seen", hasUnseenClasses && "unseen"].filter(Boolean);
  const selectedSubset = classSubsets.includes(routeParameters.among) ? routeParameters.among : "all";
  const options = classSubsets.map((subset) => [subset, `${subset} classes`]);
  const handleChange = (subset) => navigateTo(buildRouteHash("search", { ...routeParameters, among: subset }));
  const subsetSelect =
    hasSeenClasses && hasUnseenClasses && createSelect("Choose among", options, selectedSubset, handleChange);
  return createElement(
    "section.panel.stack",
    {},
    createElement("div.row.space-between", {}, createElement("h2", {}, "Predicted"), subsetSelect),
    renderLiveRegion("predictions", (signal) => renderPredictions({ ...query, among: selectedSubset }, signal)),
  );
}

/** Renders the hits for `query`, or the first items if there is no query. */
async function renderResults(query, className, signal) {
  const response = query
    ? await requestJson("POST", "search", { ...query, k: GRID_ITEM_COUNT }, signal)
    : await getJson("items", { limit: GRID_ITEM_COUNT }, signal);
  const items = response.hits ?? response.items;
  if (items.length) return renderSelectableGrid(items, { targetClassName: className });
  return state.model.items ? createEmptyState("No item matches") : renderEmptyCatalog();
}

function renderResultsTitle(query, className) {
  if (className) return createElement("h2", {}, "Items that match ", insertWordBreaks(className));
  return createElement("h2", {}, query ? "Similar items" : "Or start from a stored item");
}

export function renderSearchView(routeParameters) {
  const upload = state.uploadedQueries.get(routeParameters.upload);
  const isUploadExpired = routeParameters.upload && !upload;
  const queryType = ["item", "class", "text"].find((key) => routeParameters[key]);
  const query = queryType ? { [queryType]: routeParameters[queryType] } : upload?.query;
  const isTextToImageQuery = queryType === "text" && state.model.pictures;
  const canClassify = query && state.classes.length > 0 && queryType !== "class" && !isTextToImageQuery;
  const results = renderAsyncRegion(async (signal) => {
    if (isUploadExpired) return createEmptyState("That upload is gone", "It is kept only until the page is reloaded.");
    return renderResults(query, routeParameters.class, signal);
  });
  const queryPanel = createElement(
    "section.panel.stack",
    {},
    createElement("h1", {}, "Search"),
    createQueryControls(routeParameters),
    renderQuerySummary(routeParameters, upload),
  );
  return createElement(
    "div.split",
    {},
    createElement("div.stack", {}, queryPanel, canClassify && renderPredictionPanel(query, routeParameters)),
    createElement("section.stack.results", {}, renderResultsTitle(query, routeParameters.class), results),
  );
}
