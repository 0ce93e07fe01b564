// Commands that label or delete items, and undo.
// A command resolves to true as soon as its write is queued. An "itemschange" event later reports the stored items.

import { fetchItemsById } from "./api.js";
import { promptForClass, promptForClasses } from "./class-picker.js";
import { createElement } from "./dom.js";
import { hasErrorSince, showConfirmDialog, showNotice } from "./notices.js";
import { refreshState, state, updateState } from "./state.js";
import { createRandomId, formatCount } from "./text.js";
import { enqueueTask, sendWrite } from "./writes.js";

const decisions = []; // the undo stack: {items, time, undoKey, inverseUpdates}, in the order of `time`
const writtenVersions = new Map(); // item id -> its version after this page's latest write

export const clearUndoStack = () => decisions.splice(0);

/** `outcome` is "saved", "failed" or "undone". If `items` cannot be read again, they are reported as they were. */
async function publishItemChanges(items, outcome) {
  const ids = items.map(({ id }) => id);
  const currentItems = await fetchItemsById(ids).catch(() => items);
  const updatedItems = currentItems.map((item) => {
    const { suggested, doubted } = items[ids.indexOf(item.id)];
    return { suggested, doubted, ...item };
  });
  dispatchEvent(new CustomEvent("itemschange", { detail: { ids, updatedItems, outcome } }));
  updateState({ labelChangeCount: state.labelChangeCount + 1 });
  refreshState().catch(() => {});
}

async function sendLabelUpdates(updates, idempotencyKey) {
  const { undo, versions } = await sendWrite("POST", "confirm", { items: updates }, idempotencyKey);
  updates.forEach(({ id }, index) => writtenVersions.set(id, versions[index]));
  return undo;
}

/** Queues `buildLabelUpdate(item)` for each item, on the condition that nobody else has changed it since it was shown. */
function submitLabels(items, buildLabelUpdate, successMessage) {
  const updates = items.map((item) => ({ id: item.id, ...buildLabelUpdate(item) }));
  const decision = { items, time: performance.now(), undoKey: createRandomId(), inverseUpdates: null };
  decisions.push(decision);
  enqueueTask(async () => {
    const versions = items.map(({ id, version }) => Math.max(version, writtenVersions.get(id) ?? 0));
    try {
      decision.inverseUpdates = await sendLabelUpdates(
        updates.map((update, index) => ({ ...update, if_version: versions[index] })),
      );
      const undoAction = { label: "Undo", onClick: () => undoDecision(decision) };
      if (!hasErrorSince(decision.time)) showNotice("success", successMessage, undoAction);
    } catch (error) {
      removeDecision(decision);
      const conflictMessage = "someone else has changed it. What they decided is now shown.";
      const subject = items.length === 1 ? items[0].id : formatCount(items.length, "item");
      showNotice("error", `Not saved for ${subject}: ${error.status === 409 ? conflictMessage : error.message}`);
    }
    await publishItemChanges(items, decision.inverseUpdates ? "saved" : "failed");
  });
  return true;
}

function removeDecision(decision) {
  return decisions.includes(decision) && decisions.splice(decisions.indexOf(decision), 1);
}

/** `decision` may still be queued. It returns to the stack if the server could not be asked to undo it. */
function undoDecision(decision) {
  if (!removeDecision(decision)) return;
  enqueueTask(async () => {
    if (!decision.inverseUpdates) return; // It was not saved, which has been reported.
    try {
      await sendLabelUpdates(decision.inverseUpdates, decision.undoKey);
      showNotice("success", `Took back the decision on ${formatCount(decision.items.length, "item")}.`);
      await publishItemChanges(decision.items, "undone");
    } catch (error) {
      const isConflict = error.status === 409;
      showNotice("error", `Not undone: ${isConflict ? "someone else has decided since." : error.message}`);
      if (isConflict || error.status === 404) return publishItemChanges(decision.items, "saved");
      decisions.push(decision);
      decisions.sort((a, b) => a.time - b.time);
    }
  });
}

