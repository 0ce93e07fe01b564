// Items view: a paginated list filtered by class, label status, metadata or id, with labeling and upload controls.

import { fetchItemsById, getJson } from "./api.js";
import { AsyncRegion, renderAsyncRegion } from "./async-region.js";
import { formatMetadataValue, GRID_ITEM_COUNT, renderEmptyCatalog } from "./cards.js";
import {
  buildRouteHash,
  createAutocomplete,
  createElement,
  createEmptyState,
  createField,
  createForm,
  createRouteLink,
  createSelect,
  setChildren,
} from "./dom.js";
import { renderSelectableGrid } from "./selectable-grid.js";
import { canAdminister, navigateTo, setStateListener, state } from "./state.js";
import { createDownloadButton } from "./table-import.js";
import { formatCount, insertWordBreaks, isPrefixMatch } from "./text.js";
import { createTableDropZone, createUploadControl } from "./uploads.js";

const PAGE_SIZE = 2 * GRID_ITEM_COUNT;
const METADATA_SAMPLE_SIZE = 300;
const MAX_LISTED_CLASSES = 200;
const NARROW_LAYOUT_MAX_WIDTH_PX = 800; // Must match the media queries in the stylesheets.
const FIRST_PAGE_MARKER = "start"; // Represents the first page, which has no cursor, in the `earlier` parameter.
const STATUS_OPTIONS = [
  ["", "Confirmed or not"],
  ["open", "Not confirmed"],
  ["confirmed", "Confirmed"],
  ["none", "Confirmed as no class"],
  ["novel", "Like no class"],
];

/** Returns the metadata values that `text` can denote: the string, and the number or boolean that it parses as. */
function parseCandidateValues(text) {
  const values = [text];
  if (Number.isFinite(Number(text))) values.push(Number(text));
  if (text === "true" || text === "false") values.push(text === "true");
  return values;
}

/** Returns the parts between separators, so that "Blue Jay" finds "Blue_Jay". */
const splitIdQuery = (query = "") => query.match(/[^\s_/\\-]+/g) ?? [query].filter(Boolean);

/** Converts the route parameters to the API's JSON filter, or null if there is no condition. */
function buildItemFilter({ class: className, status, id, field, value }) {
  const conditions = [
    className && (status === "confirmed" ? { $class: className } : { $label: className }),
    status === "open" && { $class: null, $none: false },
    status === "confirmed" && { $class: { $exists: true } },
    status === "none" && { $none: true },
    status === "novel" && { $novelty: { $gt: 0.5 }, $class: null, $none: false },
    ...splitIdQuery(id).map((part) => ({ $id: { $contains: part } })),
    field && { [field]: value ? { $in: parseCandidateValues(value) } : { $exists: true } },
  ].filter(Boolean);
  return conditions.length ? JSON.stringify({ $and: conditions }) : null;
}

/** Returns the hash of the first page, with `changes` applied to the filter parameters. */
const buildFilterHash = (routeParameters, changes = {}) =>
  buildRouteHash("items", { ...routeParameters, cursor: "", earlier: "", ...changes });

const applyFilter = (routeParameters, changes) => navigateTo(buildFilterHash(routeParameters, changes));

function renderClassFilter(routeParameters) {
  const countField = routeParameters.status === "confirmed" ? "confirmed" : "items";
  const list = createElement("ul.class-counts");
  const filterInput = createField("input", "Find a class", { type: "search", oninput: updateList });
  let lastRenderKey;

  function renderClassLink(className, label, itemCount) {
    const isSelected = (routeParameters.class ?? "") === className;
    const link = createElement(
      "a",
      { href: buildFilterHash(routeParameters, { class: className }), ariaCurrent: isSelected ? "true" : null },
      createElement("span", {}, label),
      createElement("span.value", {}, itemCount.toLocaleString("en")),
    );
    return createElement("li", {}, link);
  }

  function updateList() {
    const matchingClasses = state.classes
      .filter(({ name }) => isPrefixMatch(name, filterInput.value))
      .sort((a, b) => b[countField] - a[countField]);
    const renderKey = JSON.stringify([state.model.items, matchingClasses]);
    if (renderKey === lastRenderKey) return; // Re-rendering would remove the focused link.
    lastRenderKey = renderKey;
    const classLinks = matchingClasses
      .slice(0, MAX_LISTED_CLASSES)
      .map(({ name, [countField]: itemCount }) => renderClassLink(name, insertWordBreaks(name), itemCount));
    setChildren(list, renderClassLink("", "All items", state.model.items), classLinks);
  }

  setStateListener("view", updateList);
  updateList();
  const title = createElement("summary", {}, countField === "confirmed" ? "By confirmed class" : "By class");
  const isExpanded = innerWidth > NARROW_LAYOUT_MAX_WIDTH_PX;
  return createElement("details.panel.class-filter", { open: isExpanded }, title, filterInput, list);
}

