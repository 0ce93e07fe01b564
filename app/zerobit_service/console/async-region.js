// Page regions whose content is loaded asynchronously.

import { createElement, setChildren } from "./dom.js";
import { restoreFocus } from "./focus.js";
import { showNotice } from "./notices.js";
import { requestRender } from "./state.js";

const pendingLoads = new Set();

export const abortPendingLoads = () => pendingLoads.forEach(({ abortController }) => abortController.abort());

/** Also waits for loads that start in the meantime. */
export async function waitForPendingLoads() {
  while (pendingLoads.size) await Promise.all([...pendingLoads].map(({ completion }) => completion));
}

function showLoadError(error) {
  const isRetryable = !(error.status >= 404 && error.status < 500); // A network error has no status.
  showNotice("error", error.message, isRetryable && { label: "Try again", onClick: requestRender });
}

/** Keeps its previous content, dimmed, until the latest load completes. A failed load empties it and shows a notice. */
export class AsyncRegion {
  element = createElement("div.region");
  #abortController = null;

  /** Aborts the previous load and returns the region's element. `renderContent(signal)` resolves to its children. */
  loadContent(renderContent) {
    this.#abortController?.abort();
    this.#abortController = new AbortController();
    const { signal } = this.#abortController;
    const pendingLoad = { abortController: this.#abortController };
    this.element.setAttribute("aria-busy", "true");
    pendingLoad.completion = renderContent(signal)
      .catch((error) => {
        if (!signal.aborted) showLoadError(error);
      })
      .then((content) => {
        pendingLoads.delete(pendingLoad);
        if (signal.aborted) return;
        this.element.removeAttribute("aria-busy");
        setChildren(this.element, content);
        restoreFocus();
      });
    pendingLoads.add(pendingLoad);
    return this.element;
  }
}

/** Returns the element of a region that is loaded once. */
export const renderAsyncRegion = (renderContent) => new AsyncRegion().loadContent(renderContent);
