// The co-occurrence graph of items, and the list of the selected item's partners.

const MAX_PARTNERS = 100;
const MAX_PARTNERS_TITLE_LENGTH = 80;
const MAX_GRAPH_ENTRIES = 3000;
const TARGET_NODE_DEGREE = 2.5;
const SMALL_GRAPH_NODE_COUNT = 8;
const NARROW_GRAPH_WIDTH_PX = 500;
const CARD_PADDING_PX = 18;
const LINE_HEIGHT_PX = 13;
const OVERLAP_ITERATIONS = 600;

const graphState = {
  nodesByItem: new Map(),
  /** The inputs of the current layout, which is recomputed only when they change. */
  layoutKey: null,
};

/** Returns all itemsets and rules, by descending count. */
const getEntriesByCount = memoizePerResult((result) =>
  d3.sort([...result.itemsets, ...(result.rules ?? [])], (entry) => -entry.count),
);

/** Returns a map from each item to a lower bound on its count, by descending count. */
const getItemCounts = memoizePerResult(() => computeCountLowerBounds(getEntriesByCount()));

/**
 * Maps each item to the count of the first entry that contains it. An entry's count is a lower
 * bound on the count of each of its subsets. `entries` must be sorted by descending count.
 */
function computeCountLowerBounds(entries) {
  const counts = new Map();
  for (const entry of entries) {
    for (const item of getEntryItems(entry)) {
      if (!counts.has(item)) counts.set(item, entry.count);
    }
  }
  return counts;
}

/** Returns the links with the highest counts among at most `maxNodeCount` items. */
function selectLinks(entries, maxNodeCount) {
  const nodeIndices = new Map(state.selectedItem === null ? [] : [[state.selectedItem, 0]]);
  const linksByPair = new Map();
  const multiItemEntries = entries.filter((entry) => getEntryItems(entry).length > 1);
  for (const entry of multiItemEntries.slice(0, MAX_GRAPH_ENTRIES)) {
    const items = getEntryItems(entry);
    for (const item of items) {
      if (nodeIndices.size < maxNodeCount && !nodeIndices.has(item))
        nodeIndices.set(item, nodeIndices.size);
    }
    const nodeItems = d3.sort(
      items.filter((item) => nodeIndices.has(item)),
      (item) => nodeIndices.get(item),
    );
    for (const [index, source] of nodeItems.entries()) {
      for (const target of nodeItems.slice(index + 1)) {
        const pairId = nodeIndices.get(source) * maxNodeCount + nodeIndices.get(target);
        if (!linksByPair.has(pairId))
          linksByPair.set(pairId, { source, target, count: entry.count });
      }
    }
  }
  // Links with low counts would clutter the graph. They are dropped, except for each item's first
  // link and the links of the selected item.
  const maxLinkCount = (TARGET_NODE_DEGREE * maxNodeCount) / 2;
  const linkedItems = new Set();
  return [...linksByPair.values()].filter(({ source, target }, rank) => {
    const isFirstLink = !linkedItems.has(source) || !linkedItems.has(target);
    linkedItems.add(source).add(target);
    return isFirstLink || source === state.selectedItem || rank < maxLinkCount;
  });
}

function renderGraph() {
  const { selectedItem } = state;
  const hasSelection = selectedItem !== null;
  const entries = getEntriesByCount().filter(
    (entry) => !hasSelection || getEntryItems(entry).includes(selectedItem),
  );
  const width = getElement("graph-card").clientWidth - 2 * CARD_PADDING_PX;
  const isNarrow = width < NARROW_GRAPH_WIDTH_PX;
  const links = selectLinks(entries, isNarrow ? 14 : 28);
  const items = [...new Set(links.flatMap((link) => [link.source, link.target]))];
  const height = computeGraphHeight(items.length);
  const nodes = buildNodes(items, isNarrow ? 15 : 19);
  graphState.nodesByItem = new Map(nodes.map((node) => [node.item, node]));

  const svg = d3.select("#graph").attr("viewBox", [0, 0, width, height]).attr("height", height);
  const nodeGroups = renderNodes(svg, nodes);
  // Nodes keep their positions if only the counts have changed.
  const layoutKey = JSON.stringify([width, selectedItem, d3.sort(items)]);
  if (layoutKey !== graphState.layoutKey) computeLayout(nodes, links, width, height);
  graphState.layoutKey = layoutKey;
  nodeGroups.attr("transform", (node) => `translate(${node.x},${node.y})`);
  renderLinks(svg, links);

  setText("graph-note", getGraphNote(items.length));
  getElement("all-items").hidden = !hasSelection;
  getElement("partners-card").hidden = !hasSelection;
  if (hasSelection) renderPartners(entries);
}

