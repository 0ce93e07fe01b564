// A grid of items that can be selected and labeled with the pointer or the keyboard.

import { renderCard, renderGrid, showItemDialog } from "./cards.js";
import { createButton, createElement } from "./dom.js";
import { startDraft } from "./draft.js";
import { isFocusPending } from "./focus.js";
import * as labeling from "./labeling.js";
import { showNotice } from "./notices.js";
import { canAdminister, canLabel, navigateTo } from "./state.js";
import { enqueueTask } from "./writes.js";

async function startDraftFromItems(items) {
  const isStarted = await startDraft({ exampleIds: items.map(({ id }) => id), hasUnsavedChanges: true });
  if (isStarted) navigateTo("#describe");
}

const openItem = ([item]) => showItemDialog(item);

// Each applyToItems(items, targetClassName) resolves to a truthy value once it has queued a change to the items.
const COMMANDS = [
  { key: "y", label: "Confirm", applyToItems: labeling.confirmItems, isAllowed: canLabel },
  { key: "s", label: "As suggested", applyToItems: labeling.acceptSuggestions, isAllowed: canLabel },
  { key: "n", label: "Reject", applyToItems: labeling.rejectItems, isAllowed: canLabel },
  { key: "c", label: "Correct", applyToItems: labeling.correctItems, isAllowed: canLabel },
  { key: "-", label: "No class", applyToItems: labeling.markAsNoClass, isAllowed: canLabel },
  { key: "0", label: "Clear", applyToItems: labeling.clearLabels, isAllowed: canLabel },
  { key: "o", label: "Open", applyToItems: openItem, isAllowed: () => true },
  { key: "m", label: "Make a class", applyToItems: startDraftFromItems, isAllowed: canAdminister },
  { key: "delete", label: "Remove", applyToItems: labeling.deleteItems, isAllowed: canAdminister },
];
const handlersByGrid = new WeakMap();
const findGridHandlers = () => handlersByGrid.get(document.querySelector("main:not([inert]) .selectable-grid"));

