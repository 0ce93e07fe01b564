// Model view: estimated accuracy, labeling statistics, background jobs and model metadata.

import { createElement, createEmptyState, createRouteLink } from "./dom.js";
import { createJobList, createLearnButton, createRetrainButton } from "./jobs.js";
import { setStateListener, state } from "./state.js";
import { formatCount } from "./text.js";
import { isDemo } from "./tour.js";

function formatApproximateRatio(percent) {
  if (percent >= 95) return "nearly all";
  return percent < 5 ? "hardly any" : `about ${Math.round(percent / 10)} in 10`;
}

function renderMetric({ key, title, formatSentence }, estimates) {
  const hasInterval = `${key}_low` in estimates;
  const lowerBound = Math.round(estimates[`${key}_low`]);
  const upperBound = Math.round(estimates[`${key}_high`]);
  return createElement(
    "li.panel",
    {},
    createElement("span", {}, title),
    createElement("strong", {}, `${Math.round(estimates[key])}%`),
    createElement("span", {}, formatSentence(formatApproximateRatio(estimates[key]))),
    hasInterval && createElement("span.muted", {}, `Likely between ${lowerBound} and ${upperBound}%.`),
  );
}

/** `estimates` is `model.expected`: metrics in percent, measured on held-out classes during training. */
function renderAccuracyEstimates(estimates) {
  const classCount = Math.round(estimates.classes);
  const metrics = [
    {
      key: "zsl",
      title: "Naming a new class's items",
      formatSentence: (ratio) => `It gets ${ratio} right, choosing among ${classCount} new classes.`,
    },
    {
      key: "harmonic",
      title: "With trained classes competing",
      formatSentence: (ratio) => `It gets ${ratio} right, with new and trained classes weighed alike.`,
    },
    {
      key: "class_map",
      title: "Searching for a new class",
      formatSentence: (ratio) => `Of the results down to a typical true one, ${ratio} are right.`,
    },
  ].filter(({ key }) => key in estimates);
  if (!metrics.length) {
    return createEmptyState(
      "Not estimated",
      "Training had too few labelled classes to hold some out. An audit measures how often it is right.",
    );
  }
  const classInput = "examples" in estimates ? `${Math.round(estimates.examples)} examples` : "its full description";
  const methodology =
    `The evidence: training hid ${estimates.held_out_classes ?? "some"} of its own classes in turn, ` +
    `gave each back as ${classInput}, and tested on their items. None of this was measured on your collection. ` +
    "Expect less among more classes, or from partial descriptions.";
  const metricElements = metrics.map((metric) => renderMetric(metric, estimates));
  return [createElement("ul.metrics", {}, metricElements), createElement("p.muted", {}, methodology)];
}

function formatLabelingStatistics() {
  const { classes, model } = state;
  const confirmedCount = classes.reduce((sum, { confirmed }) => sum + confirmed, 0);
  const verb = confirmedCount === 1 ? "is" : "are";
  const sentences = [
    `${formatCount(confirmedCount, "item")} of ${model.items.toLocaleString("en")} ${verb} confirmed.`,
    model.learnt.classes > 0 &&
      `${formatCount(model.learnt.classes, "class has", "classes have")} learnt from the items.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

function renderModelDetails(model) {
  const featureSource = model.source.name ?? model.source.backbone;
  const details = {
    Method: model.method,
    Code: formatCount(model.bits, "bit"),
    Features: [formatCount(model.dims, "value"), featureSource].filter(Boolean).join(" from "),
    ...(model.named_attributes && { Attributes: model.attribute_names.length }),
    Classes: `${model.classes.toLocaleString("en")}; the model was trained on ${model.seen_classes}`,
    Digest: createElement("code", {}, model.digest),
  };
  const renderDetail = ([term, value]) => [createElement("dt", {}, term), createElement("dd", {}, value)];
  return createElement("dl.panel", {}, Object.entries(details).map(renderDetail));
}

export function renderModelView() {
  const { model } = state;
  const jobList = createJobList();
  const labelingStatistics = createElement("p");

  function updateView() {
    jobList.updateElement();
    labelingStatistics.textContent = formatLabelingStatistics();
  }

  setStateListener("view", updateView);
  updateView();
  return createElement(
    "div.stack.narrow",
    {},
    createElement("h1", {}, "Model"),
    createElement("h2", {}, "How good it is"),
    isDemo() &&
      createElement("p.notice", {}, "These figures are for synthetic drawings, and say nothing about real data."),
    renderAccuracyEstimates(model.expected),
    createElement("h2", {}, "On your collection"),
    createElement("p", {}, createRouteLink("quality", {}, "Quality"), " has the accuracy that an audit measures."),
    labelingStatistics,
    createElement("div.row.wrap", {}, createRetrainButton(), createLearnButton()),
    createElement(
      "p.muted",
      {},
      "Retraining makes a new model from what you have confirmed, and uses it only on evidence that it is better.",
    ),
    createElement("h2", {}, "Jobs"),
    jobList.element,
    createElement("h2", {}, "Details"),
    renderModelDetails(model),
  );
}