export function undoLastDecision() {
  if (decisions.length) undoDecision(decisions.at(-1));
  else showNotice("warning", "There is nothing to undo.");
}

const resolveTargetClass = (item, targetClassName) => targetClassName ?? item.class ?? item.predicted?.class;
const listShownClasses = (item) => item.classes ?? item.predicted?.labels ?? [];

/** Returns the items' common target class, or "predicted" if they differ. Throws if an item has none. */
function formatTargetClass(items, targetClassName) {
  const classNames = new Set(items.map((item) => resolveTargetClass(item, targetClassName)));
  if (classNames.has(undefined)) throw new Error("There is no class yet. Describe one first.");
  return classNames.size === 1 ? [...classNames][0] : "predicted";
}

const formatConfirmation = (items, label) => `Confirmed ${formatCount(items.length, "item")} as ${label}.`;

/** In a multi-label catalog, this confirms the classes that are shown, together with `targetClassName`. */
export function confirmItems(items, targetClassName) {
  const label = formatTargetClass(items, targetClassName);
  if (!state.model.multi_label) {
    const buildUpdate = (item) => ({ class: resolveTargetClass(item, targetClassName) });
    return submitLabels(items, buildUpdate, formatConfirmation(items, label));
  }
  const buildUpdate = (item) => ({
    classes: [...new Set([...listShownClasses(item), targetClassName])].filter(Boolean),
  });
  return submitLabels(items, buildUpdate, formatConfirmation(items, "shown"));
}

export function rejectItems(items, targetClassName) {
  const message = `Marked ${formatCount(items.length, "item")} as not ${formatTargetClass(items, targetClassName)}.`;
  return submitLabels(items, (item) => ({ not: resolveTargetClass(item, targetClassName) }), message);
}

const buildNoClassUpdate = () => (state.model.multi_label ? { classes: [] } : { none: true });

export const markAsNoClass = (items) => submitLabels(items, buildNoClassUpdate, formatConfirmation(items, "no class"));

/** Confirms each item as its `suggested` class, which is null for no class. In a label set, it replaces `doubted`. */
export function acceptSuggestions(items) {
  const buildUpdate = ({ suggested, doubted, classes }) => {
    if (!state.model.multi_label) return suggested === null ? buildNoClassUpdate() : { class: suggested };
    return { classes: [...(classes ?? []).filter((name) => name !== doubted), suggested].filter(Boolean) };
  };
  return submitLabels(items, buildUpdate, formatConfirmation(items, "suggested"));
}

export function clearLabels(items) {
  const update = { [state.model.multi_label ? "classes" : "class"]: null, not: null };
  return submitLabels(items, () => update, `Cleared what was said of ${formatCount(items.length, "item")}.`);
}

/** Prompts for the classes of `items`, and confirms them. */
export async function correctItems(items) {
  const title = items.length === 1 ? "What is this item?" : `What are these ${items.length} items?`;
  if (state.model.multi_label) {
    const commonNames = items.map(listShownClasses).reduce((a, b) => a.filter((name) => b.includes(name)));
    const names = await promptForClasses(title, commonNames);
    const message = formatConfirmation(items, names?.join(", ") || "no class");
    return names !== null && submitLabels(items, () => ({ classes: names }), message);
  }
  const name = await promptForClass(title, "Confirm");
  return name !== null && submitLabels(items, () => ({ class: name }), formatConfirmation(items, name));
}

export async function deleteItems(items) {
  const countText = formatCount(items.length, "item");
  const note = createElement("p.muted", {}, "History can restore them until the catalog is compacted.");
  if (!(await showConfirmDialog(`Remove ${countText} from the collection?`, "Remove", note))) return false;
  enqueueTask(async () => {
    let outcome = "saved";
    try {
      await sendWrite("POST", "delete", { ids: items.map(({ id }) => id) });
      showNotice("success", `Removed ${countText}.`);
    } catch (error) {
      outcome = "failed";
      showNotice("error", error.message);
    }
    await publishItemChanges(items, outcome);
  });
  return true;
}
