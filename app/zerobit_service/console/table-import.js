// Imports a table after a preview of its columns, and downloads the items as CSV.

import { catalogName, downloadBlob } from "./api.js";
import { buildQueryString, createButton, createElement, createSelect } from "./dom.js";
import { createActionHandler, createMessageList, showConfirmDialog, showNotice } from "./notices.js";
import { refreshState, state } from "./state.js";
import { formatCount, formatPercent } from "./text.js";
import { enqueueWrite, runJob } from "./writes.js";

export const TABLE_FILE_TYPES = ".csv,.tsv,.txt,.xlsx,.jsonl,.json";
const OBJECT_URL_LIFETIME_MS = 60_000;

/** Whether pasted `text` starts with a header: `text` alone, or names between tabs, or commas without spaces. */
export function isTableText(text) {
  const [firstLine, ...otherLines] = text.trim().split("\n");
  return otherLines.length > 0 && /^"?text"?\s*$|\t|^[^.?!]*[^\s\d][,;]\S[^.?!]*$/i.test(firstLine);
}

function renderPreviewTable({ columns, rows }) {
  const renderRow = (tagName, cells) =>
    createElement(
      "tr",
      {},
      cells.map((cell) => createElement(tagName, {}, cell)),
    );
  const table = createElement(
    "table",
    {},
    renderRow("th", columns),
    rows.map((cells) => renderRow("td", cells)),
  );
  return createElement("div.table-preview", { tabIndex: 0, role: "region", "aria-label": "First rows" }, table);
}

/** Resolves to the import's column options, or null if the user cancels. */
async function promptForColumns(filename, preview) {
  const columnNames = preview.columns.filter(Boolean);
  const options = { id_column: preview.id_column ?? "none", class_column: "" };
  const createColumnSelect = (label, optionName, emptyOption) => {
    const choices = [emptyOption, ...columnNames.map((name) => [name, name])];
    const select = createSelect(label, choices, options[optionName], (name) => (options[optionName] = name));
    return createElement("label.row", {}, label, select);
  };
  const checkboxes = (state.model.texts ? columnNames : []).map((name) =>
    createElement("input", { type: "checkbox", value: name, checked: preview.text_columns.includes(name) }),
  );
  const listTextColumns = () => checkboxes.filter(({ checked }) => checked).map(({ value }) => value);
  const updateValidity = () => checkboxes[0]?.setCustomValidity(listTextColumns().length ? "" : "Choose a column.");
  updateValidity();
  const textChoices = checkboxes.map((checkbox) => createElement("label.option", {}, checkbox, checkbox.value));
  const legend = createElement("legend", {}, "Columns that make up the text");
  const isConfirmed = await showConfirmDialog(
    `Import ${filename}`,
    "Import",
    renderPreviewTable(preview),
    checkboxes.length > 0 && createElement("fieldset.row.wrap", { onchange: updateValidity }, legend, textChoices),
    !checkboxes.length && preview.error && createElement("p.notice", {}, preview.error),
    createColumnSelect("Ids", "id_column", ["none", "New ids"]),
    createColumnSelect("Confirmed classes", "class_column", ["", "None"]),
    createElement("p.muted", {}, "A row replaces the item with its id. Other columns become metadata."),
  );
  return isConfirmed ? { ...options, text_column: listTextColumns().join(",") } : null;
}

/** Resolves to whether `file` was imported. */
export async function importTable(file) {
  const buildPath = (options) => `import?${buildQueryString({ filename: file.name, ...options })}`;
  const { preview } = await enqueueWrite("POST", buildPath({ preview: true }), file);
  const options = await promptForColumns(file.name, preview);
  if (!options) return false;
  const showProgress = ({ stage, progress }) =>
    showNotice("success", `${stage} ${file.name}: ${formatPercent(progress)}`);
  const result = await runJob(buildPath(options), file, showProgress);
  await refreshState();
  const { imported: importedCount, left_out: reasons, left_out_count: leftOutCount, warnings } = result;
  showNotice(leftOutCount || warnings.length ? "warning" : "success", [
    [`Imported ${formatCount(importedCount, "item")}.`, ...warnings].join(" "),
    leftOutCount > 0 && createMessageList(`${formatCount(leftOutCount, "row")} left out`, reasons),
  ]);
  return true;
}

export function createDownloadButton() {
  const handleClick = createActionHandler(async () => {
    const href = URL.createObjectURL(await downloadBlob("export?format=csv"));
    createElement("a", { href, download: `${catalogName ?? "items"}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
  });
  return createButton("", "Download CSV", handleClick, { title: "All items, with their classes" });
}
