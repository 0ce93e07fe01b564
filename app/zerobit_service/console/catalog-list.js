// A workspace's start page: a link to each catalog that the API key may use, and a form that creates one.

import { getJson } from "./api.js";
import {
  buildQueryString,
  createButton,
  createElement,
  createEmptyState,
  createField,
  createForm,
  createSelect,
} from "./dom.js";
import { createActionHandler } from "./notices.js";
import { requestRender } from "./state.js";
import { enqueueWrite } from "./writes.js";

const ITEM_TYPES = [
  ["text", "Texts"],
  ["image", "Images"],
  ["features", "Feature vectors"],
];

const buildCatalogUrl = (name, hash) => `?${buildQueryString({ catalog: name })}${hash}`;

const renderCatalogItem = ({ name }) =>
  createElement("li", {}, createElement("a", { href: buildCatalogUrl(name, location.hash) }, name));

function createCatalogForm() {
  const nameInput = createField("input", "Catalog name", {
    required: true,
    pattern: "[A-Za-z0-9][A-Za-z0-9_.\\-]{0,63}",
    title: "Up to 64 letters, digits, _ . and -",
  });
  const dimsInput = createField("input", "Values in a vector", { type: "number", min: 2, hidden: true });
  const typeSelect = createSelect("Items", ITEM_TYPES, "text", (itemType) => {
    dimsInput.required = itemType === "features";
    dimsInput.hidden = !dimsInput.required;
  });
  const multiLabelCheckbox = createElement("input", { type: "checkbox" });
  const handleSubmit = createActionHandler(async () => {
    const name = nameInput.value;
    const body = { items: typeSelect.value, multi_label: multiLabelCheckbox.checked };
    if (dimsInput.required) body.dims = dimsInput.valueAsNumber;
    await enqueueWrite("PUT", `catalogs/${encodeURIComponent(name)}`, body);
    location.assign(buildCatalogUrl(name, "#items"));
  });
  return createForm(
    ".panel.stack",
    handleSubmit,
    createElement("h2", {}, "New catalog"),
    createElement("div.row", {}, nameInput, typeSelect, dimsInput),
    createElement("label.option", {}, multiLabelCheckbox, "An item may have several classes"),
    createElement("div", {}, createElement("button.primary", {}, "Create")),
  );
}

export async function renderCatalogList() {
  try {
    const { catalogs } = await getJson("catalogs");
    const list = catalogs.length
      ? createElement("ul.panel.classes", {}, catalogs.map(renderCatalogItem))
      : createEmptyState("No catalogs yet");
    return createElement("div.stack.narrow", {}, createElement("h1", {}, "Catalogs"), list, createCatalogForm());
  } catch (error) {
    return createEmptyState(error.message, createButton("", "Try again", requestRender));
  }
}
