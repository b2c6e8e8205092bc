// Shared state, text formatting and DOM helpers. All scripts share one global scope.
// Items are untrusted, so they enter the DOM only as text, never as HTML.

const MAX_CHIP_LENGTH = 200;
const MAX_VISIBLE_CHIPS = 24;
const MINUTE_MS = 60000;

/** The data that every section of the page renders. */
const state = {
  result: null,
  itemLabels: new Map(),
  selectedItem: null,
  serverTimeMs: null,
};

function getElement(id) {
  return document.getElementById(id);
}

function formatNumber(number) {
  return number.toLocaleString("en");
}

function pluralize(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

function formatPercent(fraction) {
  if (!fraction) return "0%";
  return fraction.toLocaleString("en", {
    style: "percent",
    minimumSignificantDigits: 3,
    maximumSignificantDigits: 3,
  });
}

function formatAge(ageSeconds) {
  if (ageSeconds < 2) return "just now";
  const units = [
    [86400, "day"],
    [3600, "hour"],
    [60, "minute"],
  ];
  const [unitSeconds, unitName] = units.find(([seconds]) => ageSeconds >= seconds) ?? [1, "second"];
  return `${pluralize(Math.floor(ageSeconds / unitSeconds), unitName)} ago`;
}

/** Returns `text` with at most `maxLength` code points, ending in an ellipsis if truncated. */
function truncateText(text, maxLength) {
  const codePoints = [...text];
  return codePoints.length > maxLength ? `${codePoints.slice(0, maxLength - 1).join("")}…` : text;
}

/** Escapes control and bidirectional characters, which could hide or reorder adjacent text. */
function escapeControlCharacters(text) {
  return text.replace(
    /[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

function getItemLabel(item) {
  return escapeControlCharacters(state.itemLabels.get(item) ?? item);
}

function formatItems(items) {
  return items.map(getItemLabel).join(", ");
}

/** Returns the items of an itemset, or of both sides of a rule. */
function getEntryItems(entry) {
  return entry.items ?? [...entry.antecedent, ...entry.consequent];
}

/** Returns a new element. Strings among `children` become text nodes. */
function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Returns a button that shows `item`, and by default selects it. */
function createChip(item, onclick = () => selectItem(item, { focusPartners: true })) {
  const title = state.itemLabels.has(item) ? escapeControlCharacters(item) : "";
  const label = truncateText(getItemLabel(item), MAX_CHIP_LENGTH);
  return createElement("button", { className: "chip", title, onclick }, label);
}

/** Returns chips for the first `maxCount` items, and a button that expands the remainder. */
function createChips(items, maxCount = MAX_VISIBLE_CHIPS) {
  const chips = items.slice(0, maxCount).map((item) => createChip(item));
  if (items.length <= maxCount) return chips;
  const label = `and ${formatNumber(items.length - maxCount)} more`;
  const expandButton = createElement("button", { className: "chip muted" }, label);
  expandButton.onclick = () =>
    expandButton.replaceWith(...createChips(items.slice(maxCount), Infinity));
  return [...chips, expandButton];
}

/** Replaces an element's children, and restores keyboard focus to the button at the same index. */
function setChildren(id, children) {
  const parent = getElement(id);
  const focusedIndex = [...parent.querySelectorAll("button")].indexOf(document.activeElement);
  parent.replaceChildren(...children);
  if (focusedIndex < 0) return;
  const buttons = [...parent.querySelectorAll("button")];
  (buttons[focusedIndex] ?? buttons.at(-1))?.focus({ preventScroll: true });
}

/** Sets an element's text, and hides the element if `text` is falsy. */
function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== (text || "")) element.textContent = text || "";
  element.hidden = !text;
}

/** Returns a function that evaluates `compute(state.result)` once per result. */
function memoizePerResult(compute) {
  const cache = new WeakMap();
  return () => {
    if (!cache.has(state.result)) cache.set(state.result, compute(state.result));
    return cache.get(state.result);
  };
}
