// The table of itemsets or rules: search, sorting, pagination and CSV export.

const PAGE_SIZE = 15;

/**
 * The columns of each entry type. `getValue` returns the sort key. A cell is either the element
 * from `createCell(entry)`, or the text from `formatValue(value)`.
 */
const COLUMNS = {
  itemsets: [
    {
      title: "Items",
      getValue: getItemsSortKey,
      createCell: createItemsCell,
      isAscendingByDefault: true,
    },
    { title: "Baskets", getValue: (itemset) => itemset.count, formatValue: formatNumber },
    { title: "Share", getValue: (itemset) => itemset.support, formatValue: formatPercent },
    { title: "Recent share", getValue: computeSupportChange, createCell: createSparkline },
  ],
  rules: [
    {
      title: "Rule",
      getValue: getItemsSortKey,
      createCell: createItemsCell,
      isAscendingByDefault: true,
    },
    { title: "Baskets", getValue: (rule) => rule.count, formatValue: formatNumber },
    { title: "How often", getValue: (rule) => rule.confidence, formatValue: formatPercent },
    { title: "Against usual", getValue: (rule) => rule.lift, formatValue: formatLift },
  ],
};
const TAB_TITLES = { itemsets: "Sets", rules: "Rules" };
const TARGET_DESCRIPTIONS = {
  maximal: "A set inside a larger common one is not listed again.",
  closed: "A set that is only seen inside a larger one is not listed again.",
};

const tableState = {
  entryType: "itemsets",
  /** `{ column, isAscending }`, or null for the published order with single items last. */
  sortOrder: null,
  pageIndex: 0,
  /** The entries that match the search, sorted. */
  rows: [],
};

const getItemsetIndices = memoizePerResult(
  (result) => new Map(result.itemsets.map((itemset, index) => [itemset, index])),
);

function getItemsSortKey(entry) {
  return formatItems(getEntryItems(entry)).toLowerCase();
}

function formatLift(lift) {
  return `${d3.format(",.1f")(lift)}×`;
}

/** Returns the itemset's support in each recent result, oldest first, with 0 where it is absent. */
function getSupportHistory(itemset) {
  const index = getItemsetIndices().get(itemset);
  return [...state.result.history.map((supports) => supports[index]), itemset.support];
}

/** Returns the change in support since the oldest recent result that contains the itemset. */
function computeSupportChange(itemset) {
  return itemset.support - (getSupportHistory(itemset).find((support) => support > 0) ?? 0);
}

/** Returns the entries in which every search term matches the id or the label of some item. */
function filterRows(entries) {
  const searchTerms = getElement("search")
    .value.toLowerCase()
    .split(/[\s,]+/)
    .filter(Boolean);
  let rows = entries;
  for (const term of searchTerms) {
    const isMatch = (item) => `${item} ${getItemLabel(item)}`.toLowerCase().includes(term);
    const matchingItems = new Set([...getItemCounts().keys()].filter(isMatch));
    rows = rows.filter((row) => getEntryItems(row).some((item) => matchingItems.has(item)));
  }
  return rows;
}

function sortRows(rows) {
  const { sortOrder } = tableState;
  if (!sortOrder) return d3.sort(rows, (row) => row.items?.length === 1);
  const values = rows.map(sortOrder.column.getValue);
  const compareValues = sortOrder.isAscending ? d3.ascending : d3.descending;
  const sortedIndices = d3
    .range(rows.length)
    .sort((left, right) => compareValues(values[left], values[right]));
  return d3.permute(rows, sortedIndices);
}

function renderTable() {
  for (const [entryType, title] of Object.entries(TAB_TITLES)) {
    const entries = state.result[entryType];
    setText(`show-${entryType}`, `${title} ${entries ? formatNumber(entries.length) : ""}`);
    getElement(`show-${entryType}`).ariaPressed = entryType === tableState.entryType;
  }
  tableState.rows = sortRows(filterRows(state.result[tableState.entryType] ?? []));
  const isEmpty = !tableState.rows.length;
  setChildren("table-header", COLUMNS[tableState.entryType].map(createHeaderCell));
  setText("table-note", getTableNote());
  setText("no-rows", isEmpty && getEmptyTableMessage());
  for (const id of ["table", "pagination", "save"]) getElement(id).hidden = isEmpty;
  renderTablePage(tableState.pageIndex);
}

/** Renders the page at `pageIndex`, which is clamped to the valid range. */
function renderTablePage(pageIndex) {
  const rowCount = tableState.rows.length;
  const lastPageIndex = Math.max(0, Math.ceil(rowCount / PAGE_SIZE) - 1);
  tableState.pageIndex = Math.max(0, Math.min(pageIndex, lastPageIndex));
  const start = tableState.pageIndex * PAGE_SIZE;
  const end = Math.min(start + PAGE_SIZE, rowCount);
  setChildren("rows", tableState.rows.slice(start, end).map(createTableRow));
  setText(
    "range",
    `${formatNumber(start + 1)} to ${formatNumber(end)} of ${formatNumber(rowCount)}`,
  );
  getElement("previous").ariaDisabled = tableState.pageIndex === 0;
  getElement("next").ariaDisabled = tableState.pageIndex === lastPageIndex;
}

function createTableRow(entry) {
  const cells = COLUMNS[tableState.entryType].map((column) => {
    const content = column.createCell?.(entry) ?? column.formatValue(column.getValue(entry));
    return createElement("td", {}, content);
  });
  return createElement("tr", {}, ...cells);
}