addEventListener("keydown", (event) => {
  const isTyping = event.target.closest("input:not([type=checkbox]), textarea, select, dialog") !== null;
  if (isTyping || isFocusPending() || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (event.repeat && !key.startsWith("arrow")) return;
  if (key === "u") labeling.undoLastDecision();
  else if (findGridHandlers()?.handleKey(key, event)) event.preventDefault();
});
addEventListener("itemschange", ({ detail }) => findGridHandlers()?.handleItemsChange(detail));

const getCheckbox = (cell) => cell.firstChild;
const getCard = (cell) => cell.lastChild;

const renderShortcutLabel = (key, label) => [
  label,
  createElement("kbd", { "aria-hidden": "true" }, key === "delete" ? "Del" : key.toUpperCase()),
];

/**
 * Confirm and Reject apply to `targetClassName`, by default each item's confirmed or predicted class.
 * With `onQueueEmpty`, the grid is a queue: labeled items are removed. The callback runs in the write queue when none
 * remains, and later writes wait for it. `excludedKeys` are those of the commands that do not apply.
 */
export function renderSelectableGrid(
  items,
  { targetClassName, onQueueEmpty, excludedKeys = ["s"], hidePredictions } = {},
) {
  const isQueue = Boolean(onQueueEmpty);
  const commands = COMMANDS.filter(({ key, isAllowed }) => isAllowed() && !excludedKeys.includes(key));
  const itemsByCell = new Map();
  const grid = renderGrid(items.map(renderCell));
  const selectionLabel = createElement("span.muted");
  const getCells = () => [...grid.children];
  const getSelectedCells = () => getCells().filter((cell) => getCheckbox(cell).checked);
  const findCell = (id) => getCells().find((cell) => itemsByCell.get(cell).id === id);
  let activeCell = isQueue ? grid.firstChild : null;

  function renderCell(storedItem) {
    const item = hidePredictions ? { ...storedItem, predicted: null } : storedItem;
    const checkbox = createElement("input.item-checkbox", {
      type: "checkbox",
      tabIndex: -1,
      "aria-label": `Select ${item.id}`,
    });
    const cell = createElement("li", {}, checkbox, renderCard(item, Boolean(targetClassName)));
    checkbox.onclick = (event) => {
      if (event.shiftKey) setRangeChecked(activeCell ?? cell, cell, checkbox.checked);
      setActiveCell(cell);
    };
    cell.addEventListener("focusin", (event) => {
      if (event.target !== checkbox) setActiveCell(cell);
    });
    itemsByCell.set(cell, item);
    return cell;
  }

  function setRangeChecked(anchorCell, clickedCell, isChecked) {
    const cells = getCells();
    const [firstIndex, lastIndex] = [cells.indexOf(anchorCell), cells.indexOf(clickedCell)].sort((a, b) => a - b);
    for (const cell of cells.slice(firstIndex, lastIndex + 1)) getCheckbox(cell).checked = isChecked;
  }

  function setActiveCell(newActiveCell) {
    activeCell = newActiveCell;
    for (const cell of getCells()) cell.classList.toggle("active", cell === activeCell);
    updateToolbar();
  }

  function updateToolbar() {
    const selectedCount = getSelectedCells().length;
    if (selectedCount) selectionLabel.textContent = `${selectedCount} selected`;
    else selectionLabel.textContent = activeCell ? "This item" : "Select items";
    for (const button of commandButtons) button.disabled = !activeCell && !selectedCount;
  }

  /** Without a `cell`, the active cell is unchanged unless it has been removed from the document. */
  function focusCell(cell) {
    if (cell) getCard(cell).focus();
    setActiveCell(cell ?? (activeCell?.isConnected ? activeCell : null));
  }

  /** The focus moves on at once, so each of several rapid key presses applies to the item that is outlined. */
  async function runCommand({ applyToItems }) {
    const selectedCells = getSelectedCells();
    const targetCells = selectedCells.length ? selectedCells : [activeCell].filter(Boolean);
    const targetItems = targetCells.map((cell) => itemsByCell.get(cell));
    try {
      if (!(targetItems.length && (await applyToItems(targetItems, targetClassName)))) return focusCell(activeCell);
    } catch (error) {
      return showNotice("error", error.message);
    }
    const decidedCells = targetItems.map(({ id }) => findCell(id)).filter(Boolean);
    const nextCell = decidedCells.at(-1)?.nextSibling;
    for (const cell of decidedCells) {
      getCheckbox(cell).checked = false;
      cell.classList.add("saving");
      if (isQueue) cell.remove();
    }
    focusCell(nextCell ?? grid.lastChild);
    if (!grid.firstChild) enqueueTask(() => !grid.firstChild && grid.isConnected && onQueueEmpty());
  }

  /** Shows the stored state of the items `ids`. An item returns to a queue if its decision failed or was undone. */
  function handleItemsChange({ ids, updatedItems, outcome }) {
    for (const id of ids.toReversed()) {
      const [cell, item] = [findCell(id), updatedItems.find((candidate) => candidate.id === id)];
      const newCell = item && renderCell(item);
      const successor = newCell ?? cell?.nextSibling ?? cell?.previousSibling;
      const hadFocus = cell?.contains(document.activeElement);
      if (!cell && newCell && isQueue && outcome !== "saved") grid.prepend(newCell);
      cell?.replaceWith(...(newCell ? [newCell] : []));
      if (cell && cell === activeCell) setActiveCell(successor);
      if (hadFocus) focusCell(successor);
    }
    if (outcome === "undone" && !document.querySelector("dialog, input:focus, textarea:focus")) {
      focusCell(findCell(ids[0]));
    } else if (isQueue && !activeCell) {
      setActiveCell(grid.firstChild);
    }
  }

  function toggleSelectAll() {
    const isAllSelected = getSelectedCells().length === getCells().length;
    for (const cell of getCells()) getCheckbox(cell).checked = !isAllSelected;
    setActiveCell(activeCell);
  }

  function moveFocus(indexOffset) {
    const cells = getCells();
    focusCell(cells[activeCell ? cells.indexOf(activeCell) + indexOffset : 0]);
  }

  /** Returns whether `key` was handled. */
  function handleKey(key, event) {
    const columnCount = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
    const indexOffset = { arrowleft: -1, arrowright: 1, arrowup: -columnCount, arrowdown: columnCount }[key];
    const command = commands.find((candidate) => candidate.key === key);
    const isToggleKey = key === "x" || (key === " " && event.target.closest(".card") !== null);
    if (command) runCommand(command);
    else if (key === "a") toggleSelectAll();
    else if (indexOffset && (activeCell || indexOffset === 1)) moveFocus(indexOffset);
    else if (isToggleKey && activeCell) getCheckbox(activeCell).click();
    else return false;
    return true;
  }

  function createCommandButton(command) {
    const { key, label } = command;
    const handleClick = (event) => {
      const isRepeatedClick = event.detail > 1;
      if (!isRepeatedClick) runCommand(command);
    };
    return createButton(key === "y" ? ".primary" : "", renderShortcutLabel(key, label), handleClick, {
      "aria-keyshortcuts": key,
    });
  }

  const commandButtons = commands.map(createCommandButton);
  const toolbar = createElement(
    "div.toolbar",
    { role: "toolbar", "aria-label": "Decide" },
    selectionLabel,
    commandButtons,
    createButton(".subtle", renderShortcutLabel("a", "All"), toggleSelectAll),
    canLabel() && createButton(".subtle", renderShortcutLabel("u", "Undo last"), labeling.undoLastDecision),
  );
  const container = createElement("div.selectable-grid.stack", {}, toolbar, grid);
  handlersByGrid.set(container, { handleKey, handleItemsChange });
  setActiveCell(activeCell);
  return container;
}
