// The draft (an unsaved class): its creation, its attribute values, and the registration request built from it.

import { buildClassPath, getJson } from "./api.js";
import { createElement } from "./dom.js";
import { showConfirmDialog } from "./notices.js";
import { createEmptyDraft, findClassByName, state, updateState } from "./state.js";
import { waitForUploads } from "./uploads.js";

const MAX_SAMPLED_CLASSES = 16;
const ATTRIBUTE_PRESENCE_THRESHOLD = 0.5;

export const updateDraft = (changes) => updateState({ draft: { ...state.draft, ...changes, hasUnsavedChanges: true } });

/** Applies `changes` after a write. If the draft then equals the stored class, saving it again sends nothing. */
export function markDraftSaved(changes) {
  updateState({ draft: { ...state.draft, ...changes } });
  const savedRegistration = state.draft.hasUnsavedChanges ? null : JSON.stringify(buildRegistration());
  updateState({ draft: { ...state.draft, savedRegistration } });
}

/** Replaces the draft. Resolves to false if it has unsaved changes and the user declines to discard them. */
export async function startDraft(initialFields) {
  await waitForUploads(); // An example that is being uploaded belongs to the current draft.
  if (state.draft.hasUnsavedChanges) {
    const warning = "The class that you were describing has changes that are not saved.";
    const isConfirmed = await showConfirmDialog(
      "Discard your draft?",
      "Discard",
      createElement("p.muted", {}, warning),
    );
    if (!isConfirmed) return false;
  }
  updateState({ draft: { ...createEmptyDraft(), ...initialFields } });
  return true;
}

/** Starts a draft with the current values of `className`. If `isEditing`, saving overwrites that class. */
export async function startDraftFromClass(className, isEditing = false) {
  const { attributes, fractions, text, version } = await getJson(buildClassPath(className));
  const entries = state.model.attribute_names.map((name, index) => [name, [attributes[index], fractions[index]]]);
  const hasAttributes = attributes.some((value) => value !== null);
  const isStarted = await startDraft({
    sourceClassName: className,
    baseAttributes: hasAttributes ? Object.fromEntries(entries) : null,
    text: text ?? "",
  });
  if (isStarted && isEditing) markDraftSaved({ name: className, savedName: className, savedVersion: version });
  return isStarted;
}

/** Splits "has_wing_color::blue" or "color: red" into {group, value}. Any other name has the group "". */
export function parseAttributeName(name) {
  const [, group = "", value = name] = name.match(/^(.+?)(?:::|: )(.+)$/s) ?? [];
  return { group: group.replaceAll("_", " ").replace(/^has /, ""), value: value.replaceAll("_", " ") };
}

export const groupAttributeNames = () =>
  Map.groupBy(state.model.attribute_names, (name) => parseAttributeName(name).group);

function isOneHot(attributeNames, { fractions }) {
  const nonzeroFractions = attributeNames
    .map((name) => fractions[state.model.attribute_names.indexOf(name)])
    .filter((fraction) => fraction > 0.01);
  return nonzeroFractions.length === 1 && nonzeroFractions[0] > 0.99;
}

/** Sets `state.exclusiveGroups` to the attribute groups that are one-hot in every sampled seen class. */
export async function detectExclusiveGroups(signal) {
  if (state.exclusiveGroups || !state.model.named_attributes) return;
  const seenClasses = state.classes.filter(({ seen }) => seen);
  const stride = Math.ceil(seenClasses.length / MAX_SAMPLED_CLASSES);
  const sampledNames = seenClasses.filter((_, index) => index % stride === 0).map(({ name }) => name);
  const sampledClasses = await Promise.all(sampledNames.map((name) => getJson(buildClassPath(name), {}, signal)));
  const isExclusive = ([group, names]) =>
    group && sampledClasses.length && sampledClasses.every((sampledClass) => isOneHot(names, sampledClass));
  const entries = [...groupAttributeNames()]
    .filter(isExclusive)
    .flatMap(([, names]) => names.map((name) => [name, names]));
  updateState({ exclusiveGroups: new Map(entries) });
}

const getExclusiveGroup = (name) => state.exclusiveGroups?.get(name) ?? [];

const hasSelectionInExclusiveGroup = (name) =>
  getExclusiveGroup(name).some((member) => state.draft.explicitAttributes[member] >= ATTRIBUTE_PRESENCE_THRESHOLD);

export const isExplicitAttribute = (name) => Object.hasOwn(state.draft.explicitAttributes, name);

/** Returns the draft's value of attribute `name` in [0, 1], or null if it is unknown. */
export function getAttributeFraction(name) {
  if (isExplicitAttribute(name)) return state.draft.explicitAttributes[name];
  if (hasSelectionInExclusiveGroup(name)) return 0;
  const [, baseFraction] = state.draft.baseAttributes?.[name] ?? [];
  return baseFraction ?? null;
}

export const isAttributePresent = (name) => getAttributeFraction(name) >= ATTRIBUTE_PRESENCE_THRESHOLD;

export function unsetAttributes(...names) {
  const remainingEntries = Object.entries(state.draft.explicitAttributes).filter(([name]) => !names.includes(name));
  updateDraft({ explicitAttributes: Object.fromEntries(remainingEntries) });
}

/** Makes the attribute unknown, also if the source class has a value for it. */
export function forgetAttribute(name) {
  const { baseAttributes } = state.draft;
  updateDraft({ baseAttributes: baseAttributes && { ...baseAttributes, [name]: [null, null] } });
  unsetAttributes(name);
}

/** Unsets an explicit attribute. Otherwise inverts it; selecting it unsets the rest of its exclusive group. */
export function toggleAttribute(name) {
  if (isExplicitAttribute(name)) return unsetAttributes(name);
  const fraction = isAttributePresent(name) ? 0 : 1;
  if (fraction) unsetAttributes(...getExclusiveGroup(name));
  updateDraft({ explicitAttributes: { ...state.draft.explicitAttributes, [name]: fraction } });
}

export const countInheritedExamples = () => findClassByName(state.draft.sourceClassName)?.examples ?? 0;

/** Returns the request body that is used both to preview and to save the draft, or null if the draft is empty. */
export function buildRegistration() {
  const { draft, model } = state;
  const attributeEntries = model.attribute_names
    .filter((name) => isExplicitAttribute(name) || hasSelectionInExclusiveGroup(name))
    .map((name) => [name, getAttributeFraction(name)]);
  const baseValues = model.attribute_names.map((name) => draft.baseAttributes?.[name]?.[0] ?? null);
  const registration = {
    ...(attributeEntries.length && { attributes: Object.fromEntries(attributeEntries) }),
    ...(baseValues.some((value) => value !== null) && { base: baseValues }),
    ...(model.words && draft.text.trim() && { text: draft.text.trim() }),
    ...(draft.exampleIds.length && { items: draft.exampleIds }),
    ...(countInheritedExamples() && { examples_from: draft.sourceClassName }),
  };
  if (Object.keys(registration).length) return registration;
  // A model that embeds text can use the class name as the description.
  return model.words && draft.name.trim() ? { text: draft.name.trim().replaceAll("_", " ") } : null;
}
