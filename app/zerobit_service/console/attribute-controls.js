// Controls for the draft's attributes. Each is {element, updateElement}; `updateElement` applies the current draft.

import { createButton, createElement, createField, setChildren } from "./dom.js";
import {
  forgetAttribute,
  getAttributeFraction,
  groupAttributeNames,
  isAttributePresent,
  isExplicitAttribute,
  parseAttributeName,
  toggleAttribute,
  updateDraft,
} from "./draft.js";
import { state } from "./state.js";
import { formatPercent, isPrefixMatch } from "./text.js";

const MAX_EXPANDED_ATTRIBUTES = 40; // With more attributes, the groups are initially collapsed.

export function formatAttributeLabel(name) {
  const { group, value } = parseAttributeName(name);
  return group ? `${group}: ${value}` : value;
}

function createAttributeGroup(title, names, isExpanded) {
  const chips = names.map((name) =>
    createButton(".chip", parseAttributeName(name).value, () => toggleAttribute(name), {
      "aria-label": formatAttributeLabel(name),
    }),
  );
  const selectionLabel = createElement("span.selected-values");
  const summary = createElement("summary", {}, createElement("span.title", {}, title), selectionLabel);
  const element = createElement("details.group", { open: isExpanded }, summary, createElement("div.chips", {}, chips));
  return { names, chips, selectionLabel, element };
}

function updateChip(chip, name) {
  const fraction = getAttributeFraction(name);
  chip.ariaPressed = String(isAttributePresent(name));
  chip.classList.toggle("explicit", isExplicitAttribute(name));
  chip.style.setProperty("--value", formatPercent(fraction ?? 0));
  chip.title = fraction === null ? "Unknown" : formatPercent(fraction);
}

/** A filterable list of attribute groups, with a toggle button for each attribute. */
export function createAttributeToggles() {
  const namesByGroup = groupAttributeNames();
  const attributeCount = state.model.attribute_names.length;
  const isExpandedByDefault = attributeCount <= MAX_EXPANDED_ATTRIBUTES || namesByGroup.size === 1;
  const fallbackTitle = namesByGroup.size > 1 ? "other" : "attributes";
  const groups = [...namesByGroup].map(([title, names]) =>
    createAttributeGroup(title || fallbackTitle, names, isExpandedByDefault),
  );
  const groupElements = groups.map(({ element }) => element);
  const noMatchMessage = createElement("p.muted", { hidden: true }, "No attribute has those words.");
  const filterInput = createField("input", "Find an attribute", {
    type: "search",
    placeholder: `Find among ${attributeCount} attributes`,
  });

  filterInput.oninput = () => {
    const query = filterInput.value;
    for (const { element, names, chips } of groups) {
      chips.forEach((chip, index) => (chip.hidden = !isPrefixMatch(formatAttributeLabel(names[index]), query)));
      element.hidden = chips.every((chip) => chip.hidden);
      element.open = isExpandedByDefault || query.trim() !== "";
    }
    noMatchMessage.hidden = groupElements.some((element) => !element.hidden);
  };

  function updateElement() {
    for (const { names, chips, selectionLabel } of groups) {
      chips.forEach((chip, index) => updateChip(chip, names[index]));
      const selectedValues = names.filter(isAttributePresent).map((name) => parseAttributeName(name).value);
      selectionLabel.textContent = selectedValues.join(", ");
    }
  }

  const groupList = createElement("div.groups", {}, groupElements, noMatchMessage);
  return { element: createElement("div.stack.controls", {}, filterInput, groupList), updateElement };
}

function formatAttributeFraction(fraction) {
  if (fraction === 1) return "yes";
  return fraction === 0 ? "no" : formatPercent(fraction);
}

/** Lists the explicit attributes, and the values of a class that is being edited: if many, only the present ones. */
function listStatedAttributes() {
  const { draft, model } = state;
  const hasBaseValue = (name) => draft.savedName && (draft.baseAttributes?.[name]?.[1] ?? null) !== null;
  const baseNames = model.attribute_names.filter(hasBaseValue);
  const listedNames = baseNames.length > MAX_EXPANDED_ATTRIBUTES ? baseNames.filter(isAttributePresent) : baseNames;
  const explicitNames = Object.keys(draft.explicitAttributes).filter((name) => model.attribute_names.includes(name));
  return [...new Set([...listedNames, ...explicitNames])];
}

const getSliderRenderKey = (explicitAttributes) => JSON.stringify([explicitAttributes, state.draft.baseAttributes]);

/** A slider for the fraction of each stated attribute. */
export function createAttributeSliders() {
  const element = createElement("ul.attribute-sliders", { "aria-label": "Stated attributes", tabIndex: -1 });
  let lastRenderKey = "";

  function renderSliderRow(name) {
    const label = formatAttributeLabel(name);
    const fraction = getAttributeFraction(name);
    const valueLabel = createElement("span.value", {}, formatAttributeFraction(fraction));
    const slider = createElement("input", {
      type: "range",
      min: 0,
      max: 1,
      step: 0.05,
      value: fraction,
      "aria-label": `How much ${label}`,
    });
    slider.oninput = () => {
      valueLabel.textContent = formatAttributeFraction(slider.valueAsNumber);
      const explicitAttributes = { ...state.draft.explicitAttributes, [name]: slider.valueAsNumber };
      lastRenderKey = getSliderRenderKey(explicitAttributes); // Re-rendering would replace the slider during the drag.
      updateDraft({ explicitAttributes });
    };
    const handleRemove = () => {
      element.focus(); // Keep the focus in the list when the button is removed.
      forgetAttribute(name);
    };
    const removeButton = createButton(".subtle", "×", handleRemove, { "aria-label": `Forget ${label}` });
    return createElement("li", {}, createElement("span", {}, label), slider, valueLabel, removeButton);
  }

  function updateElement() {
    const renderKey = getSliderRenderKey(state.draft.explicitAttributes);
    if (renderKey === lastRenderKey) return;
    lastRenderKey = renderKey;
    setChildren(element, listStatedAttributes().map(renderSliderRow));
  }

  return { element, updateElement };
}