/** Suggests the field names and values that occur in the first METADATA_SAMPLE_SIZE items. */
async function renderMetadataFilter(routeParameters, signal) {
  const { field: selectedField, value: selectedValue = "" } = routeParameters;
  const { items } = await getJson("items", { limit: METADATA_SAMPLE_SIZE }, signal);
  const fieldNames = new Set(items.flatMap(({ metadata }) => Object.keys(metadata)));
  if (selectedField) fieldNames.add(selectedField);
  if (!fieldNames.size) return null;
  const values = new Set(items.flatMap(({ metadata }) => metadata[selectedField] ?? []).map(formatMetadataValue));
  const [valueInput, datalist] = createAutocomplete("Value", [...values].sort(), { value: selectedValue });
  valueInput.onchange = () => applyFilter(routeParameters, { value: valueInput.value });
  const fieldOptions = [["", "Any metadata"], ...[...fieldNames].sort().map((name) => [name, name])];
  const fieldSelect = createSelect("Metadata field", fieldOptions, selectedField, (field) =>
    applyFilter(routeParameters, { field, value: "" }),
  );
  return createElement("div.row", {}, fieldSelect, selectedField && [valueInput, datalist]);
}

/** API cursors only go forward, so the `earlier` parameter stores the previous pages' cursors, joined by ".". */
function renderPagination(routeParameters, nextCursor) {
  const previousCursors = routeParameters.earlier?.split(".") ?? [];
  const currentCursor = routeParameters.cursor ?? FIRST_PAGE_MARKER;
  const hasPreviousPage = previousCursors.length > 0;
  const createPageLink = (label, cursor, cursorHistory) => {
    const pageParameters = { cursor: cursor === FIRST_PAGE_MARKER ? "" : cursor, earlier: cursorHistory.join(".") };
    return createRouteLink("items", { ...routeParameters, ...pageParameters }, label);
  };
  return createElement(
    "div.row.pagination",
    {},
    hasPreviousPage && createPageLink("← Previous", previousCursors.at(-1), previousCursors.slice(0, -1)),
    (hasPreviousPage || nextCursor) && createElement("span.muted", {}, `Page ${previousCursors.length + 1}`),
    nextCursor && createPageLink("Next →", nextCursor, [...previousCursors, currentCursor]),
  );
}

async function renderItemPage(routeParameters, signal) {
  const query = { limit: PAGE_SIZE, cursor: routeParameters.cursor, filter: buildItemFilter(routeParameters) };
  const { items, next_cursor: nextCursor, total } = await getJson("items", { ...query, count: true }, signal);
  const totalLabel = createElement("p.muted.total", {}, formatCount(total, "item"));
  if (items.length) return [totalLabel, renderSelectableGrid(items), renderPagination(routeParameters, nextCursor)];
  if (!state.model.items) return renderEmptyCatalog();
  return createEmptyState("No item fits", createRouteLink("items", {}, "Show all items"));
}

async function renderAddedItems(ids, routeParameters, signal) {
  const listHash = buildFilterHash(routeParameters);
  // The link needs `onclick` because no hashchange event fires when listHash is the current hash.
  const backLink = createElement("a", { href: listHash, onclick: () => navigateTo(listHash) }, "Back to the list");
  const title = createElement("h2", {}, `Just added: ${formatCount(ids.length, "item")}`);
  const items = await fetchItemsById(ids.slice(0, PAGE_SIZE), signal);
  return [createElement("div.row.space-between", {}, title, backLink), renderSelectableGrid(items)];
}

export function renderItemsView(routeParameters) {
  const idInput = createField("input", "Part of an id", { type: "search", value: routeParameters.id ?? "" });
  const applyIdFilter = () => applyFilter(routeParameters, { id: idInput.value.trim() });
  const header = createElement(
    "div.row.wrap",
    {},
    createElement("h1", {}, routeParameters.class ? insertWordBreaks(routeParameters.class) : "Items"),
    createForm(".row", applyIdFilter, idInput, createElement("button", {}, "Find")),
    createSelect("Status", STATUS_OPTIONS, routeParameters.status, (status) =>
      applyFilter(routeParameters, { status }),
    ),
    renderAsyncRegion((signal) => renderMetadataFilter(routeParameters, signal)),
    createDownloadButton(),
  );
  const itemsRegion = new AsyncRegion();
  const showAddedItems = (ids) => itemsRegion.loadContent((signal) => renderAddedItems(ids, routeParameters, signal));
  const uploadControl = canAdminister() && [
    !state.model.pictures && createTableDropZone(),
    createUploadControl(state.model.pictures ? "images to add" : "texts", showAddedItems),
  ];
  const sidebar = createElement("div.stack", {}, uploadControl, renderClassFilter(routeParameters));
  const itemPage = itemsRegion.loadContent((signal) => renderItemPage(routeParameters, signal));
  return createElement("div.split.browse", {}, sidebar, createElement("section.stack", {}, header, itemPage));
}
