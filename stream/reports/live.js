// The dashboard: polls live.json every second and updates the page in place. Requires dom.js, charts.js and person.js.
"use strict";

const MAX_RETAINED_SAMPLES = 1800;
const POLL_INTERVAL_MILLISECONDS = 1000;
const REQUEST_TIMEOUT_MILLISECONDS = 3000;
const SELECTABLE_METRICS = ["hr@1", "hr@5", "hr@10", "mrr@10"];
const LEADERBOARD_METRICS = ["hr@1", "hr@5", "mrr@10"];
const SYSTEM_METRICS = ["throughput", "latency", "lag", "memory"];
const ENSEMBLE_MODEL_NAME = "blend";
const MISSING_VALUE_TEXT = "–";
const TIME_OF_DAY_PATTERN = /^([01]\d|2[0-3]):[0-5]\d$/;
const CLASS_NAME_BY_STATUS = { live: "good", finished: "", paused: "", "no messages": "" };

/** The time series of the server's current run, oldest first. */
let samples = [];
/** The most recent live.json response, or null before the first one. */
let latestResponse = null;
let selectedMetric = "hr@5";
let isPaused = false;
/** Incremented by each request and by pausing, so that a stale response can be recognized. */
let latestRequestId = 0;
let pollTimerId = 0;

/**
 * Format a fraction as a percentage with one decimal.
 * @param {?number} fraction
 * @returns {string}
 */
function formatPercentage(fraction) {
  return fraction == null ? MISSING_VALUE_TEXT : `${(100 * fraction).toFixed(1)}%`;
}

/**
 * Format a metric with three decimals.
 * @param {?number} value
 * @returns {string}
 */
function formatMetric(value) {
  return value == null ? MISSING_VALUE_TEXT : value.toFixed(3);
}

/**
 * Format a difference between metrics with three decimals and an explicit sign.
 * @param {?number} value
 * @returns {string}
 */
function formatDifference(value) {
  return `${value < 0 ? "" : "+"}${formatMetric(value)}`;
}

/**
 * Format a count or rate in compact notation.
 * @param {?number} value
 * @returns {string}
 */
function formatCount(value) {
  return value == null ? MISSING_VALUE_TEXT : formatNumber(value);
}

/**
 * Create a table row.
 * @param {(HTMLTableCellElement|string)[]} cells A string is wrapped in a data cell.
 * @param {Object<string, *>} [attributes]
 * @returns {HTMLTableRowElement}
 */
function createTableRow(cells, attributes = {}) {
  const cellElements = cells.map(cell => cell instanceof HTMLTableCellElement ? cell : createElement("td", {}, cell));
  return createElement("tr", attributes, ...cellElements);
}

/**
 * Create a left-aligned table cell whose text can wrap.
 * @param {"td"|"th"} tagName
 * @param {string} text
 * @returns {HTMLTableCellElement}
 */
function createTextCell(tagName, text) {
  return createElement(tagName, { class: "text prose" }, text);
}

/**
 * Create a header cell for each of `labels`.
 * @param {string[]} labels
 * @returns {HTMLTableCellElement[]}
 */
function createHeaderCells(labels) {
  return labels.map(label => createElement("th", {}, label));
}

/**
 * Create a tile that displays one headline value.
 * @param {string} value
 * @param {string} label
 * @param {string} caption The scope of the value, such as its time window.
 * @param {string} [className]
 * @returns {HTMLDivElement}
 */
function createTile(value, label, caption, className = "tile") {
  return createElement(
    "div",
    { class: className },
    createElement("b", {}, value),
    createElement("span", {}, label),
    createElement("small", {}, caption),
  );
}

/**
 * Return a chart point for each retained sample.
 * @param {function(Object): ?number} getValue Extracts the y value from a sample.
 * @returns {Point[]}
 */
function getTimeSeriesPoints(getValue) {
  return samples.map(sample => [sample.time, getValue(sample)]);
}

