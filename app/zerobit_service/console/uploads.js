// Image input by file picker, drop or paste, and controls that upload images and texts as items.

import { fetchItemsById } from "./api.js";
import { createElement, createField, createForm } from "./dom.js";
import { createActionHandler, createMessageList, showChoiceDialog, showNotice } from "./notices.js";
import { navigateTo, refreshState, state } from "./state.js";
import { importTable, isTableText, TABLE_FILE_TYPES } from "./table-import.js";
import { createRandomId, formatCount, formatPercent } from "./text.js";
import { enqueueTask, sendWrite } from "./writes.js";

const MAX_IMAGE_BYTES = 40 * 2 ** 20;
const TEXT_BATCH_SIZE = 200;
const fileHandlersByDropZone = new WeakMap();
const pendingUploads = new Set();
// A failed upload may have been stored. Its retry takes the same id, so it adds no duplicate.
const idsOfFailedUploads = new Map(); // the identity of a file or a line -> item id

/** Resolves once every upload that has started has called its `onUploaded`. */
export const waitForUploads = () => Promise.allSettled(pendingUploads);

const findDropZone = () => document.querySelector(".drop-zone");

function handleFileTransfer(event, files) {
  const dropZone = findDropZone();
  dropZone?.classList.remove("drag-over");
  // By default, the browser navigates to a dropped file.
  if (event.type === "drop" || (dropZone && files.length)) event.preventDefault();
  if (files.length) fileHandlersByDropZone.get(dropZone)?.([...files]);
}

addEventListener("dragover", (event) => {
  event.preventDefault();
  findDropZone()?.classList.add("drag-over");
});
addEventListener("dragleave", () => findDropZone()?.classList.remove("drag-over"));
addEventListener("drop", (event) => handleFileTransfer(event, event.dataTransfer.files));
addEventListener("paste", (event) => handleFileTransfer(event, event.clipboardData.files));

/** `onFiles(files)` receives the files that are selected, or dropped or pasted anywhere on the page. */
export function createDropZone(title, onFiles, { multiple = true, accept = "image/*,.heic" } = {}) {
  const fileInput = createElement("input.visually-hidden", { type: "file", accept, multiple });
  const dropZone = createElement(
    "label.drop-zone",
    {},
    fileInput,
    createElement("strong", {}, title),
    createElement("span.muted", {}, "or paste, or choose from your files"),
  );
  const handleFiles = (files) => createActionHandler(onFiles)(files); // A drop during an upload is not ignored.
  fileHandlersByDropZone.set(dropZone, handleFiles);
  fileInput.onchange = () => {
    handleFiles([...fileInput.files]);
    fileInput.value = ""; // Otherwise selecting the same file again fires no change event.
  };
  return dropZone;
}

export function readFileAsBase64(file) {
  return new Promise((resolve, reject) => {
    if (file.size > MAX_IMAGE_BYTES) throw new Error(`${file.name} is larger than the limit of 40 MB.`);
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.indexOf(",") + 1));
    reader.onerror = () => reject(new Error(`Cannot read ${file.name}.`));
    reader.readAsDataURL(file);
  });
}

/** Resolves to the first of "name.jpg", "name (2).jpg", ... that is not an item's id. */
async function findUnusedId(fileName) {
  for (let copyNumber = 1; ; copyNumber++) {
    const id = copyNumber === 1 ? fileName : fileName.replace(/(\.\w+)?$/, ` (${copyNumber})$1`);
    const existingItems = await fetchItemsById([id]);
    if (!existingItems.length) return id;
  }
}

/** `entries` are {identity, createId, loadContent}. Resolves to the items' ids. */
function uploadBatch(entries) {
  return enqueueTask(async () => {
    const items = [];
    for (const { identity, createId, loadContent } of entries) {
      if (!idsOfFailedUploads.has(identity)) idsOfFailedUploads.set(identity, await createId());
      items.push({ id: idsOfFailedUploads.get(identity), ...(await loadContent()) });
    }
    await sendWrite("POST", "items", { items });
    for (const { identity } of entries) idsOfFailedUploads.delete(identity);
    return items.map(({ id }) => id);
  });
}

/**
 * Uploads every one of `batches`, each {label, entries}, and offers to retry those that fail.
 * `onFinished(ids, failedBatches)` is called after each attempt. `itemNoun` is "image" or "text".
 */
