// Describe view: edits a draft class by attributes, text and examples, previews its matches, and saves it.

import { fetchItemsById, getJson, requestJson } from "./api.js";
import { AsyncRegion } from "./async-region.js";
import { createAttributeSliders, createAttributeToggles } from "./attribute-controls.js";
import { GRID_ITEM_COUNT, renderCard, renderEmptyCatalog, renderGrid } from "./cards.js";
import { renderStoredExamples } from "./class-examples.js";
import { createClass, showClassSavedNotice, updateClass } from "./class-names.js";
import { findClassByQuery } from "./class-picker.js";
import {
  createAutocomplete,
  createButton,
  createElement,
  createField,
  createForm,
  createRouteLink,
  setChildren,
} from "./dom.js";
import {
  buildRegistration,
  countInheritedExamples,
  detectExclusiveGroups,
  markDraftSaved,
  startDraft,
  startDraftFromClass,
  updateDraft,
} from "./draft.js";
import { createActionHandler, showNotice } from "./notices.js";
import {
  canAdminister,
  findClassByName,
  refreshState,
  requestRender,
  setStateListener,
  state,
  updateState,
} from "./state.js";
import { formatCount, sanitizeName } from "./text.js";
import { createUploadControl, waitForUploads } from "./uploads.js";

const PREVIEW_DEBOUNCE_MS = 120;

const addExamples = (ids) => updateDraft({ exampleIds: [...new Set([...state.draft.exampleIds, ...ids])] });
const removeExample = (removedId) =>
  updateDraft({ exampleIds: state.draft.exampleIds.filter((id) => id !== removedId) });

function renderExampleCell(item) {
  const checkbox = createElement("input.item-checkbox", {
    type: "checkbox",
    checked: state.draft.exampleIds.includes(item.id),
    "aria-label": `Example ${item.id}`,
  });
  checkbox.onchange = () => (checkbox.checked ? addExamples([item.id]) : removeExample(item.id));
  return createElement("li", {}, checkbox, renderCard(item, true));
}

function renderOverwriteWarning(className) {
  const classLink = createRouteLink("search", { class: className }, className);
  const message = createElement(
    "span",
    {},
    "You already have ",
    classLink,
    ". Saving asks whether to merge or replace.",
  );
  return createElement("p.notice", {}, message);
}

/** Renders the draft's examples and its top matches, or the first items if `registration` is null. */
async function renderPreview(registration, signal) {
  await detectExclusiveGroups(signal);
  const examples = await fetchItemsById(state.draft.exampleIds, signal);
  if (examples.length < state.draft.exampleIds.length) {
    // Some examples have been deleted. Removing them from the draft triggers a new preview.
    updateDraft({ exampleIds: examples.map(({ id }) => id) });
    return null;
  }
  const name = state.draft.savedName ?? (sanitizeName(state.draft.name) || "unnamed draft");
  const response = registration
    ? await requestJson("POST", "preview", { registration: { name, ...registration }, k: GRID_ITEM_COUNT }, signal)
    : await getJson("items", { limit: GRID_ITEM_COUNT }, signal);
  const candidates = (response.hits ?? response.items).filter(({ id }) => !state.draft.exampleIds.includes(id));
  const isReplacingOtherClass = response.replaces && response.replaces !== state.draft.savedName;
  const hint = createElement("span.muted.hint", {}, "Tick any that are examples of the class.");
  return [
    isReplacingOtherClass && renderOverwriteWarning(response.replaces),
    findClassByName(name)?.examples > 0 && name === state.draft.savedName && (await renderStoredExamples(name, signal)),
    examples.length > 0 && [
      createElement("h2", {}, "Examples"),
      createElement("div.examples", {}, renderGrid(examples.map(renderExampleCell))),
    ],
    createElement("h2", {}, registration ? "Matching items " : "In the collection ", hint),
    state.model.items ? renderGrid(candidates.map(renderExampleCell)) : renderEmptyCatalog(),
  ];
}