/** Draw the headline values of the latest sample. */
function drawTiles() {
  if (!samples.length) {
    patchChildren(getElement("tiles"));
    return;
  }
  const { recent, throughput, latency, users: userCount } = samples.at(-1);
  const primaryModelIndex = latestResponse.models[latestResponse.published];
  const accuracyCaption = `last ${recent.targets.toLocaleString("en")} targets`;
  const createAccuracyTile = (value, label) => createTile(value, label, accuracyCaption, "tile lead");
  const tiles = [
    createAccuracyTile(formatPercentage(recent["hr@1"][primaryModelIndex]), "right first time"),
    createAccuracyTile(formatPercentage(recent["hr@5"][primaryModelIndex]), "in the top five"),
    createAccuracyTile(formatMetric(recent["mrr@10"][primaryModelIndex]), "MRR@10"),
  ];
  if (latestResponse.published === ENSEMBLE_MODEL_NAME) {
    // The last element is the ensemble's accuracy in on-request mode.
    tiles.push(createAccuracyTile(formatMetric(recent["mrr@10"].at(-1)), "MRR@10 on request"));
  }

  const rateCaption = latestResponse.state === "finished" ? "at the end" : "last 3 seconds";
  const latencyText = latency === null ? MISSING_VALUE_TEXT : `${formatCount(latency)} ms`;
  tiles.push(
    createTile(formatCount(throughput), "messages a second", rateCaption),
    createTile(latencyText, "engine latency, p99", rateCaption),
    createTile(formatCount(userCount), "users", "in memory or on disk"),
  );
  patchChildren(getElement("tiles"), ...tiles);
}

/** Draw the chart of the selected accuracy metric, and the buttons that select the metric. */
function drawAccuracyChart() {
  const { models, published: primaryModelName, baselines, marks } = latestResponse;
  const seriesList = Object.entries(models).map(([name, modelIndex]) => ({
    name,
    points: getTimeSeriesPoints(sample => sample.recent[selectedMetric][modelIndex]),
  }));
  drawChart(getElement("accuracy"), seriesList, {
    x: "time",
    height: 310,
    lead: primaryModelName,
    baselines,
    marks: marks.map(annotation => ({ ...annotation, x: annotation.time })),
  });

  const buttons = SELECTABLE_METRICS.map(metric =>
    createElement("button", { value: metric, "aria-pressed": `${metric === selectedMetric}` }, metric.toUpperCase()));
  patchChildren(getElement("figures"), ...buttons);
}

/** Draw the table of cumulative accuracy by model, in descending order of MRR@10. */
function drawLeaderboard() {
  const { models, published: primaryModelName, baselines, totals, words: descriptions } = latestResponse;
  const styles = assignStyles(Object.keys(models), { lead: primaryModelName, baselines });
  const rankedModels = Object.entries(models)
    .sort(([, firstIndex], [, secondIndex]) => totals["mrr@10"][secondIndex] - totals["mrr@10"][firstIndex]);

  const rows = rankedModels.map(([name, modelIndex]) => {
    const swatch = createSwatch(styles.get(name));
    const nameCell = createElement("td", { class: "prose", title: descriptions[name] }, swatch, name);
    if (baselines.includes(name)) nameCell.append(" ", createSpan("tag", "baseline"));
    const metricCells = LEADERBOARD_METRICS.map(metric => formatMetric(totals[metric][modelIndex]));
    return createTableRow([nameCell, ...metricCells], name === primaryModelName ? { class: "lead" } : {});
  });
  const labels = ["model", ...LEADERBOARD_METRICS].map(label => label.toUpperCase());
  patchChildren(getElement("leaderboard"), createTableRow(createHeaderCells(labels)), ...rows);
}

/**
 * Draw the impression metrics of each A/B variant, and the differences between variants.
 * @param {{variants: Object[], differences: Object[]}} impressions The `showings` field of live.json.
 */
function drawImpressions({ variants, differences }) {
  getElement("showings").hidden = !variants.length;
  const headerRow = createTableRow([
    createTextCell("th", "surface"),
    createTextCell("th", "variant"),
    ...createHeaderCells(["users", "targets", "HR", "MRR"]),
  ]);
  const variantRows = variants.map(metrics => createTableRow([
    createTextCell("td", metrics.surface),
    createTextCell("td", metrics.variant),
    formatCount(metrics.users),
    formatCount(metrics.targets),
    formatMetric(metrics["hr@20"]),
    formatMetric(metrics["mrr@20"]),
  ]));
  patchChildren(getElement("variants"), headerRow, ...variantRows);

  const differenceRows = differences.map(({ surface, figure: metric, variant, against, difference, interval }) =>
    createTableRow([
      createTextCell("td", `${surface}: ${metric.toUpperCase()} of ${variant} less ${against}`),
      formatDifference(difference),
      interval ? interval.map(formatDifference).join(" to ") : "too little data",
    ]));
  patchChildren(getElement("differences"), ...differenceRows);
}

/** Draw the throughput, latency, lag and memory charts. The lag chart is hidden if no sample has a lag. */
function drawSystemCharts() {
  getElement("lagging").hidden = samples.every(sample => sample.lag === null);
  const visibleMetrics = SYSTEM_METRICS.filter(name => getElement(name).clientWidth);
  for (const name of visibleMetrics) {
    const series = { name, points: getTimeSeriesPoints(sample => sample[name]) };
    drawChart(getElement(name), [series], { x: "time", height: 130, fromZero: true, lead: name });
  }
}

