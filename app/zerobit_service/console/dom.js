// DOM helpers. To prevent HTML injection, text is inserted only as text nodes and properties.

/** Example: createElement("a.card", {href, onclick, "aria-label": label}, ...children). */
export function createElement(selector, properties = {}, ...children) {
  const [tagName, ...cssClasses] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...cssClasses);
  for (const [name, value] of Object.entries(properties)) {
    const isAttribute = name.includes("-") || name === "list"; // The `list` property is read-only.
    if (isAttribute) element.setAttribute(name, value);
    else element[name] = value;
  }
  return setChildren(element, ...children);
}

/** Flattens nested arrays in `children` and omits falsy values other than 0. Returns `element`. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Omits parameters whose value is falsy. */
export const buildQueryString = (parameters) =>
  new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();

export const buildRouteHash = (viewName, parameters = {}) =>
  `#${viewName}?${buildQueryString(parameters)}`.replace(/\?$/, "");

export const createRouteLink = (viewName, parameters, ...children) =>
  createElement("a", { href: buildRouteHash(viewName, parameters) }, children);

/** `classSelector` is "" or CSS classes such as ".subtle.danger". */
export const createButton = (classSelector, label, onclick, properties = {}) =>
  createElement(`button${classSelector}`, { type: "button", onclick, ...properties }, label);

export const createField = (selector, label, properties = {}) =>
  createElement(selector, { placeholder: label, "aria-label": label, autocomplete: "off", ...properties });

export function createForm(classSelector, onSubmit, ...children) {
  const handleSubmit = (event) => {
    event.preventDefault();
    onSubmit(event);
  };
  return createElement(`form${classSelector}`, { onsubmit: handleSubmit }, children);
}

/** `options` is an array of [value, text]. `onChange` receives the new value. */
export function createSelect(label, options, selectedValue, onChange) {
  const optionElements = options.map(([value, text]) =>
    createElement("option", { value, selected: value === selectedValue }, text),
  );
  return createElement(
    "select",
    { "aria-label": label, onchange: (event) => onChange(event.target.value) },
    optionElements,
  );
}

/** Returns [input, datalist]. The caller must insert both into the document. */
export function createAutocomplete(label, suggestions, properties = {}) {
  const options = suggestions.map((value) => createElement("option", { value }));
  const datalist = createElement("datalist", { id: `list-${label.replace(/\W/g, "")}` }, options);
  return [createField("input", label, { list: datalist.id, ...properties }), datalist];
}

export function createMeter(fraction) {
  const meter = createElement("span.meter", { "aria-hidden": "true" });
  meter.style.setProperty("--value", `${100 * fraction}%`);
  return meter;
}

/** `rows` is an array of {label, valueText, fraction}. */
export function createMeterList(selector, rows) {
  const createRow = ({ label, valueText, fraction }) =>
    createElement(
      "li",
      {},
      createElement("span", {}, label),
      createElement("span.value", {}, valueText),
      createMeter(fraction),
    );
  return createElement(selector, {}, rows.map(createRow));
}

export const createSeenBadge = (isSeen) =>
  createElement(isSeen ? "span.badge" : "span.badge.unseen", {}, isSeen ? "seen" : "unseen");

export const createEmptyState = (title, ...details) =>
  createElement("div.empty", {}, createElement("strong", {}, title), createElement("p", {}, ...details));
