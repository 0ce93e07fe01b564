// Dialogs in which the user chooses one class, or several.

import { createAutocomplete, createElement, createField } from "./dom.js";
import { showConfirmDialog } from "./notices.js";
import { findClassByName, state } from "./state.js";
import { isPrefixMatch, toComparisonKey } from "./text.js";

/** Returns the unique match for `query` by exact name, else comparison key, else token prefixes; or undefined. */
export function findClassByQuery(query) {
  const keyMatches = state.classes.filter(({ name }) => toComparisonKey(name) === toComparisonKey(query));
  const candidates = keyMatches.length ? keyMatches : state.classes.filter(({ name }) => isPrefixMatch(name, query));
  return findClassByName(query) ?? (candidates.length === 1 ? candidates[0] : undefined);
}

/** Resolves to a class's name, or null if the user cancels. */
export async function promptForClass(title, confirmLabel) {
  const classNames = state.classes.map(({ name }) => name);
  const [input, datalist] = createAutocomplete("Class", classNames, { required: true });
  const instruction = "Type enough of a class's name to tell it from the others.";
  const hint = createElement("p.muted", { "aria-live": "polite" }, instruction);
  let matchedName;
  input.oninput = () => {
    matchedName = findClassByQuery(input.value)?.name;
    input.setCustomValidity(matchedName ? "" : "No one class has that name.");
    hint.textContent = matchedName ?? "Keep typing, or pick from the list.";
  };
  return (await showConfirmDialog(title, confirmLabel, input, datalist, hint)) ? matchedName : null;
}

/** Resolves to the checked classes' names, or null if the user cancels. */
export async function promptForClasses(title, initialNames) {
  const options = [...new Set([...initialNames, ...state.classes.map(({ name }) => name)])].map((name) => {
    const checkbox = createElement("input", { type: "checkbox", checked: initialNames.includes(name) });
    return { name, checkbox, label: createElement("label.option", {}, checkbox, name) };
  });
  const filterInput = createField("input", "Find a class", { type: "search" });
  filterInput.oninput = () => {
    for (const { name, label } of options) label.hidden = !isPrefixMatch(name, filterInput.value);
  };
  const list = createElement(
    "div.options",
    {},
    options.map(({ label }) => label),
  );
  if (!(await showConfirmDialog(title, "Confirm", filterInput, list))) return null;
  return options.filter(({ checkbox }) => checkbox.checked).map(({ name }) => name);
}
