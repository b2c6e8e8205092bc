// The cart and its suggestions. A report has no server, so the rules are applied in the browser.

const MAX_SUGGESTIONS = 6;
const MAX_AUTOCOMPLETE_OPTIONS = 30;
const MAX_ANTECEDENT_LENGTH = 120;
const cart = new Set();

/** Returns the best applicable rule for each item, best first, ranked as in `/api/suggest`. */
function computeSuggestions() {
  const applicableRules = state.result.rules.filter(
    ({ antecedent, consequent }) =>
      consequent.length === 1 &&
      !cart.has(consequent[0]) &&
      antecedent.every((item) => cart.has(item)),
  );
  const rankedRules = d3.sort(
    applicableRules,
    (rule) => -rule.confidence,
    (rule) => -rule.count,
    (rule) => -rule.lift,
    (rule) => rule.antecedent.length,
  );
  return d3.groups(rankedRules, (rule) => rule.consequent[0]).map(([, rules]) => rules[0]);
}

function renderCart() {
  const { rules } = state.result;
  const suggestions = rules ? computeSuggestions() : [];
  getElement("cart-form").hidden = !rules;
  getElement("cart").hidden = !rules;
  setChildren("cart", [...cart].map(createCartChip));
  setChildren(
    "suggestions",
    cart.size
      ? suggestions.slice(0, MAX_SUGGESTIONS).map(createSuggestionRow)
      : createExampleRows(rules ?? []),
  );
  setText("cart-note", getCartNote(rules, suggestions.length));
}

function getCartNote(rules, suggestionCount) {
  if (!rules) return getMissingRulesMessage();
  if (!rules.length) return "No rule is strong enough to suggest anything.";
  if (!cart.size) return "Add an item to see what to suggest next.";
  if (suggestionCount) return "Baskets like this one often have these too.";
  return "No rule has anything to add to this cart.";
}

function createCartChip(item) {
  const chip = createChip(item, () => removeFromCart(item));
  chip.ariaLabel = `Remove ${getItemLabel(item)}`;
  return chip;
}

/** Returns the list for an empty cart: a row of items that each produce a suggestion, if any do. */
function createExampleRows(rules) {
  const pairRules = d3.sort(
    rules.filter((rule) => getEntryItems(rule).length === 2),
    (rule) => -rule.count,
  );
  const items = [...new Set(pairRules.map((rule) => rule.antecedent[0]))].slice(0, MAX_SUGGESTIONS);
  if (!items.length) return [];
  const chips = items.map((item) => createChip(item, () => addToCart(item)));
  const caption = createElement("p", { className: "muted" }, "Or start with");
  return [createElement("li", {}, caption, createElement("div", { className: "chips" }, ...chips))];
}

function createSuggestionRow({ antecedent, consequent: [item], confidence }) {
  const antecedentText = truncateText(formatItems(antecedent), MAX_ANTECEDENT_LENGTH);
  const reason = `In ${formatPercent(confidence)} of baskets with ${antecedentText}`;
  const chip = createChip(item, () => addToCart(item));
  return createElement("li", {}, chip, createElement("p", { className: "muted" }, reason));
}

function addToCart(item) {
  cart.add(item);
  renderCart();
}

function removeFromCart(item) {
  cart.delete(item);
  renderCart();
}

/** Returns the items that match the text in the cart's input, exact matches first. */
function findMatchingItems() {
  const query = getElement("cart-item").value.trim();
  const lowerCaseQuery = query.toLowerCase();
  const matches = [...getItemCounts().keys()].filter(
    (item) => item === query || getItemLabel(item).toLowerCase().includes(lowerCaseQuery),
  );
  return d3.sort(
    matches,
    (item) => item !== query && getItemLabel(item) !== query,
    (item) => getItemLabel(item).toLowerCase() !== lowerCaseQuery,
  );
}

function renderAutocompleteOptions() {
  const items = findMatchingItems().slice(0, MAX_AUTOCOMPLETE_OPTIONS);
  setChildren(
    "cart-items",
    items.map((item) => createElement("option", { value: getItemLabel(item) })),
  );
}

getElement("cart-item").oninput = renderAutocompleteOptions;
getElement("cart-item").onfocus = renderAutocompleteOptions;
getElement("cart-form").onsubmit = (event) => {
  event.preventDefault();
  const input = getElement("cart-item");
  if (!input.value.trim()) return;
  const [item] = findMatchingItems();
  if (item === undefined) {
    setText("cart-note", "No common item has that name.");
    return;
  }
  input.value = "";
  addToCart(item);
};
