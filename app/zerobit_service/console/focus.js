// Keeps the keyboard focus, and text that is being typed, while a view is rendered again.

const FOCUSABLE_SELECTOR = "a[href], button:enabled, input:not([tabindex]), select, textarea, summary";
const mainElement = document.querySelector("main");
let lostFocus = null;

const listFocusableElements = () => [...mainElement.querySelectorAll(FOCUSABLE_SELECTOR)];
const getElementKey = (element) => `${element.tagName} ${element.ariaLabel ?? element.firstChild?.textContent}`;

/** Whether the focused element has been removed, and its replacement is still loading. */
export const isFocusPending = () => lostFocus !== null;
export const forgetFocus = () => (lostFocus = null);

/**
 * Call this just before the view is replaced. With `keepText`, the focused field's text is restored too.
 * With `isSameContent`, the focus falls back to the element at the same index if its own is gone.
 */
export function rememberFocus({ keepText, isSameContent }) {
  const element = document.activeElement;
  const index = listFocusableElements().indexOf(element);
  if (index < 0 || (element.matches(".card") && !isSameContent)) return;
  const { value, selectionStart, selectionEnd } = element;
  const getFallback = element.closest(".pagination")
    ? () => mainElement.querySelector(".pagination a")
    : () => isSameContent && (listFocusableElements()[index] ?? listFocusableElements().at(-1));
  lostFocus = { key: getElementKey(element), getFallback, keepText, value, selectionStart, selectionEnd };
}

/** Call this whenever content has been inserted, and with `isComplete` once nothing more is loading. */
export function restoreFocus(isComplete = false) {
  if (![document.body, mainElement].includes(document.activeElement)) forgetFocus();
  if (!lostFocus) return;
  const { key, getFallback, keepText, value, selectionStart, selectionEnd } = lostFocus;
  const element = listFocusableElements().find((candidate) => getElementKey(candidate) === key);
  if (element || isComplete) forgetFocus();
  (element || (isComplete && getFallback()) || null)?.focus({ preventScroll: true });
  if (!element || typeof selectionStart !== "number") return;
  if (keepText) {
    element.value = value;
    element.dispatchEvent(new InputEvent("input", { bubbles: true, inputType: "insertText" }));
  }
  element.setSelectionRange(selectionStart, selectionEnd);
}