function createHeaderCell(column) {
  const sortOrder = tableState.sortOrder?.column === column ? tableState.sortOrder : null;
  const isAscending = sortOrder ? !sortOrder.isAscending : Boolean(column.isAscendingByDefault);
  const onclick = () => updateTable({ sortOrder: { column, isAscending } });
  const ariaSort = sortOrder && (sortOrder.isAscending ? "ascending" : "descending");
  return createElement(
    "th",
    { scope: "col", ariaSort },
    createElement("button", { onclick }, column.title),
  );
}

function getTableNote() {
  const { result } = state;
  const { entryType } = tableState;
  const totalCount = result[`total_${entryType}`];
  const isFiltered = totalCount > result[entryType]?.length;
  const filterNote = isFiltered ? ` Filters left these of ${formatNumber(totalCount)}.` : "";
  if (entryType === "rules") {
    return (
      "How often a basket with the items before the arrow has those after it too, " +
      `and how that compares with all baskets.${filterNote}`
    );
  }
  const threshold = pluralize(result.min_count, "basket");
  const targetNote = TARGET_DESCRIPTIONS[result.target] ?? "";
  return `Items found together in at least ${threshold}. ${targetNote}${filterNote}`;
}

function getEmptyTableMessage() {
  const entries = state.result[tableState.entryType];
  if (!entries) return getMissingRulesMessage();
  if (entries.length) return "Nothing matches this search.";
  if (!state.result.window.baskets) return "There are no baskets just now.";
  const settings = tableState.entryType === "rules" ? "threshold or confidence" : "threshold";
  return `Nothing is common enough. A lower ${settings} finds more.`;
}

function getMissingRulesMessage() {
  const requirement = REPORT ? "this report to be made" : "the worker to run";
  return `Rules and suggestions need ${requirement} with --min-confidence, such as 30%.`;
}

function createItemsCell(entry) {
  if (entry.items) return createElement("div", { className: "chips" }, ...createChips(entry.items));
  const arrow = createElement(
    "span",
    { className: "muted", role: "img", ariaLabel: "leads to" },
    "→",
  );
  const children = [...createChips(entry.antecedent), arrow, ...createChips(entry.consequent)];
  return createElement("div", { className: "chips" }, ...children);
}

/**
 * Returns an SVG of the itemset's support history, with gaps where the itemset is absent.
 * The y axis starts at zero, so that noise is not magnified.
 */
function createSparkline(itemset) {
  const supports = getSupportHistory(itemset);
  const lastIndex = supports.length - 1;
  // The domain has a length of at least 1, even for a single result.
  const xScale = d3.scaleLinear([lastIndex, Math.min(0, lastIndex - 1)], [107, 2]);
  const yScale = d3.scaleLinear([0, d3.max(supports)], [23, 3]);
  const buildPath = d3.line((_, index) => xScale(index), yScale).defined((support) => support > 0);
  const initialSupport = itemset.support - computeSupportChange(itemset);
  const title = `From ${formatPercent(initialSupport)} to ${formatPercent(itemset.support)} of baskets`;
  const svg = d3
    .create("svg")
    .attr("class", "sparkline")
    .attr("viewBox", "0 0 110 24")
    .attr("role", "img");
  svg.append("title").text(title);
  svg.append("path").attr("d", buildPath(supports));
  svg
    .append("circle")
    .attr("cx", xScale(lastIndex))
    .attr("cy", yScale(itemset.support))
    .attr("r", 2.5);
  return svg.node();
}

function quoteCsv(text) {
  return `"${text.replaceAll('"', '""')}"`;
}

/** Returns one CSV cell with the labels of `items`. A label that contains a separator is quoted. */
function formatCsvItems(items) {
  const labels = items
    .map(getItemLabel)
    .map((label) => (/,|=>|^"/.test(label) ? quoteCsv(label) : label));
  // A leading apostrophe prevents a spreadsheet from evaluating the cell as a formula.
  return quoteCsv(labels.join(", ").replace(/^(?=\s*[=+\-@＝＋－＠])/, "'"));
}

function downloadCsv() {
  const isRules = tableState.entryType === "rules";
  const itemFields = isRules ? ["antecedent", "consequent"] : ["items"];
  const numericFields = isRules ? ["count", "support", "confidence", "lift"] : ["count", "support"];
  const header = [...itemFields, ...numericFields];
  const records = tableState.rows.map((row) => [
    ...itemFields.map((field) => formatCsvItems(row[field])),
    ...numericFields.map((field) => row[field]),
  ]);
  const csv = [header, ...records].map((cells) => `${cells.join(",")}\n`).join("");
  const href = URL.createObjectURL(new Blob(["\ufeff", csv], { type: "text/csv" }));
  createElement("a", { href, download: `${tableState.entryType}.csv` }).click();
  URL.revokeObjectURL(href);
}

/** Applies `changes` to `tableState`, and renders the first page. */
function updateTable(changes) {
  Object.assign(tableState, { pageIndex: 0 }, changes);
  renderTable();
}

for (const entryType of Object.keys(COLUMNS)) {
  getElement(`show-${entryType}`).onclick = () => updateTable({ entryType, sortOrder: null });
}
getElement("search").oninput = () => updateTable({});
getElement("previous").onclick = () => renderTablePage(tableState.pageIndex - 1);
getElement("next").onclick = () => renderTablePage(tableState.pageIndex + 1);
getElement("save").onclick = downloadCsv;
