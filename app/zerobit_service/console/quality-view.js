// Quality view: the accuracy that an audit measures, and the precision policy. No other view shows such figures.

import { getJson } from "./api.js";
import { AsyncRegion } from "./async-region.js";
import { formatEstimate, renderInterval, renderPrecisionCurve } from "./charts.js";
import { buildRouteHash, createButton, createElement, createField, createForm, createRouteLink } from "./dom.js";
import { createActionHandler, showConfirmDialog } from "./notices.js";
import { canAdminister, navigateTo, requestRender, setStateListener, state } from "./state.js";
import { formatCount, formatPercent, insertWordBreaks } from "./text.js";
import { enqueueWrite, runJob } from "./writes.js";

const DEFAULT_AUDIT_SIZE = 300;
const DEFAULT_PRECISION = 0.95;
const MAX_WEAKEST_CLASSES = 8;

const renderSection = (title, ...children) =>
  createElement("section.panel.stack", {}, createElement("h2", {}, title), children);
const renderNote = (text) => createElement("p.muted", {}, text);

function renderAccuracy({ accuracy, micro_f1: microF1, no_class: noClassShare, measured_on: measuredOn, notes }) {
  return renderSection(
    "Accuracy",
    accuracy && [
      createElement("p.headline", {}, formatEstimate(accuracy), createElement("span.muted", {}, " at 95% confidence")),
      renderInterval(accuracy),
    ],
    microF1 && createElement("p", {}, `That is of the top class. Micro-F1 of all labels: ${formatEstimate(microF1)}.`),
    noClassShare?.estimate > 0 && createElement("p", {}, `Items of no class: ${formatEstimate(noClassShare)}.`),
    [measuredOn, ...notes].map(renderNote),
  );
}

function renderAuditControls({ audit, more_labels: labelBudgets }) {
  const sizeInput = createField("input.short", "Items to draw", {
    type: "number",
    min: 1,
    max: 10_000,
    required: true,
  });
  sizeInput.value = DEFAULT_AUDIT_SIZE;
  const handleDraw = createActionHandler(async () => {
    await runJob("audit", { size: sizeInput.valueAsNumber });
    navigateTo(buildRouteHash("review", { queue: "audit" }));
  });
  const handleEnd = createActionHandler(async () => {
    const warning = renderNote("Its labels return to training. A policy accepts nothing until the next audit.");
    if (!(await showConfirmDialog("End the audit?", "End it", warning))) return;
    await enqueueWrite("DELETE", "audit");
    requestRender();
  });
  const drawButton = createElement("button.primary", {}, audit ? "Draw more" : "Draw an audit");
  const formatBudget = ({ margin, labels }) =>
    `±${formatPercent(margin)} needs about ${formatCount(labels, "more label")}.`;
  return renderSection(
    "Audit",
    renderNote("You label a random sample of the items. Those labels are kept out of training, and score it."),
    audit?.pending > 0
      ? createRouteLink("review", { queue: "audit" }, `Label the remaining ${formatCount(audit.pending, "item")}`)
      : canAdminister() && createForm(".row", handleDraw, sizeInput, drawButton),
    labelBudgets.length > 0 && renderNote(labelBudgets.map(formatBudget).join(" ")),
    audit && canAdminister() && createElement("div", {}, createButton(".subtle.danger", "End the audit", handleEnd)),
  );
}

function renderPolicy({ policy, curve }) {
  const input = createField("input.short", "Required precision, in percent", {
    type: "number",
    min: 1,
    max: 99.9,
    step: "any",
    required: true,
    value: Number((100 * (policy.precision ?? DEFAULT_PRECISION)).toFixed(4)),
  });
  const createPolicyHandler = (method, buildBody) =>
    createActionHandler(async () => {
      await enqueueWrite(method, "policy", buildBody?.());
      requestRender();
    });
  const form = createForm(
    ".row.wrap",
    createPolicyHandler("PUT", () => ({ precision: Number((input.valueAsNumber / 100).toFixed(6)) })),
    "Accept only what is right",
    input,
    "% of the time",
    createElement("button.primary", {}, "Require"),
    policy.precision && createButton(".subtle.danger", "Remove the policy", createPolicyHandler("DELETE")),
  );
  return renderSection(
    "Precision",
    curve.length > 0 && renderPrecisionCurve(curve, policy.precision),
    canAdminister() && form,
    policy.precision && [
      createElement("p.policy", {}, policy.message),
      createRouteLink("review", { queue: "unaccepted" }, "Review what is not accepted"),
    ],
  );
}

/** Ranks by the upper bound of recall, so that a class with one wrong item does not come first by chance. */
function renderWeakestClasses({ classes }) {
  const weakestClasses = classes
    .filter(({ recall }) => recall && recall.estimate < 1)
    .sort((a, b) => a.recall.high - b.recall.high)
    .slice(0, MAX_WEAKEST_CLASSES);
  const renderRow = ({ class: name, recall }) =>
    createElement(
      "li",
      {},
      createRouteLink("review", { class: name }, insertWordBreaks(name)),
      createElement("span.value", {}, `${formatEstimate(recall)} of ${recall.sample_size}`),
      renderInterval(recall),
    );
  return (
    weakestClasses.length > 0 &&
    renderSection(
      "Weakest classes",
      renderNote("The share of each class's audited items that is predicted as it."),
      createElement("ul.meter-list.weakest", {}, weakestClasses.map(renderRow)),
    )
  );
}

async function renderReport(signal) {
  const report = await getJson("quality", {}, signal);
  return [renderAccuracy, renderAuditControls, renderPolicy, renderWeakestClasses].map((render) => render(report));
}

export function renderQualityView() {
  const reportRegion = new AsyncRegion();
  let shownVersion;

  function updateView() {
    const { version } = state.model.learnt;
    if (version === shownVersion || reportRegion.element.querySelector("input:focus")) return;
    shownVersion = version;
    reportRegion.loadContent(renderReport);
  }

  setStateListener("view", updateView);
  updateView();
  return createElement(
    "div.stack.narrow",
    {},
    createElement("h1", {}, "Quality"),
    reportRegion.element,
    createRouteLink("review", { queue: "issues" }, "Review the labels that are probably wrong"),
  );
}
