// History view: the catalog's events, newest first, each of which can be reverted.

import { getJson } from "./api.js";
import { renderAsyncRegion } from "./async-region.js";
import { createButton, createElement, createEmptyState, createRouteLink } from "./dom.js";
import { createActionHandler, createMessageList, showConfirmDialog, showNotice } from "./notices.js";
import { canLabel, requestRender } from "./state.js";
import { formatCount, formatPercent } from "./text.js";
import { runJob } from "./writes.js";

const PAGE_SIZE = 50;
const MAX_NAMED_CLASSES = 5;

function formatLabels(labels) {
  if (!labels) return "deleted";
  const confirmation = labels.none ? "no class" : (labels.class ?? labels.classes?.join(", "));
  return confirmation ?? (labels.not.length ? `not ${labels.not.join(", ")}` : "no label");
}

function formatEventSummary(event) {
  const { operation, reverts, renamed, merged, policy, model, classes } = event;
  const counts = { labeled: "Labelled", deleted: "Deleted", restored: "Restored", erased: "Erased" };
  const classNames = classes?.slice(0, MAX_NAMED_CLASSES).join(", ") + (classes?.length > MAX_NAMED_CLASSES ? "…" : "");
  const classVerb = { delete_class: "Deleted", restore_class: "Restored" }[operation] ?? "Changed";
  const sentences = [
    reverts && `Reverted event ${reverts}`,
    model && (operation === "retrain" ? "Retrained the model" : "Replaced the model"),
    renamed && `Renamed ${renamed.before} to ${renamed.after}`,
    merged && `Merged ${merged.before} into ${merged.after}`,
    classes && !(renamed || merged || model) && `${classVerb} ${classNames}`,
    policy && (policy.after ? `Required a precision of ${formatPercent(policy.after)}` : "Removed the policy"),
    ...Object.entries(counts).map(([field, verb]) => event[field] && `${verb} ${formatCount(event[field], "item")}`),
  ];
  return `${sentences.filter(Boolean).join(". ") || operation}.`;
}

async function revertEvent(event) {
  const note = createElement("p.muted", {}, `${formatEventSummary(event)} Later changes are left alone.`);
  if (!(await showConfirmDialog(`Revert event ${event.id}?`, "Revert", note))) return;
  const { reverted, skipped, skipped_count: skippedCount } = await runJob(`history/${event.id}/revert`, {});
  const reasons = skipped.map((change) => [change.item ?? change.class, change.reason].filter(Boolean).join(": "));
  showNotice(skippedCount || !reverted ? "warning" : "success", [
    `Reverted ${formatCount(reverted, "change")}.`,
    skippedCount > 0 && createMessageList(`${skippedCount.toLocaleString("en")} left alone`, reasons),
  ]);
  requestRender();
}

function renderEvent(event) {
  const actor = event.automatic ? "automatic" : event.actor;
  const details = [`Event ${event.id}`, new Date(1000 * event.time).toLocaleString(), actor];
  const renderItemChange = ({ id, before, after }) =>
    createElement(
      "p.muted",
      {},
      createRouteLink("history", { item: id }, id),
      `: ${formatLabels(before)} → ${formatLabels(after)}`,
    );
  const revertControl = event.reverted_by
    ? createElement("span.muted", {}, `Reverted by event ${event.reverted_by}`)
    : canLabel() &&
      createButton(
        ".subtle",
        "Revert",
        createActionHandler(() => revertEvent(event)),
        { "aria-label": `Revert event ${event.id}` },
      );
  return createElement(
    "li",
    {},
    createElement("div.row.space-between", {}, createElement("strong", {}, formatEventSummary(event)), revertControl),
    createElement("p.muted", {}, details.filter(Boolean).join(" · ")),
    event.items.map(renderItemChange),
  );
}

async function renderEventPage({ item, class: className, cursor }, signal) {
  const query = { item, class: className, cursor };
  const { events, next_cursor: nextCursor } = await getJson("history", { ...query, limit: PAGE_SIZE }, signal);
  if (!events.length) return createEmptyState("No events");
  const links = [
    cursor && createRouteLink("history", { ...query, cursor: "" }, "← Newest"),
    nextCursor && createRouteLink("history", { ...query, cursor: nextCursor }, "Older →"),
  ];
  return [
    createElement("ul.panel.events", {}, events.map(renderEvent)),
    createElement("div.row.pagination", {}, links),
  ];
}

export function renderHistoryView(routeParameters) {
  const subject = routeParameters.item ?? routeParameters.class;
  return createElement(
    "div.stack.narrow",
    {},
    createElement("h1", {}, subject ? `History of ${subject}` : "History"),
    renderAsyncRegion((signal) => renderEventPage(routeParameters, signal)),
  );
}