/** Draw the message counts by outcome, followed by the rejection reasons. Only "rejected" is shown when zero. */
function drawOutcomes() {
  // The em space indents the reasons.
  const rejectionCounts = Object.entries(latestResponse.rejects).map(([reason, count]) => [`\u2003${reason}`, count]);
  const rows = [...Object.entries(latestResponse.outcomes), ...rejectionCounts]
    .filter(([label, count]) => count || label === "rejected")
    .map(([label, count]) => createTableRow([label, count.toLocaleString("en")]));
  patchChildren(getElement("outcomes"), ...rows);
}

/** Draw the definitions of terms and models. */
function drawGlossary() {
  const entries = Object.entries(latestResponse.words).flatMap(([term, definition]) => [
    createElement("dt", {}, term),
    createElement("dd", {}, definition),
  ]);
  patchChildren(getElement("words"), ...entries);
}

/** Draw the whole page from `latestResponse` and `samples`. */
function drawDashboard() {
  const { source, deployment, partitions } = latestResponse;
  const sourceText = source || `deployment ${deployment}, partitions ${partitions.join(", ") || "none yet"}`;
  patchChildren(getElement("source"), sourceText);
  drawGlossary();
  drawTiles();
  drawAccuracyChart();
  drawLeaderboard();
  drawImpressions(latestResponse.showings);
  drawUserPanel(latestResponse.people, latestResponse.published === ENSEMBLE_MODEL_NAME);
  drawSystemCharts();
  drawOutcomes();
}

/**
 * Display `status` in the header. A status that is not in `CLASS_NAME_BY_STATUS` is styled as an error.
 * @param {string} status
 */
function drawStatus(status) {
  getElement("status").className = CLASS_NAME_BY_STATUS[status] ?? "bad";
  patchChildren(getElement("status"), `● ${status}`);
}

/**
 * Request the samples after the last retained one, and the data of the selected user.
 * @returns {Promise<?Object>} The body of live.json, or null for an HTTP error status.
 */
async function fetchLiveData() {
  const { user = "", at: timeOfDay = "" } = getUserSelection();
  const query = new URLSearchParams({
    run: latestResponse?.run ?? "",
    after: samples.at(-1)?.time ?? 0,
    user,
    at: TIME_OF_DAY_PATTERN.test(timeOfDay) ? timeOfDay : "",
    find: getElement("find").value,
  });
  // `fetch` throws for some characters in a header, so everything but printable ASCII is replaced.
  const token = sessionStorage.token?.replace(/[^ -~]/g, "?");
  const response = await fetch(`live.json?${query}`, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MILLISECONDS),
  });
  return response.ok ? response.json() : null;
}

/** Fetch and draw the latest data, and schedule the next poll. A response to a superseded request is discarded. */
async function refreshDashboard() {
  clearTimeout(pollTimerId);
  const requestId = ++latestRequestId;
  const response = await fetchLiveData().catch(() => null);
  if (requestId !== latestRequestId) return;
  if (!isPaused) pollTimerId = setTimeout(refreshDashboard, POLL_INTERVAL_MILLISECONDS);
  if (!response) {
    drawStatus("not answering");
    return;
  }

  drawStatus(isPaused ? "paused" : response.state);
  // A different run id means that the server has restarted, so the earlier samples are obsolete.
  const previousSamples = response.run === latestResponse?.run ? samples : [];
  samples = [...previousSamples, ...response.samples].slice(-MAX_RETAINED_SAMPLES);
  latestResponse = response;
  drawDashboard();
}

/** Pause or resume polling. Pausing also discards the response to any request in flight. */
function togglePause() {
  isPaused = !isPaused;
  getElement("pause").setAttribute("aria-pressed", isPaused);
  if (isPaused) {
    latestRequestId++;
    clearTimeout(pollTimerId);
    drawStatus("paused");
  } else {
    refreshDashboard();
  }
}

getElement("figures").addEventListener("click", event => {
  selectedMetric = event.target.value ?? selectedMetric;
  drawAccuracyChart();
});
getElement("glossary-link").addEventListener("click", event => {
  // Following the link would overwrite the URL fragment, which stores the selected user.
  event.preventDefault();
  getElement("words").scrollIntoView();
});
getElement("pause").addEventListener("click", togglePause);
addEventListener("resize", () => {
  if (latestResponse) drawDashboard();
});
addUserPanelListeners(refreshDashboard);
refreshDashboard();