/** Resolves to the saved class, or null if nothing was written. */
async function writeDraft({ name, savedName, savedVersion, savedRegistration }, registration) {
  await refreshState();
  const storedClass = name === savedName && findClassByName(name);
  if (!storedClass) return createClass(name, registration);
  if (storedClass.version === savedVersion && JSON.stringify(registration) === savedRegistration) {
    showNotice("success", `Saved ${name} already: nothing has changed.`);
    return null;
  }
  try {
    return await updateClass(name, savedVersion ?? 0, registration);
  } catch (error) {
    if (error.status !== 409) throw error;
    const loadStoredClass = createActionHandler(async () => (await startDraftFromClass(name, true)) && requestRender());
    const message = `Not saved: someone else has changed ${name} since you opened it.`;
    showNotice("error", message, { label: "Open theirs", onClick: loadStoredClass });
    return null;
  }
}

async function saveDraft() {
  await waitForUploads();
  const submittedDraft = state.draft; // The user can edit or replace state.draft while the requests are pending.
  const savedClass = await writeDraft(submittedDraft, buildRegistration());
  if (!savedClass) return;
  await refreshState();
  showClassSavedNotice(savedClass);
  const { name, version, isMerged } = savedClass;
  if (state.draft.id !== submittedDraft.id) return;
  if (isMerged) {
    updateState({ draft: { ...state.draft, hasUnsavedChanges: false } });
    return (await startDraftFromClass(name, true)) && requestRender();
  }
  // The saved class now stores both the inherited and the submitted examples, so it becomes the source class.
  markDraftSaved({
    name,
    savedName: name,
    savedVersion: version,
    sourceClassName: name,
    exampleIds: state.draft.exampleIds.filter((id) => !submittedDraft.exampleIds.includes(id)),
    hasUnsavedChanges: state.draft !== submittedDraft,
  });
}

/** A description field if the model embeds text; otherwise a form that converts a phrase to attributes. */
function createTextControl() {
  if (state.model.words) {
    return createField("textarea", "Description", {
      rows: 2,
      placeholder: "Describe it in words, if the name does not say enough",
      value: state.draft.text,
      oninput: (event) => updateDraft({ text: event.target.value }),
    });
  }
  if (!state.model.named_attributes) return null;
  const input = createField("input", "Phrase", { placeholder: "Say what it has, in a few words", required: true });
  const handleSubmit = createActionHandler(async () => {
    const { attributes, unmatched } = await requestJson("POST", "propose", { text: input.value });
    const proposedEntries = Object.entries(attributes).map(([name, isPresent]) => [name, Number(isPresent)]);
    updateDraft({ explicitAttributes: { ...state.draft.explicitAttributes, ...Object.fromEntries(proposedEntries) } });
    if (unmatched.length) showNotice("warning", `No attribute was found for: ${unmatched.join(", ")}.`);
    else input.value = "";
  });
  return createForm(".row", handleSubmit, input, createElement("button", {}, "Pick"));
}

function createSourceClassInput() {
  if (!state.classes.length) return null;
  const classNames = state.classes.map(({ name }) => name);
  const [input, datalist] = createAutocomplete("Start from", classNames, {
    placeholder: "Start from an existing class",
  });
  const handleChange = createActionHandler(async () => {
    const query = input.value;
    const sourceClass = findClassByQuery(query);
    input.value = "";
    if (!query) return;
    if (!sourceClass) throw new Error(`No one class is named ${query}.`);
    if (await startDraftFromClass(sourceClass.name)) requestRender();
  });
  input.onchange = handleChange;
  // A selected suggestion applies immediately. Typed text waits for `change`, as it may be a prefix of a longer name.
  input.oninput = (event) => {
    const isSuggestionSelected = !event.inputType || event.inputType === "insertReplacementText";
    if (isSuggestionSelected) handleChange();
  };
  return [input, datalist];
}