function computeGraphHeight(nodeCount) {
  if (!nodeCount) return 0;
  return nodeCount > SMALL_GRAPH_NODE_COUNT ? 500 : 300;
}

/** Returns a node for each item, at its previous position if it has one. */
function buildNodes(items, labelLineLength) {
  const itemCounts = getItemCounts();
  const radiusScale = d3.scaleSqrt([0, d3.max(items, (item) => itemCounts.get(item))], [3, 13]);
  return items.map((item) => ({
    ...graphState.nodesByItem.get(item),
    item,
    labelLines: wrapLabel(getItemLabel(item), labelLineLength),
    radius: radiusScale(itemCounts.get(item)),
  }));
}

/** Returns `text` as one or two lines of about `lineLength` characters. */
function wrapLabel(text, lineLength) {
  const breakIndex = text.length > lineLength ? text.lastIndexOf(" ", lineLength) : -1;
  const lines = breakIndex > 0 ? [text.slice(0, breakIndex), text.slice(breakIndex + 1)] : [text];
  return lines.map((line) => truncateText(line, lineLength + 2));
}

/** Renders the nodes, sets each node's `halfWidth` from its label, and returns their selection. */
function renderNodes(svg, nodes) {
  const groups = svg
    .select("#nodes")
    .selectAll("g")
    .data(nodes, (node) => node.item)
    .join((enter) => {
      const group = enter.append("g").attr("tabindex", 0).attr("role", "button");
      for (const tagName of ["title", "circle", "text"]) group.append(tagName);
      return group;
    });
  groups.on("click keydown", toggleNodeSelection);
  groups.classed("selected", (node) => node.item === state.selectedItem);
  groups.select("title").text((node) => getItemLabel(node.item));
  groups.select("circle").attr("r", (node) => node.radius);
  const labels = groups.select("text").attr("y", (node) => node.radius);
  labels
    .selectAll("tspan")
    .data((node) => node.labelLines)
    .join("tspan")
    .attr("x", 0)
    .attr("dy", LINE_HEIGHT_PX)
    .text((line) => line);
  labels.each(function (node) {
    node.halfWidth = Math.max(node.radius, this.getBBox().width / 2) + 5;
  });
  return groups;
}

function toggleNodeSelection(event, { item }) {
  if (event.key && event.key !== "Enter" && event.key !== " ") return;
  event.preventDefault();
  selectItem(item === state.selectedItem ? null : item);
}

function renderLinks(svg, links) {
  const widthScale = d3.scaleLinear([0, d3.max(links, (link) => link.count)], [0.5, 5]);
  const { nodesByItem } = graphState;
  svg
    .select("#links")
    .selectAll("line")
    .data(links)
    .join("line")
    .attr("stroke-width", (link) => widthScale(link.count))
    .attr("x1", (link) => nodesByItem.get(link.source).x)
    .attr("y1", (link) => nodesByItem.get(link.source).y)
    .attr("x2", (link) => nodesByItem.get(link.target).x)
    .attr("y2", (link) => nodesByItem.get(link.target).y);
}

