// Loads results from the embedded report or by polling the server, and renders the page's header.

/** The data of a static report, or null if the page is served by `mfi serve`. */
const REPORT = JSON.parse(getElement("report").textContent);
const MAX_KEY_OPTIONS = 200;
const MIN_POLL_INTERVAL_MS = 1000;
const MAX_POLL_INTERVAL_MS = 5000;
const REQUEST_TIMEOUT_MS = 30000;

const polling = {
  /** Identifies the displayed data, so that the server can omit it if it is unchanged. */
  tag: "",
  /** The id of the latest request. Responses to earlier requests are discarded. */
  requestId: 0,
  timerId: null,
  isPaused: false,
  keyCount: 0,
};

/** Returns the query string that identifies a window, in the URL fragment and in requests. */
function buildWindowQuery({ key, partition }) {
  const parameters = Object.entries({ key, partition }).filter(([, value]) => value != null);
  return String(new URLSearchParams(parameters));
}

function formatWindowLabel({ key, partition }) {
  const suffix = partition == null ? "" : ` (partition ${partition})`;
  return escapeControlCharacters(key ?? "All") + suffix;
}

/** Formats in the time zone in which a report's input was read, otherwise in the browser's. */
function formatDate(timestamp) {
  const options = { dateStyle: "medium", timeStyle: "short", timeZone: REPORT?.zone };
  return new Date(timestamp).toLocaleString("en-GB", options).replace(", 00:00", "");
}

function formatSummary({ key, window: { baskets, start, end }, status, min_count: minCount }) {
  const parts = [
    REPORT && escapeControlCharacters(REPORT.source),
    key !== null && escapeControlCharacters(key),
    pluralize(baskets, "basket"),
  ];
  if (start && end) parts.push([...new Set([start, end].map(formatDate))].join(" to "));
  if (status === "threshold_raised") {
    parts.push(`too much to list, so only what is in ${pluralize(minCount, "basket")} or more`);
  }
  return parts.filter(Boolean).join(" · ");
}

/** Renders every section for `result`, or hides them all if it is null. */
function renderResult(result) {
  state.result = result;
  state.itemLabels = new Map(result?.names);
  getElement("content").hidden = !result;
  setText("summary", result && formatSummary(result));
  if (!result) return;
  setText("empty-state", null);
  renderTrends();
  renderGraph();
  renderCart();
  renderTable();
}

function renderStatus(status, text) {
  getElement("status").dataset.state = status;
  setText("status", text);
}

/** Returns the windows whose key contains `substring`, or undefined if the request fails. */
async function findWindows(substring) {
  if (REPORT) {
    return REPORT.windows
      .filter(({ key }) => (key ?? "").toLowerCase().includes(substring.toLowerCase()))
      .slice(0, MAX_KEY_OPTIONS);
  }
  const query = new URLSearchParams({ contains: substring, top: MAX_KEY_OPTIONS });
  return (await fetchApi(`keys?${query}`)).keys;
}

async function renderKeySelector() {
  const searchInput = getElement("key-search");
  const searchText = searchInput.value;
  const windows = await findWindows(searchText);
  if (!windows || searchText !== searchInput.value) return;
  const labelsByQuery = new Map(
    [...windows, state.result]
      .filter(Boolean)
      .map((entry) => [buildWindowQuery(entry), formatWindowLabel(entry)]),
  );
  setChildren(
    "key",
    [...labelsByQuery].map(([value, label]) => createElement("option", { value }, label)),
  );
  const selector = getElement("key");
  const hasAlternatives = labelsByQuery.size > (state.result ? 1 : 0);
  selector.value = state.result ? buildWindowQuery(state.result) : null;
  selector.hidden = !hasAlternatives && !searchText;
  searchInput.hidden = windows.length < MAX_KEY_OPTIONS && !searchText;
}

/** Returns the response's JSON fields and its `statusCode`, which is 0 if the request failed. */
async function fetchApi(path) {
  const headers = sessionStorage.token ? { Authorization: `Bearer ${sessionStorage.token}` } : {};
  try {
    const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
    const response = await fetch(`api/${path}`, { headers, signal });
    return { ...(await response.json()), statusCode: response.status };
  } catch {
    return { error: "The server cannot be reached. This page keeps trying.", statusCode: 0 };
  }
}

