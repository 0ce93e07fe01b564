// Controls that start, list and cancel background jobs on the server.

import { getJson } from "./api.js";
import { createButton, createElement, createMeter, setChildren } from "./dom.js";
import { createActionHandler } from "./notices.js";
import { canAdminister, state, updateState } from "./state.js";
import { formatCount, formatPercent } from "./text.js";
import { enqueueWrite } from "./writes.js";

const MAX_LISTED_JOBS = 8;
const JOB_TITLES = {
  audit: "Drawing an audit",
  revert: "Reverting",
  learn: "Learning",
  retrain: "Retraining",
  swap_model: "Swapping the model",
  refit_hash: "Refitting the codes",
  import: "Importing",
  export: "Exporting",
  backup: "Backing up",
  compact: "Compacting",
};

export const getJobTitle = ({ kind }) => JOB_TITLES[kind] ?? kind;
const isRunning = (job) => job.state === "running";

const createJobRequestHandler = (method, path) =>
  createActionHandler(async () => {
    await enqueueWrite(method, path, method === "POST" ? {} : undefined);
    updateState(await getJson("jobs"));
  });

export const createLearnButton = () =>
  canAdminister() && createButton("", "Learn from the items now", createJobRequestHandler("POST", "learn?wait=false"));

export const createRetrainButton = () =>
  canAdminister() && createButton(".primary", "Retrain", createJobRequestHandler("POST", "retrain?wait=false"));

function formatJobResult({ kind, state: jobState, result, error }) {
  if (jobState === "cancelled") return "Cancelled. Nothing changed.";
  if (jobState !== "done") return error.message;
  if (kind === "learn") return `Moved ${formatCount(result.classes, "class", "classes")} toward their items.`;
  if (kind !== "retrain") return "Done.";
  const { low, high } = result.difference;
  return [
    `The old model got ${result.old_accuracy.toFixed(1)}% right and the new one ${result.new_accuracy.toFixed(1)}%,`,
    `a gain of ${low.toFixed(1)} to ${high.toFixed(1)} points at 95% confidence.`,
    result.measured_on,
    result.swap ? "The new one is in use." : "The old one stays.",
    ...result.notes,
  ].join(" ");
}

function renderJob(job) {
  const startTime = new Date(1000 * job.started).toLocaleTimeString();
  const title = createElement("strong", {}, getJobTitle(job), " ", createElement("span.muted", {}, startTime));
  if (!isRunning(job)) return createElement(`li.${job.state}`, {}, title, createElement("p", {}, formatJobResult(job)));
  const cancelButton = createButton(".subtle.danger", "Cancel", createJobRequestHandler("DELETE", `jobs/${job.id}`), {
    "aria-label": `Cancel ${getJobTitle(job)}`,
  });
  return createElement(
    "li",
    {},
    createElement("div.row.space-between", {}, title, cancelButton),
    createElement("p", {}, `${job.stage}, ${formatPercent(job.progress)}`),
    createMeter(job.progress),
  );
}

/** Returns {element, updateElement}. `updateElement` re-renders the list if `state.jobs` has changed. */
export function createJobList() {
  const element = createElement("ul.panel.jobs");
  let lastRenderKey;

  function updateElement() {
    const renderKey = JSON.stringify(state.jobs);
    if (renderKey === lastRenderKey) return;
    lastRenderKey = renderKey;
    const jobs = state.jobs.toSorted((a, b) => isRunning(b) - isRunning(a)).slice(0, MAX_LISTED_JOBS);
    setChildren(
      element,
      jobs.length ? jobs.map(renderJob) : createElement("li.muted", {}, "Nothing has run since the server started."),
    );
  }

  return { element, updateElement };
}
