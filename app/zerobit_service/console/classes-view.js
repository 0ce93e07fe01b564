// Classes view: lists the classes with their counts, and renames, merges, deletes and restores them.

import { buildClassPath, getJson } from "./api.js";
import { renderAsyncRegion } from "./async-region.js";
import { mergeClass, renameClass } from "./class-names.js";
import { promptForClass } from "./class-picker.js";
import {
  buildRouteHash,
  createButton,
  createElement,
  createEmptyState,
  createField,
  createRouteLink,
  createSeenBadge,
  setChildren,
} from "./dom.js";
import { clearUndoStack } from "./labeling.js";
import { createActionHandler, showConfirmDialog, showNotice } from "./notices.js";
import { canAdminister, findClassByName, requestRender, state, updateState } from "./state.js";
import { formatCount, insertWordBreaks, isPrefixMatch } from "./text.js";
import { enqueueWrite } from "./writes.js";

const MAX_LISTED_CLASSES = 300;

async function restoreClass(name) {
  await enqueueWrite("POST", `${buildClassPath(name)}/restore`, {});
  showNotice("success", `Restored ${name}.`);
  requestRender();
}

async function deleteClass(name) {
  await enqueueWrite("DELETE", `${buildClassPath(name)}?keep=true`);
  const undoAction = { label: "Undo", onClick: createActionHandler(() => restoreClass(name)) };
  showNotice("success", `Deleted ${name}. Its items are kept.`, undoAction);
  requestRender();
}

/** Updates the page after the class `oldName` has been renamed to `newClass`, or merged into it. */
function handleClassMoved(oldName, { name, version, isMerged }) {
  const { draft } = state;
  if (!isMerged) {
    const replaceName = (className) => (className === oldName ? name : className);
    const isDraftCurrent = draft.savedName === oldName && draft.savedVersion === findClassByName(oldName)?.version;
    const changes = {
      name: replaceName(draft.name),
      savedName: replaceName(draft.savedName),
      sourceClassName: replaceName(draft.sourceClassName),
      savedVersion: isDraftCurrent ? version : draft.savedVersion,
    };
    updateState({ draft: { ...draft, ...changes } });
  }
  clearUndoStack(); // Its entries may refer to oldName.
  showNotice("success", isMerged ? `Merged ${oldName} into ${name}.` : `Renamed ${oldName} to ${name}.`);
  requestRender();
}

async function promptAndRename(oldName) {
  const input = createField("input", "New name", { value: oldName, required: true });
  if (!(await showConfirmDialog(`Rename ${oldName}`, "Rename", input)) || input.value === oldName) return;
  const newClass = await renameClass(oldName, input.value);
  if (newClass) handleClassMoved(oldName, newClass);
}

async function promptAndMerge(name) {
  const targetName = await promptForClass(`Merge ${name} into`, "Merge");
  if (targetName) handleClassMoved(name, { ...(await mergeClass(name, targetName)), isMerged: true });
}

function createClassButton(classSelector, label, className, applyToClass) {
  const handleClick = createActionHandler(() => applyToClass(className));
  return createButton(classSelector, label, handleClick, { "aria-label": `${label} ${className}` });
}

function renderClassRow({ name, seen, origin, examples, items, confirmed }) {
  const createActionLink = (label, href) =>
    createElement("a.subtle", { href, "aria-label": `${label} ${name}` }, label);
  const details = [
    origin === "user" && "yours",
    examples > 0 && formatCount(examples, "example"),
    confirmed > 0 && `${confirmed.toLocaleString("en")} confirmed`,
  ];
  const title = createElement(
    "span.name",
    {},
    createRouteLink("search", { class: name }, insertWordBreaks(name)),
    " ",
    createSeenBadge(seen),
    " ",
    createElement("span.muted", {}, details.filter(Boolean).join(", ")),
  );
  const itemsLink = createElement(
    "a.value",
    { href: buildRouteHash("items", { class: name }), title: "Confirmed or predicted as this class" },
    formatCount(items, "item"),
  );
  const actions = createElement(
    "span.actions",
    {},
    createActionLink("Review", buildRouteHash("review", { class: name })),
    canAdminister() && [
      createActionLink("Edit", buildRouteHash("describe", { edit: name })),
      createActionLink("Copy", buildRouteHash("describe", { like: name })),
      createClassButton(".subtle", "Rename", name, promptAndRename),
      createClassButton(".subtle", "Merge", name, promptAndMerge),
      createClassButton(".subtle.danger", "Delete", name, deleteClass),
    ],
  );
  return createElement("li", {}, title, itemsLink, actions);
}

function renderDeletedClassRow(name) {
  const restoreButton = canAdminister() && createClassButton(".subtle", "Restore", name, restoreClass);
  return createElement("li", {}, createElement("span.name", {}, insertWordBreaks(name)), restoreButton);
}

async function renderDeletedClasses(signal) {
  const { deleted: deletedNames } = await getJson("classes", { deleted: true }, signal);
  if (!deletedNames.length) return null;
  const rows = deletedNames.slice(0, MAX_LISTED_CLASSES).map(renderDeletedClassRow);
  return [createElement("h2", {}, "Deleted"), createElement("ul.panel.classes.deleted", {}, rows)];
}

function renderClassList(classes) {
  if (!classes.length) return createEmptyState("No such class", createRouteLink("describe", {}, "Describe a new one"));
  const countText = formatCount(classes.length, "class", "classes");
  return [
    createElement("ul.panel.classes", {}, classes.slice(0, MAX_LISTED_CLASSES).map(renderClassRow)),
    classes.length > MAX_LISTED_CLASSES &&
      createElement("p.muted", {}, `Showing ${MAX_LISTED_CLASSES} of ${countText}. Type to narrow the list.`),
  ];
}

export function renderClassesView(routeParameters) {
  const listContainer = createElement("div.stack");
  const filterInput = createField("input", "Find a class", { type: "search", value: routeParameters.find ?? "" });
  // User-defined classes first, then unseen before seen.
  const sortedClasses = state.classes.toSorted(
    (a, b) => (b.origin === "user") - (a.origin === "user") || a.seen - b.seen,
  );

  function updateList() {
    const matchingClasses = sortedClasses.filter(({ name }) => isPrefixMatch(name, filterInput.value));
    setChildren(listContainer, renderClassList(matchingClasses));
  }

  filterInput.oninput = () => {
    history.replaceState(null, "", buildRouteHash("classes", { find: filterInput.value }));
    updateList();
  };
  updateList();
  const introduction = "Seen classes were trained on. Unseen ones are known from their description and examples.";
  return createElement(
    "div.stack.narrow",
    {},
    createElement("h1", {}, "Classes"),
    createElement("p.muted", {}, introduction),
    filterInput,
    listContainer,
    renderAsyncRegion(renderDeletedClasses),
  );
}
