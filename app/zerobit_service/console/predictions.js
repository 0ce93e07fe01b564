// The predicted classes of a query, and the explanation of the top prediction.

import { requestJson } from "./api.js";
import { formatAttributeLabel } from "./attribute-controls.js";
import { createElement, createMeterList, createRouteLink, createSeenBadge } from "./dom.js";
import { formatPercent, insertWordBreaks } from "./text.js";

const NOVELTY_WARNING_THRESHOLD = 0.5;
const MIN_LISTED_PREDICTIONS = 2;
const MIN_LISTED_PROBABILITY = 0.005; // A lower probability would be displayed as 0%.

const buildPredictionRow = ({ class: className, seen: isSeen, probability }) => ({
  label: [createRouteLink("search", { class: className }, insertWordBreaks(className)), " ", createSeenBadge(isSeen)],
  valueText: formatPercent(probability),
  fraction: probability,
});

const buildExampleRow = ({ example: id, text, class: className, similarity }) => ({
  label: [createRouteLink("search", { item: id }, text ?? id), " ", createElement("span.muted", {}, className)],
  valueText: similarity.toFixed(2),
  fraction: similarity,
});

function renderExplanation([topPrediction, secondPrediction], explanation) {
  const attributeEntries = explanation.filter((entry) => "attribute" in entry);
  const exampleEntries = explanation.filter((entry) => "example" in entry);
  const buildAttributeRow = ({ attribute, weight }) => ({
    label: formatAttributeLabel(attribute),
    valueText: `+${weight.toFixed(1)}`,
    fraction: weight / attributeEntries[0].weight,
  });
  return [
    attributeEntries.length > 0 && [
      createElement("h3", {}, "Why"),
      createElement(
        "p.muted",
        {},
        `What ${topPrediction.class} has more of than ${secondPrediction.class}, and this seems to have too.`,
      ),
      createMeterList("ul.meter-list.explanation", attributeEntries.map(buildAttributeRow)),
    ],
    exampleEntries.length > 0 && [
      createElement("h3", {}, "Confirmed items like it"),
      createMeterList("ul.meter-list.explanation", exampleEntries.map(buildExampleRow)),
    ],
  ];
}

function renderNoveltyWarning() {
  const message = createElement("span", {}, "This may be none of these.");
  return createElement("p.notice", {}, message, createRouteLink("describe", {}, "Describe it"));
}

export async function renderPredictions(query, signal) {
  const body = { ...query, explain: "present" };
  const { predictions, novelty, explanation, warning } = await requestJson("POST", "classify", body, signal);
  if (warning) return createElement("p.notice", {}, warning);
  const listedPredictions = predictions.filter(
    ({ probability }, rank) => rank < MIN_LISTED_PREDICTIONS || probability >= MIN_LISTED_PROBABILITY,
  );
  return [
    createMeterList("ol.meter-list.predictions", listedPredictions.map(buildPredictionRow)),
    novelty > NOVELTY_WARNING_THRESHOLD && renderNoveltyWarning(),
    renderExplanation(predictions, explanation),
  ];
}