async function pollServer() {
  clearTimeout(polling.timerId);
  const requestId = ++polling.requestId;
  const startTimeMs = performance.now();
  const response = await fetchApi(`page?${location.hash.slice(1)}&tag=${polling.tag}`);
  if (requestId !== polling.requestId) return;
  getElement("login").hidden = response.statusCode !== 401;
  if (response.statusCode === 401) {
    promptForToken();
    return;
  }
  if (response.statusCode === 200) handleSuccess(response);
  else handleFailure(response);
  if (polling.isPaused) return;
  // A result that is slow to fetch and render is polled less often, to keep the page responsive.
  const elapsedMs = performance.now() - startTimeMs;
  const delayMs = Math.min(MAX_POLL_INTERVAL_MS, Math.max(MIN_POLL_INTERVAL_MS, 3 * elapsedMs));
  polling.timerId = setTimeout(pollServer, delayMs);
}

/** `result` is undefined if the page already has the data that `tag` identifies. */
function handleSuccess({ result, tag, age, now, keys: keyCount, warning }) {
  const isNewMinute = Math.floor(now / MINUTE_MS) !== Math.floor(state.serverTimeMs / MINUTE_MS);
  polling.tag = tag;
  if (result || isNewMinute) state.serverTimeMs = now;
  if (result) {
    // If the request has no key, the server selects one. Storing it in the URL pins that choice.
    if (result.key !== null) history.replaceState(null, "", `#${buildWindowQuery(result)}`);
    renderResult(result);
  } else if (isNewMinute) {
    renderTrends();
  }
  if (keyCount !== polling.keyCount || getElement("key").value !== buildWindowQuery(state.result)) {
    renderKeySelector();
  }
  polling.keyCount = keyCount;
  setText("warning", warning);
  renderStatus(warning ? "disconnected" : "live", `Updated ${formatAge(age)}`);
  getElement("pause").hidden = false;
}

/** The last result stays on the page, unless the server reports that there is none. */
function handleFailure({ error, statusCode }) {
  const isNotFound = statusCode === 404;
  if (isNotFound) {
    polling.tag = "";
    renderResult(null);
    renderKeySelector();
  }
  setText("warning", state.result && `${error} What you see may be out of date.`);
  setText(
    "empty-state",
    !state.result && (isNotFound ? `${error} It will appear here by itself.` : error),
  );
  if (isNotFound) renderStatus("waiting", "Waiting");
  else renderStatus("disconnected", "Not connected");
}

function promptForToken() {
  polling.tag = "";
  renderResult(null);
  for (const id of ["empty-state", "warning", "status"]) setText(id, null);
  getElement("pause").hidden = true;
  setText(
    "login-hint",
    sessionStorage.token ? "That token is not right." : "Ask whoever runs mfi serve for it.",
  );
  getElement("token").focus();
}

function setPaused(isPaused) {
  polling.isPaused = isPaused;
  setText("pause", isPaused ? "Resume" : "Pause");
  if (!isPaused) {
    pollServer();
    return;
  }
  // Discards the response to any request in flight.
  polling.requestId++;
  clearTimeout(polling.timerId);
  renderStatus("paused", "Paused");
}

/** Displays the window in the URL fragment. A report defaults to its largest window. */
function loadSelectedWindow() {
  if (!REPORT) {
    setPaused(false);
    return;
  }
  const { windows } = REPORT;
  const requested = windows.find((result) => buildWindowQuery(result) === location.hash.slice(1));
  renderResult(requested ?? d3.greatest(windows, (result) => result.window.baskets) ?? null);
  setText("empty-state", !windows.length && "The file gave no result.");
  renderKeySelector();
}

getElement("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = getElement("token").value.trim();
  getElement("token").value = "";
  pollServer();
};
getElement("pause").onclick = () => setPaused(!polling.isPaused);
getElement("key").onchange = () => {
  location.hash = getElement("key").value;
};
getElement("key-search").oninput = renderKeySelector;
addEventListener("hashchange", loadSelectedWindow);
addEventListener("resize", () => state.result && renderGraph());
loadSelectedWindow();
getElement("pause").hidden = true;