function formatDraftHint(registration) {
  const { draft, model } = state;
  if (!registration) {
    const options = [model.named_attributes && "pick attributes", model.words && "name it", "tick some examples"];
    const attributeNote = model.named_attributes ? " What you leave out counts as unknown." : "";
    return `To begin, ${options.filter(Boolean).join(" or ")}.${attributeNote}`;
  }
  const { sourceClassName, savedName } = draft;
  if (!sourceClassName) return null;
  const prefix = sourceClassName === savedName ? "Editing" : "Starting from";
  const exampleCount = countInheritedExamples();
  const exampleNote = exampleCount ? `, with its ${formatCount(exampleCount, "example")}` : "";
  const deletionNote = findClassByName(sourceClassName) ? "" : ", which is gone: its values stay, but not its examples";
  return `${prefix} ${sourceClassName}${exampleNote}${deletionNote}.`;
}

function getSaveButtonLabel({ name, savedName }) {
  if (!savedName) return "Save class";
  return name === savedName ? "Save changes" : "Save as new class";
}

export function renderDescribeView({ like: copiedClassName, edit: editedClassName }) {
  if (copiedClassName || editedClassName) {
    // Remove the parameters, so that returning to this history entry does not reset the draft.
    history.replaceState(null, "", "#describe");
    const loadSourceClass = createActionHandler(async () => {
      if (await startDraftFromClass(copiedClassName ?? editedClassName, !copiedClassName)) requestRender();
    });
    loadSourceClass();
  }
  const toggles = state.model.named_attributes ? createAttributeToggles() : null;
  const sliders = state.model.named_attributes ? createAttributeSliders() : null;
  const previewRegion = new AsyncRegion();
  const hint = createElement("p.muted");
  const saveButton = createElement("button.primary");
  const nameInput = createField("input", "Class name", {
    placeholder: "Name the class",
    required: true,
    value: state.draft.name,
    oninput: () => updateDraft({ name: nameInput.value }),
  });
  const handleClear = createActionHandler(async () => {
    if (await startDraft({})) requestRender();
  });
  let lastPreviewKey;
  let debounceTimer;

  function schedulePreview(registration) {
    const { savedName, hasUnsavedChanges } = state.draft;
    const classVersions = state.classes.map(({ version }) => version); // The other classes compete with the draft.
    const previewKey = JSON.stringify([registration, savedName, classVersions, hasUnsavedChanges && !savedName]);
    if (previewKey === lastPreviewKey) return;
    clearTimeout(debounceTimer);
    const loadPreview = () => previewRegion.loadContent((signal) => renderPreview(registration, signal));
    const isFirstPreview = lastPreviewKey === undefined;
    if (isFirstPreview) loadPreview();
    else debounceTimer = setTimeout(() => previewRegion.element.isConnected && loadPreview(), PREVIEW_DEBOUNCE_MS);
    lastPreviewKey = previewKey;
  }

  function updateView() {
    const { draft } = state;
    const registration = buildRegistration();
    toggles?.updateElement();
    sliders?.updateElement();
    setChildren(hint, formatDraftHint(registration));
    if (nameInput.value !== draft.name) nameInput.value = draft.name;
    saveButton.disabled = !registration || !canAdminister();
    saveButton.textContent = getSaveButtonLabel(draft);
    schedulePreview(registration);
  }

  setStateListener("view", updateView);
  updateView();
  const clearButton = createButton(".subtle", "Clear", handleClear);
  const editor = createElement(
    "section.panel.stack.editor",
    {},
    createElement("div.row.space-between", {}, createElement("h1", {}, "Describe a class"), clearButton),
    createSourceClassInput(),
    createTextControl(),
    toggles?.element,
    canAdminister() && createUploadControl("examples", addExamples),
  );
  const saveForm = createForm(".row", createActionHandler(saveDraft), nameInput, saveButton);
  const results = createElement(
    "div.stack.results",
    {},
    createElement("section.panel.stack.summary", {}, hint, sliders?.element, saveForm),
    createElement("section.stack.preview", {}, previewRegion.element),
  );
  return createElement("div.split.describe", {}, editor, results);
}
