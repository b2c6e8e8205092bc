// The cards of trend events: new, rising, falling and ended patterns.

/** The label of each event type, in the order in which one result's events are displayed. */
const EVENT_LABELS = { new: "New", rising: "Rising", falling: "Falling", ended: "Over" };
const COLLAPSED_EVENT_COUNT = 8;
const MAX_EVENT_CHIPS = 8;
const NARROW_TRENDS_WIDTH_PX = 600;
let areTrendsExpanded = false;

function renderTrends() {
  const { trends } = state.result;
  // `trends` is ordered newest first, so the first event of a group is the pattern's latest.
  const latestEvents = d3
    .groups(trends ?? [], (event) => JSON.stringify(event.items))
    .map(([, events]) => events[0]);
  const events = d3.sort(
    latestEvents,
    (event) => -(event.timestamp ?? event.sequence),
    (event) => Object.keys(EVENT_LABELS).indexOf(event.event),
  );
  const isNarrow = getElement("trends").clientWidth < NARROW_TRENDS_WIDTH_PX;
  const collapsedCount = isNarrow ? COLLAPSED_EVENT_COUNT / 2 : COLLAPSED_EVENT_COUNT;
  const visibleEvents = areTrendsExpanded ? events : events.slice(0, collapsedCount);
  const toggleLabel = areTrendsExpanded ? "Show fewer" : `Show all ${events.length}`;
  setChildren("trends", visibleEvents.map(createEventCard));
  setText("more-trends", events.length > collapsedCount && toggleLabel);
  setText("trends-note", getTrendsNote(trends));
}

function getTrendsNote(trends) {
  if (trends?.length) return "Changes too large to be chance, the latest first.";
  if (trends) return "Nothing has changed by more than chance so far.";
  return REPORT
    ? "To see what is new, make this report with --window and --trends."
    : "To see what is new, give the worker and mfi serve the same --trends-topic.";
}

function createEventCard(event) {
  const badge = createElement(
    "span",
    { className: `badge ${event.event}` },
    EVENT_LABELS[event.event],
  );
  const time = createElement("span", { className: "muted" }, formatEventTime(event));
  const description = `In ${formatPercent(event.support)} of baskets, ${formatSupportChange(event)}`;
  return createElement(
    "li",
    { className: "card" },
    createElement("div", { className: "bar" }, badge, time),
    createElement("div", { className: "chips" }, ...createChips(event.items, MAX_EVENT_CHIPS)),
    createElement(
      "p",
      { className: "muted", title: pluralize(event.count, "basket") },
      description,
    ),
  );
}

function formatSupportChange(event) {
  if (event.event === "ended") return "no longer common";
  if (!event.baseline_count) return "none before";
  const direction = event.event === "falling" ? "down" : "up";
  return `${direction} from ${formatPercent(event.baseline_support)}`;
}

function formatEventTime(event) {
  if (REPORT) {
    if (event.end) return formatDate(event.end);
    return `${pluralize(state.result.sequence - event.sequence, "update")} ago`;
  }
  // The age is rounded down to minutes, so that the cards need not be rendered every second.
  const ageMinutes = Math.floor((state.serverTimeMs - event.timestamp) / MINUTE_MS);
  return formatAge(ageMinutes * 60);
}

getElement("more-trends").onclick = () => {
  areTrendsExpanded = !areTrendsExpanded;
  renderTrends();
};
