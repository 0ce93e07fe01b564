// The stored examples of the class that is being edited, each of which can be removed.

import { getJson } from "./api.js";
import { renderGrid, renderThumbnail } from "./cards.js";
import { createButton, createElement } from "./dom.js";
import { markDraftSaved } from "./draft.js";
import { createActionHandler, showNotice } from "./notices.js";
import { refreshState, state } from "./state.js";
import { enqueueWrite } from "./writes.js";

const MAX_LISTED_EXAMPLES = 100;

export async function renderStoredExamples(className, signal) {
  const path = `examples/${encodeURIComponent(className)}`;
  const { examples, version } = await getJson(path, {}, signal);

  async function removeExample(index) {
    const savedClass = await enqueueWrite("POST", `${path}/remove`, { indices: [index], if_version: version });
    await refreshState();
    const { savedName, savedVersion } = state.draft;
    if (savedName === className && savedVersion === version) markDraftSaved({ savedVersion: savedClass.version });
    showNotice("success", `Removed an example of ${className}. History can restore it.`);
  }

  function renderExample({ item: itemId, text }, index) {
    const label = text ?? itemId ?? `Example ${index + 1}`;
    const card = createElement(
      "div.card",
      { title: label },
      state.model.pictures && itemId && renderThumbnail(itemId),
      createElement("span.text", {}, label),
    );
    const handleRemove = createActionHandler(() => removeExample(index));
    const removeButton = createButton(".remove-example", "×", handleRemove, { "aria-label": `Remove ${label}` });
    return createElement("li", {}, removeButton, card);
  }

  const note = examples.length > MAX_LISTED_EXAMPLES && ` (the first ${MAX_LISTED_EXAMPLES})`;
  return (
    examples.length > 0 && [
      createElement("h2", {}, "Saved examples", note),
      createElement("div.saved-examples", {}, renderGrid(examples.slice(0, MAX_LISTED_EXAMPLES).map(renderExample))),
    ]
  );
}