function uploadBatches(batches, itemNoun, onFinished) {
  async function runUpload() {
    const [storedIds, failedBatches, errorMessages] = [[], [], []];
    for (const [index, batch] of batches.entries()) {
      if (index > 0) showNotice("success", `Adding ${itemNoun}s: ${formatPercent(index / batches.length)}`);
      try {
        storedIds.push(...(await uploadBatch(batch.entries)));
      } catch (error) {
        failedBatches.push(batch);
        errorMessages.push(`${batch.label}: ${error.message}`);
      }
    }
    await refreshState().catch(() => {});
    const [firstError = "", ...otherErrors] = errorMessages;
    const message = [
      `Added ${formatCount(storedIds.length, itemNoun)}. ${firstError}`,
      otherErrors.length > 0 && createMessageList(`${otherErrors.length} more failed`, otherErrors),
    ];
    const retryAction = { label: "Retry", onClick: () => uploadBatches(failedBatches, itemNoun, onFinished) };
    showNotice(firstError ? "error" : "success", message, firstError && retryAction);
    onFinished(storedIds, failedBatches);
  }
  const upload = runUpload().finally(() => pendingUploads.delete(upload));
  pendingUploads.add(upload);
  return upload;
}

function uploadImages(files, onUploaded) {
  const buildEntry = (file) => ({
    identity: JSON.stringify([file.name, file.size, file.lastModified]),
    createId: () => findUnusedId(file.name),
    loadContent: async () => ({ image: await readFileAsBase64(file) }),
  });
  const batches = files.map((file) => ({ label: file.name, entries: [buildEntry(file)] }));
  return uploadBatches(batches, "image", (ids) => ids.length && onUploaded(ids));
}

/** Uploads each line of the field `input`, in which only those that fail remain. */
function uploadLines(input, onUploaded) {
  const splitLines = () => input.value.split("\n").map((line) => line.trim());
  const occurrenceCounts = new Map();
  const entries = splitLines()
    .filter(Boolean)
    .map((text) => {
      occurrenceCounts.set(text, (occurrenceCounts.get(text) ?? 0) + 1);
      const identity = `${occurrenceCounts.get(text)} ${text}`;
      return { text, identity, createId: () => createRandomId().slice(0, 16), loadContent: () => ({ text }) };
    });
  const batches = [];
  for (let start = 0; start < entries.length; start += TEXT_BATCH_SIZE) {
    batches.push({ label: `From line ${start + 1}`, entries: entries.slice(start, start + TEXT_BATCH_SIZE) });
  }
  return uploadBatches(batches, "text", (ids, failedBatches) => {
    const failedTexts = new Set(failedBatches.flatMap((batch) => batch.entries.map(({ text }) => text)));
    const isUnsaved = (line) => line && (failedTexts.has(line) || !occurrenceCounts.has(line));
    input.value = splitLines().filter(isUnsaved).join("\n");
    if (ids.length) onUploaded(ids);
  });
}

async function importTables(files) {
  for (const file of files) if (await importTable(file)) navigateTo("#items");
}

export const createTableDropZone = () =>
  createDropZone("Drop a CSV or a workbook", importTables, { accept: TABLE_FILE_TYPES });

function createTextUploadForm(pluralNoun, onUploaded) {
  const input = createField("textarea", `Add ${pluralNoun}, one a line`, { rows: 2, required: true });
  const handleSubmit = createActionHandler(async () => {
    const choices = { table: "Import its rows", lines: "Add each line" };
    const choice = isTableText(input.value) ? await showChoiceDialog("This looks like a table.", choices) : "lines";
    if (choice === "table") await importTables([new File([input.value], "pasted.csv")]);
    if (choice === "lines") await uploadLines(input, onUploaded);
  });
  return createForm(".row", handleSubmit, input, createElement("button", {}, "Add"));
}

/** Returns a control that uploads items and calls `onUploaded(ids)`, or null if the model accepts only features. */
export function createUploadControl(pluralNoun, onUploaded) {
  if (state.model.pictures) return createDropZone(`Drop ${pluralNoun}`, (files) => uploadImages(files, onUploaded));
  return state.model.texts ? createTextUploadForm(pluralNoun, onUploaded) : null;
}
