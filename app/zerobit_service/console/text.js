// Number formatting, and normalization and matching of names.

export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;

/** Returns child nodes that allow a line break (<wbr>) after each underscore and slash in `name`. */
export const insertWordBreaks = (name) =>
  name.split(/(?<=[_/])/).flatMap((part) => [part, document.createElement("wbr")]);

/**
 * Removes invisible characters and collapses whitespace. Returns "" if the comparison key would be empty.
 * Zero-width joiners and non-joiners are kept, because some scripts and emoji require them.
 */
export function sanitizeName(name) {
  const visibleName = name
    .replace(/(?![\u200c\u200d])[\p{Cf}\p{Cc}\u115f\u1160\u2800\u3164]/gu, "")
    .replace(/\s+/g, " ");
  return toComparisonKey(visibleName) && visibleName.trim();
}

/** Ignores case, Unicode compatibility forms, separators, invisible characters and a numeric prefix such as "001.". */
export const toComparisonKey = (name) =>
  name
    .normalize("NFKC")
    .toLowerCase()
    .replace(/^\d+\.(?=\D)|[\p{Default_Ignorable_Code_Point}\s_-]/gu, "");

const CANONICAL_TOKENS = new Map([
  ["gray", "grey"],
  ["colour", "color"],
  ["beak", "bill"],
]);

/** Splits `text` into lowercase tokens, strips a plural "s", and maps synonyms to one form. */
function tokenizeText(text) {
  const tokens = text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
  return tokens.map((token) => token.replace(/(?<=..)s$/, "")).map((token) => CANONICAL_TOKENS.get(token) ?? token);
}

/** Whether each token of `query` is a prefix of a token of `text`. */
export function isPrefixMatch(text, query) {
  const textTokens = tokenizeText(text);
  return tokenizeText(query).every((prefix) => textTokens.some((token) => token.startsWith(prefix)));
}

/** 32 hex digits. `crypto.randomUUID` is missing on a page that is served over plain HTTP from another host. */
export const createRandomId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
