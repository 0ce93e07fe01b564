// Saves and renames classes. A name that is taken leads to a question, which offers to merge.

import { buildClassPath } from "./api.js";
import { createElement, createRouteLink } from "./dom.js";
import { showChoiceDialog, showNotice } from "./notices.js";
import { refreshState, state } from "./state.js";
import { createRandomId, sanitizeName, toComparisonKey } from "./text.js";
import { enqueueTask, enqueueWrite, sendWrite } from "./writes.js";

const NEAR_DUPLICATE_SIMILARITY = 0.98;

function validateClassName(inputName) {
  const name = sanitizeName(inputName);
  if (!name) throw new Error("That name has no visible character. Type one.");
  if (name === "." || name === "..")
    throw new Error(`A class cannot be named “${name}”, which is a part of addresses.`);
  return name;
}

/** Returns the class, other than `currentName`, whose name is `name` or else nearly the same. */
function findConflictingClass(name, currentName) {
  const otherClasses = state.classes.filter((other) => other.name !== currentName);
  return (
    otherClasses.find((other) => other.name === name) ??
    otherClasses.find((other) => toComparisonKey(other.name) === toComparisonKey(name))
  );
}

/** Resolves to "merge", "replace", "separate" or null. */
function promptForResolution(name, conflictingName, canReplace) {
  const isSameName = name === conflictingName;
  const choices = { merge: "Merge into it" };
  if (!isSameName) choices.separate = "Make a second class";
  else if (canReplace) choices.replace = "Replace";
  const note = `Merging keeps what both have.${choices.replace ? " Replacing discards its description and examples." : ""}`;
  const title = `There is already a class named ${conflictingName}.`;
  return showChoiceDialog(title, choices, createElement("p.muted", {}, note));
}

/**
 * Gives a class the name `inputName`, and resolves to the resulting class, or null if the user cancels.
 * `writeClass(name, options)` and `mergeInto(name)` run in the write queue. `ifVersion` is 0 for an unused name.
 */
async function claimClassName(inputName, currentName, { canReplace, writeClass, mergeInto }) {
  const name = validateClassName(inputName);
  await refreshState(); // Another client may have registered the name since the last refresh.
  const conflictingClass = findConflictingClass(name, currentName);
  const resolution = conflictingClass ? await promptForResolution(name, conflictingClass.name, canReplace) : "separate";
  if (!resolution) return null;
  if (resolution === "merge") return enqueueTask(() => mergeInto(conflictingClass.name));
  try {
    return await enqueueTask(() =>
      writeClass(name, { ifVersion: resolution === "replace" ? conflictingClass.version : 0 }),
    );
  } catch (error) {
    if (!(error.status === 409 && error.message.startsWith("The deleted class"))) throw error;
  }
  const note = "Merging restores it, with its labels. Replacing discards its labels and registration.";
  const choices = { merge: "Restore and merge", replace: "Replace" };
  const choice = await showChoiceDialog("A deleted class has that name.", choices, createElement("p.muted", {}, note));
  if (choice === "replace") return enqueueTask(() => writeClass(name, { ifVersion: 0, replace: true }));
  return choice && enqueueTask(() => restoreClassOrLabels(name).then(() => mergeInto(name)));
}

/** A class that was deleted without its registration has only labels, which a registration by name takes over. */
async function restoreClassOrLabels(name) {
  const path = buildClassPath(name);
  await sendWrite("POST", `${path}/restore`, {}).catch((error) =>
    error.status === 404 && state.model.words ? sendWrite("PUT", path, { keep_labels: true }) : Promise.reject(error),
  );
}

const sendMerge = (name, targetName) => sendWrite("POST", `${buildClassPath(name)}/merge`, { into: targetName });

export const mergeClass = (name, targetName) => enqueueTask(() => sendMerge(name, targetName));

/** Registers a new class, as `claimClassName` does. The result has `isMerged` if it joined another class. */
export function createClass(inputName, registration) {
  const writeClass = (name, { ifVersion, replace }) =>
    sendWrite("PUT", buildClassPath(name), { ...registration, replace, if_version: ifVersion });
  async function mergeInto(targetName) {
    const temporaryName = `${targetName} (added ${createRandomId().slice(0, 4)})`;
    await writeClass(temporaryName, { ifVersion: 0 });
    return { ...(await sendMerge(temporaryName, targetName)), isMerged: true };
  }
  return claimClassName(inputName, null, { canReplace: true, writeClass, mergeInto });
}

/** Replaces the registration of the class `name`, unless its version is no longer `version`. */
export const updateClass = (name, version, registration) =>
  enqueueWrite("PUT", buildClassPath(name), { ...registration, if_version: version });

export function renameClass(oldName, inputName) {
  const writeClass = (name, { replace }) =>
    sendWrite("POST", `${buildClassPath(oldName)}/rename`, { to: name, replace });
  const mergeInto = async (targetName) => ({ ...(await sendMerge(oldName, targetName)), isMerged: true });
  return claimClassName(inputName, oldName, { canReplace: false, writeClass, mergeInto });
}

export function showClassSavedNotice({ name, nearest: [nearestClass], seen: isSeen, isMerged }) {
  const isNearDuplicate = !isSeen && nearestClass?.similarity > NEAR_DUPLICATE_SIMILARITY;
  const hasNoEffect = isSeen && !isMerged;
  showNotice(isNearDuplicate || hasNoEffect ? "warning" : "success", [
    "Saved ",
    createRouteLink("search", { class: name }, name),
    hasNoEffect
      ? ". It was trained on, so its predictions change only when you retrain. "
      : ". It is predicted from now on. ",
    isNearDuplicate && `It can hardly be told from ${nearestClass.class}: state how they differ.`,
  ]);
}