/** Sets each node's `x` and `y`: runs a force layout, scales it to fit, and removes overlaps. */
function computeLayout(nodes, links, width, height) {
  // `forceLink` mutates its links, so it receives copies.
  const linkCopies = links.map((link) => ({ ...link }));
  d3.forceSimulation(nodes)
    .stop()
    .force(
      "links",
      d3
        .forceLink(linkCopies)
        .id((node) => node.item)
        .distance(70),
    )
    .force("repulsion", d3.forceManyBody().strength(-300))
    .force("x", d3.forceX(width / 2).strength((0.1 * height) / width))
    .force("y", d3.forceY(height / 2).strength(0.1))
    .tick(300);
  for (const [axis, length] of Object.entries({ x: width, y: height })) {
    const margin = length * (nodes.length > SMALL_GRAPH_NODE_COUNT ? 0.08 : 0.2);
    const scale = d3.scaleLinear(
      d3.extent(nodes, (node) => node[axis]),
      [margin, length - margin],
    );
    for (const node of nodes) node[axis] = scale(node[axis]);
  }
  removeOverlaps(nodes, width, height);
}

function removeOverlaps(nodes, width, height) {
  const pairs = d3.cross(nodes, nodes).filter(([first, second]) => first.index < second.index);
  for (let iteration = 0; iteration < OVERLAP_ITERATIONS; iteration++) {
    // A row or column of nodes that is longer than the graph cannot be separated along its own
    // axis, so every 50th iteration uses the other axis. The last 100 iterations never do.
    const useOtherAxis = iteration % 50 === 49 && iteration < OVERLAP_ITERATIONS - 100;
    for (const [first, second] of pairs) separateNodes(first, second, useOtherAxis);
    for (const node of nodes) {
      node.x = Math.max(node.halfWidth, Math.min(width - node.halfWidth, node.x));
      node.y = Math.max(16, Math.min(height - 44, node.y));
    }
  }
}

/** Moves two overlapping nodes apart along the axis of least overlap, unless `useOtherAxis`. */
function separateNodes(first, second, useOtherAxis) {
  const upperNode = first.y < second.y ? first : second;
  const overlap = {
    x: first.halfWidth + second.halfWidth - Math.abs(first.x - second.x),
    y: 29 + LINE_HEIGHT_PX * upperNode.labelLines.length - Math.abs(first.y - second.y),
  };
  if (Math.min(overlap.x, overlap.y) < 0.5) return;
  const [leastOverlapAxis, otherAxis] = overlap.x < overlap.y ? ["x", "y"] : ["y", "x"];
  const axis = useOtherAxis ? otherAxis : leastOverlapAxis;
  const displacement = (overlap[axis] / 2) * (first[axis] < second[axis] ? -1 : 1);
  first[axis] += displacement;
  second[axis] -= displacement;
}

function getGraphNote(nodeCount) {
  const hasSelection = state.selectedItem !== null;
  if (!nodeCount) {
    return hasSelection ? "This item has no common partner." : "No two items are common together.";
  }
  const prefix = !hasSelection && nodeCount < getItemCounts().size ? "The strongest links. " : "";
  return `${prefix}A thicker line means more baskets together. Choose an item to see its partners.`;
}

/** `entries` are those that contain the selected item, by descending count. */
function renderPartners(entries) {
  const partners = [...computeCountLowerBounds(entries)].filter(
    ([item]) => item !== state.selectedItem,
  );
  const limitNote = partners.length > MAX_PARTNERS ? ` These are the first ${MAX_PARTNERS}.` : "";
  setText(
    "partners-title",
    truncateText(getItemLabel(state.selectedItem), MAX_PARTNERS_TITLE_LENGTH),
  );
  setText(
    "partners-note",
    `Often found with ${pluralize(partners.length, "other item")}.${limitNote}`,
  );
  setChildren("partners", partners.slice(0, MAX_PARTNERS).map(createPartnerRow));
  getElement("to-cart").hidden = !state.result.rules;
}

function createPartnerRow([item, count]) {
  const countLabel = createElement(
    "span",
    { className: "muted" },
    `${formatNumber(count)}+ baskets`,
  );
  return createElement("li", { className: "bar" }, createChip(item), countLabel);
}

/** Selects `item`, or nothing if it is null. `focusPartners` also moves focus to its partners. */
function selectItem(item, { focusPartners = false } = {}) {
  state.selectedItem = item;
  renderGraph();
  if (focusPartners) getElement("partners-title").focus();
}

getElement("all-items").onclick = () => selectItem(null);
getElement("to-cart").onclick = () => addToCart(state.selectedItem);
