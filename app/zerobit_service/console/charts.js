// SVG charts of an audit's estimates. An estimate is {estimate, low, high}, each from 0 to 1.

import { formatPercent } from "./text.js";

const CURVE_AREA = { left: 52, right: 545, top: 10, bottom: 200 };
const TICK_COUNT = 5;

function createSvgElement(tagName, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

export const formatEstimate = ({ estimate, low, high }) =>
  `${formatPercent(estimate)} (${formatPercent(low)} to ${formatPercent(high)})`;

/** An axis from 0 to 100%, with the interval as a bar and the estimate as a dot. */
export function renderInterval(value) {
  const toLength = (fraction) => `${100 * fraction}%`;
  return createSvgElement(
    "svg",
    { class: "interval", role: "img", "aria-label": formatEstimate(value) },
    createSvgElement("line", { class: "grid-line", x2: "100%", y1: 6, y2: 6 }),
    createSvgElement("rect", { x: toLength(value.low), width: toLength(value.high - value.low), y: 2, height: 8 }),
    createSvgElement("circle", { cx: toLength(value.estimate), cy: 6, r: 5 }),
  );
}

/** Precision, with its interval, against coverage. `requiredPrecision` may be null. */
export function renderPrecisionCurve(curve, requiredPrecision) {
  const { left, right, top, bottom } = CURVE_AREA;
  const points = curve.toSorted((a, b) => a.coverage - b.coverage);
  const lowestPrecision = Math.min(requiredPrecision ?? 1, ...points.map(({ precision }) => precision.estimate));
  const minPrecision = Math.max(0, Math.floor(10 * lowestPrecision - 0.5) / 10);
  const toX = (coverage) => left + (right - left) * coverage;
  const toY = (precision) => Math.min(bottom, top + ((bottom - top) * (1 - precision)) / (1 - minPrecision));
  const listVertices = (field) => points.map(({ coverage, precision }) => `${toX(coverage)},${toY(precision[field])}`);
  const createLine = (cssClass, precision) =>
    createSvgElement("line", { class: cssClass, x1: left, x2: right, y1: toY(precision), y2: toY(precision) });
  const createLabel = (text, x, y, anchor) => createSvgElement("text", { x, y, "text-anchor": anchor }, text);
  const ticks = Array.from({ length: TICK_COUNT + 1 }, (_, index) => {
    const fraction = index / TICK_COUNT;
    const precision = minPrecision + fraction * (1 - minPrecision);
    return [
      createLine("grid-line", precision),
      createLabel(formatPercent(precision), left - 8, toY(precision) + 4, "end"),
      createLabel(formatPercent(fraction), toX(fraction), bottom + 16, "middle"),
    ];
  });
  const createMarker = ({ coverage, precision }) =>
    createSvgElement(
      "circle",
      { cx: toX(coverage), cy: toY(precision.estimate), r: 3 },
      createSvgElement("title", {}, `${formatPercent(coverage)} accepted: ${formatEstimate(precision)} right`),
    );
  return createSvgElement(
    "svg",
    { class: "curve", viewBox: "0 0 570 236", role: "img", "aria-label": "Precision against coverage" },
    ticks,
    createSvgElement("polygon", { points: [...listVertices("high"), ...listVertices("low").reverse()].join(" ") }),
    createSvgElement("polyline", { points: listVertices("estimate").join(" ") }),
    points.map(createMarker),
    requiredPrecision && createLine("required", requiredPrecision),
    createLabel("Share of the items that is accepted", toX(0.5), bottom + 34, "middle"),
  );
}
