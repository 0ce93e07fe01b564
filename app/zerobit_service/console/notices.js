// User feedback: toast notices (one at a time), error reporting for event handlers, and modal dialogs.

import { createButton, createElement, createForm, setChildren } from "./dom.js";

const SUCCESS_NOTICE_DURATION_MS = 12_000;
const noticeContainer = document.querySelector("#notices");
let dismissTimer;
let lastErrorTime = -Infinity;

/** Whether an error was shown after `time`, from `performance.now`. An earlier action's success must not hide it. */
export const hasErrorSince = (time) => lastErrorTime > time;

export const dismissNotice = () => setChildren(noticeContainer);

/**
 * `severity` is "success", "warning" or "error"; only a success notice is dismissed automatically.
 * The optional `action`, {label, onClick}, adds a button.
 */
export function showNotice(severity, message, action) {
  const runAction = () => {
    dismissNotice();
    action.onClick();
  };
  const actionButton = action && createButton("", action.label, runAction);
  const dismissButton = createButton(".subtle", "×", dismissNotice, { "aria-label": "Dismiss" });
  const role = severity === "error" ? "alert" : "status";
  const content = [createElement("span", {}, message), actionButton, dismissButton];
  setChildren(noticeContainer, createElement(`div.notice.${severity}`, { role }, content));
  clearTimeout(dismissTimer);
  if (severity === "error") lastErrorTime = performance.now();
  if (severity === "success") dismissTimer = setTimeout(dismissNotice, SUCCESS_NOTICE_DURATION_MS);
}

/** Wraps `callback` in an event handler that shows errors as notices and ignores events while it is running. */
export function createActionHandler(callback) {
  let isRunning = false;
  return async (...args) => {
    const isRepeatedClick = args[0]?.detail > 1;
    if (isRunning || isRepeatedClick) return;
    isRunning = true;
    document.body.classList.add("busy");
    try {
      await callback(...args);
    } catch (error) {
      showNotice("error", error.message);
    } finally {
      isRunning = false;
      document.body.classList.remove("busy");
    }
  };
}

/** A collapsed list of `messages`, for a notice. */
export function createMessageList(title, messages) {
  const items = messages.map((message) => createElement("li", {}, message));
  return createElement("details", {}, createElement("summary", {}, title), createElement("ul.messages", {}, items));
}

/**
 * Resolves to the key of the chosen entry of `choices`, which maps keys to button labels, or null if the user cancels.
 * `children` are inserted between the title and the buttons.
 */
export function showChoiceDialog(title, choices, ...children) {
  const { promise, resolve } = Promise.withResolvers();
  // The close event would come later, after a quickly typed key had reached the page.
  const closeDialog = (choice) => {
    dialog.close();
    dialog.remove();
    resolve(choice);
  };
  const buttons = Object.entries(choices).map(([value, label], index) =>
    createElement(index ? "button" : "button.primary", { value }, label),
  );
  const cancelButton = createButton("", buttons.length ? "Cancel" : "Close", () => closeDialog(null));
  const buttonRow = createElement("div.row.wrap", {}, buttons, cancelButton);
  const handleSubmit = ({ submitter }) => closeDialog(submitter.value);
  const form = createForm(".stack", handleSubmit, createElement("h2", {}, title), children, buttonRow);
  const dialog = createElement("dialog", { "aria-label": title, onclose: () => closeDialog(null) }, form);
  document.body.append(dialog);
  dialog.showModal();
  return promise;
}

/** Resolves to whether the user confirmed. */
export const showConfirmDialog = async (title, confirmLabel, ...children) =>
  (await showChoiceDialog(title, { confirm: confirmLabel }, children)) !== null;
