// Draws SVG line charts and scatter plots, with tooltips for mouse, touch and keyboard. Requires dom.js.
"use strict";

/**
 * @typedef {[number, ?number, string?]} Point x, y and a scatter plot's label. A null y breaks a line.
 * @typedef {{name: string, points: Point[]}} Series
 * @typedef {{color: string, width: number, dashArray?: string}} LineStyle
 * @typedef {{x: number, kind: string, text: string}} Annotation A vertical line labeled `kind`, with a tooltip `text`.
 */

/**
 * @typedef {Object} ChartOptions
 * @property {string} [lead] The name of the series to emphasize.
 * @property {string[]} [baselines] The names of the series to draw dashed.
 * @property {string} [x] The format of the x axis: a key of `X_AXIS_FORMATS`. The default is "number".
 * @property {string} [xTitle] The title of the x axis.
 * @property {number} [height] The height in pixels.
 * @property {boolean} [fromZero] Whether the y axis starts at zero.
 * @property {boolean} [scatter] Whether to draw points without lines or axes.
 * @property {boolean} [legend] Whether to show a legend.
 * @property {Annotation[]} [marks] The annotations to draw.
 */

/**
 * @typedef {Object} Layout
 * @property {number} width The width of the chart in pixels.
 * @property {number} height The height of the chart in pixels.
 * @property {{left: number, right: number, top: number, bottom: number}} plotArea The plot's bounds in pixels.
 * @property {[number, number]} xDomain The range of the x axis.
 * @property {[number, number]} yDomain The range of the y axis.
 * @property {function(number): number} scaleX Converts an x value to pixels.
 * @property {function(number): number} scaleY Converts a y value to pixels.
 * @property {{format: function(number): string, minTickStep: number}} xAxis The entry of `X_AXIS_FORMATS`.
 */

/**
 * @typedef {Object} TooltipTarget A position that the cursor snaps to.
 * @property {number|string} key The x value or label, which identifies the target across redraws.
 * @property {number} x The horizontal position in pixels.
 * @property {?number} y The vertical position in pixels, or null in a line chart.
 * @property {function(): string} getTitle Returns the tooltip's first line.
 * @property {{sortValue: number, render: function(): Element}[]} rows The tooltip's other lines, rendered on demand.
 */

const PALETTE = [
  "#f2820d", "#12a594", "#d6409f", "#8e4ec6", "#5bb450", "#e5484d",
  "#00a2c7", "#b5930b", "#6e8a3a", "#e38fb0", "#3e63a0",
];
const BASELINE_STYLES = [
  { color: "var(--color-muted)", dashArray: "1 4" },
  { color: "#ad7f58", dashArray: "6 4" },
];
const PRIMARY_STYLE = { color: "var(--color-primary)", width: 2.8 };
const LINE_WIDTH_PIXELS = 1.5;
const DEFAULT_HEIGHT_PIXELS = 260;
const X_TICK_SPACING_PIXELS = 110;
const Y_TICK_SPACING_PIXELS = 45;
const ANNOTATION_LABEL_SPACING_PIXELS = 44;
const TOOLTIP_OFFSET_PIXELS = 12;
const SECONDS_PER_DAY = 86400;

const X_AXIS_FORMATS = {
  number: { minTickStep: 0, format: formatNumber },
  time: { minTickStep: 1, format: seconds => new Date(seconds * 1000).toLocaleTimeString("en-GB") },
  date: { minTickStep: SECONDS_PER_DAY, format: seconds => new Date(seconds * 1000).toISOString().slice(0, 10) },
  power: { minTickStep: 1, format: exponent => formatNumber(2 ** exponent) },
};

/**
 * Format `value` in compact notation with three significant digits, such as "12.3K".
 * @param {number} value
 * @returns {string}
 */
function formatNumber(value) {
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
}

/**
 * Limit `value` to the range from `min` to `max`. If the range is empty, return `max`.
 * @param {number} value
 * @param {number} min
 * @param {number} max
 * @returns {number}
 */
function clamp(value, min, max) {
  return Math.min(Math.max(value, min), max);
}

/**
 * Assign a line style to each series. The primary series is emphasized, and baselines are dashed.
 * @param {string[]} seriesNames
 * @param {ChartOptions} options
 * @returns {Map<string, LineStyle>}
 */
function assignStyles(seriesNames, { lead: primaryName, baselines = [] }) {
  let paletteIndex = 0;
  return new Map(seriesNames.map(name => {
    if (name === primaryName) return [name, PRIMARY_STYLE];
    const style = BASELINE_STYLES[baselines.indexOf(name)] ?? { color: PALETTE[paletteIndex++ % PALETTE.length] };
    return [name, { width: LINE_WIDTH_PIXELS, ...style }];
  }));
}

/**
 * Create an SVG path.
 * @param {LineStyle} style
 * @param {string} pathData The value of the `d` attribute.
 * @param {Object<string, *>} [attributes] Additional attributes.
 * @returns {SVGPathElement}
 */
function createPath(style, pathData, attributes) {
  return createElement("path", {
    d: pathData,
    style: `stroke: ${style.color}`,
    "stroke-width": style.width,
    "stroke-dasharray": style.dashArray ?? "none",
    ...attributes,
  });
}

/**
 * Create a short sample of a line for a legend or tooltip.
 * @param {LineStyle} style
 * @returns {SVGSVGElement}
 */
function createSwatch(style) {
  const path = createPath({ ...style, width: style.dashArray ? 2 : 4 }, "M2 4h14");
  return createElement("svg", { class: "swatch", viewBox: "0 0 18 8", "aria-hidden": true }, path);
}

/**
 * Return evenly spaced tick values, with a step of 1, 2 or 5 times a power of ten.
 * @param {[number, number]} domain
 * @param {number} maxIntervalCount
 * @param {number} [minStep]
 * @returns {number[]}
 */
function computeTicks([min, max], maxIntervalCount, minStep = 0) {
  const rawStep = Math.max((max - min) / maxIntervalCount, minStep);
  const magnitude = 10 ** Math.floor(Math.log10(rawStep));
  const step = [1, 2, 5, 10].map(factor => factor * magnitude).find(candidate => candidate >= rawStep);
  const roundingTolerance = step / 1e6;
  const ticks = [];
  for (let index = Math.ceil(min / step); index * step <= max + roundingTolerance; index++) {
    // `|| 0` converts negative zero, which would be formatted as "-0".
    ticks.push(index * step || 0);
  }
  return ticks;
}

/**
 * Return the minimum and maximum of `values`, or [0, 1] if there are none.
 * @param {number[]} values
 * @returns {[number, number]}
 */
function computeExtent(values) {
  let min = Infinity;
  let max = -Infinity;
  for (const value of values) {
    min = Math.min(min, value);
    max = Math.max(max, value);
  }
  return min > max ? [0, 1] : [min, max];
}

/**
 * Return the range of the y axis, with padding. It extends below zero only if a value is negative.
 * @param {number[]} values
 * @param {boolean} [startsAtZero]
 * @returns {[number, number]}
 */
function computeYDomain(values, startsAtZero) {
  const [min, max] = computeExtent(values);
  const padding = (max - min) * 0.06 || Math.abs(max) * 0.1 || 1;
  if (startsAtZero) return [0, max + padding];
  return [min < 0 ? min - padding : Math.max(min - padding, 0), max + padding];
}

/**
 * Compute the plot area and the scales from data values to pixels.
 * @param {Point[]} points The points of all series, without null values.
 * @param {number} width The available width in pixels.
 * @param {ChartOptions} options
 * @returns {Layout}
 */
function computeLayout(points, width, options) {
  const height = options.height ?? DEFAULT_HEIGHT_PIXELS;
  const left = options.scatter ? 8 : 40;
  const right = width - 10;
  const top = 16;
  const bottom = height - (options.xTitle ? 36 : 20);

  const [firstX, lastX] = computeExtent(points.map(([x]) => x));
  const [minX, maxX] = firstX === lastX ? [firstX - 1, lastX + 1] : [firstX, lastX];
  const [minY, maxY] = computeYDomain(points.map(([, y]) => y), options.fromZero);
  return {
    width,
    height,
    plotArea: { left, right, top, bottom },
    xDomain: [minX, maxX],
    yDomain: [minY, maxY],
    scaleX: x => left + (x - minX) / (maxX - minX) * (right - left),
    scaleY: y => bottom - (y - minY) / (maxY - minY) * (bottom - top),
    xAxis: X_AXIS_FORMATS[options.x ?? "number"],
  };
}

/**
 * Create the grid lines, the tick labels and the title of the x axis.
 * @param {Layout} layout
 * @param {?string} [xTitle]
 * @returns {SVGElement[]}
 */
function createAxes({ width, height, plotArea, xDomain, yDomain, scaleX, scaleY, xAxis }, xTitle) {
  const yTicks = computeTicks(yDomain, height / Y_TICK_SPACING_PIXELS).flatMap(value => {
    const y = scaleY(value);
    return [
      createElement("line", { class: "grid", x1: plotArea.left, x2: plotArea.right, y1: y, y2: y }),
      createElement("text", { x: plotArea.left - 6, y: y + 4, "text-anchor": "end" }, formatNumber(value)),
    ];
  });
  const xTicks = computeTicks(xDomain, width / X_TICK_SPACING_PIXELS, xAxis.minTickStep).map(value =>
    createCenteredText(Math.min(scaleX(value), width - 34), plotArea.bottom + 15, xAxis.format(value)));
  const title = createCenteredText((plotArea.left + plotArea.right) / 2, height - 3, xTitle ?? "");
  return [...yTicks, ...xTicks, title];
}

/**
 * Create SVG text that is centered horizontally on a position in pixels.
 * @param {number} x
 * @param {number} y
 * @param {string} text
 * @returns {SVGTextElement}
 */
function createCenteredText(x, y, text) {
  return createElement("text", { x, y, "text-anchor": "middle" }, text);
}

/**
 * Create a vertical line for each annotation. A label that would overlap the previous one is omitted.
 * @param {Layout} layout
 * @param {Annotation[]} annotations Sorted by x.
 * @returns {SVGGElement[]}
 */
function createAnnotations({ width, plotArea, scaleX }, annotations) {
  let previousLabelX = -Infinity;
  return annotations.map(annotation => {
    const x = scaleX(annotation.x);
    const hasLabel = x - previousLabelX > ANNOTATION_LABEL_SPACING_PIXELS;
    if (hasLabel) previousLabelX = x;
    const line = createElement("line", { x1: x, x2: x, y1: plotArea.top, y2: plotArea.bottom });
    const label = createCenteredText(Math.min(x, width - 22), 11, hasLabel ? annotation.kind : "");
    return createElement("g", { class: `mark ${annotation.kind}` }, line, label);
  });
}

/**
 * Create one series of a scatter plot.
 * @param {Layout} layout
 * @param {Point[]} points
 * @param {LineStyle} style
 * @returns {SVGGElement}
 */
function createScatterSeries({ scaleX, scaleY }, points, style) {
  const circles = points.map(([x, y]) => createElement("circle", { cx: scaleX(x), cy: scaleY(y), r: 4 }));
  return createElement("g", { style: `fill: ${style.color}` }, ...circles);
}

/**
 * Create one series of a line chart. A null y breaks the line, and a point between two breaks is drawn as a dot.
 * @param {Layout} layout
 * @param {Point[]} points
 * @param {LineStyle} style
 * @returns {SVGGElement}
 */
function createLineSeries({ scaleX, scaleY }, points, style) {
  const commands = points.map(([x, y], index) => {
    if (y === null) return "";
    const isSegmentStart = points[index - 1]?.[1] == null;
    // The zero-length line "h0" makes the round line cap visible at an isolated point.
    return `${isSegmentStart ? "M" : "L"}${scaleX(x).toFixed(1)} ${scaleY(y).toFixed(1)}h0`;
  });
  const isolatedPointCommands = commands.filter((command, index) => command.startsWith("M") && !commands[index + 1]);
  const line = createPath(style, commands.join(""), { class: "series" });
  const dots = createPath({ color: style.color, width: style.width + 2 }, isolatedPointCommands.join(""));
  return createElement("g", {}, line, dots);
}

/**
 * Group the points by label or x value into tooltip targets, and attach each annotation to the nearest one.
 * @param {Layout} layout
 * @param {Series[]} seriesList
 * @param {Map<string, LineStyle>} styles
 * @param {Annotation[]} annotations
 * @param {boolean} [isScatter]
 * @returns {TooltipTarget[]} Sorted from left to right.
 */
function buildTooltipTargets({ scaleX, scaleY, xAxis }, seriesList, styles, annotations, isScatter) {
  const targetsByKey = new Map();
  for (const { name, points } of seriesList) {
    for (const [x, y, label] of points) {
      if (y === null) continue;
      const key = label ?? x;
      if (!targetsByKey.has(key)) {
        const getTitle = () => label ?? xAxis.format(x);
        targetsByKey.set(key, { key, x: scaleX(x), y: isScatter ? scaleY(y) : null, getTitle, rows: [] });
      }
      const render = () =>
        createElement("div", {}, createSwatch(styles.get(name)), isScatter ? name : `${name} ${formatNumber(y)}`);
      targetsByKey.get(key).rows.push({ sortValue: y, render });
    }
  }

  const targets = [...targetsByKey.values()].sort((first, second) => first.x - second.x);
  for (const annotation of annotations) {
    const render = () => createElement("div", { class: "prose" }, annotation.text);
    findNearestTarget(targets, [scaleX(annotation.x), 0]).rows.push({ sortValue: Infinity, render });
  }
  return targets;
}

/**
 * Return the target nearest to a position. In a line chart, only the horizontal distance counts.
 * @param {TooltipTarget[]} targets
 * @param {[number, number]} position In pixels.
 * @returns {TooltipTarget|undefined}
 */
function findNearestTarget(targets, [x, y]) {
  const getDistance = target => Math.hypot(target.x - x, (target.y ?? y) - y);
  return targets.reduce((nearest, target) => getDistance(target) < getDistance(nearest) ? target : nearest, targets[0]);
}

/**
 * Draw the cursor and tooltip for the current selection, or hide them if there is none.
 *
 * A mouse selects a screen position, so its target changes as new data arrives. Touch and keyboard select a target by
 * key, so the cursor follows that target.
 * @param {HTMLElement} container
 */
function drawTooltip(container) {
  const { targets, layout, mousePosition, selectedKey } = container.chartState;
  const target = mousePosition
    ? findNearestTarget(targets, mousePosition)
    : targets.find(({ key }) => key === selectedKey);
  const tooltip = container.querySelector(".tip");
  const cursor = container.querySelector(".cursor");
  tooltip.hidden = !target;
  if (!target) {
    patchChildren(cursor);
    return;
  }

  const cursorShape = target.y === null
    ? createElement("line", { x1: target.x, x2: target.x, y1: layout.plotArea.top, y2: layout.plotArea.bottom })
    : createElement("circle", { cx: target.x, cy: target.y, r: 7 });
  patchChildren(cursor, cursorShape);

  const rows = target.rows.toSorted((first, second) => second.sortValue - first.sortValue);
  patchChildren(tooltip, target.getTitle(), ...rows.map(row => row.render()));
  const left = target.x > layout.width / 2
    ? target.x - tooltip.offsetWidth - TOOLTIP_OFFSET_PIXELS
    : target.x + TOOLTIP_OFFSET_PIXELS;
  tooltip.style.left = `${Math.max(left, 0)}px`;
}

/**
 * Replace a chart's selection and redraw its tooltip.
 * @param {HTMLElement} container
 * @param {{mousePosition?: [number, number], selectedKey?: (number|string)}} selection Empty to select nothing.
 */
function setSelection(container, { mousePosition = null, selectedKey = null }) {
  Object.assign(container.chartState, { mousePosition, selectedKey });
  drawTooltip(container);
}

/**
 * Move a chart's selection in response to an arrow key, Home or End.
 * @param {HTMLElement} container
 * @param {KeyboardEvent} event
 */
function handleChartKeyDown(container, event) {
  const { targets, selectedKey } = container.chartState;
  const index = targets.findIndex(({ key }) => key === selectedKey);
  const lastIndex = targets.length - 1;
  const newIndex = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: lastIndex }[event.key];
  if (newIndex === undefined) return;
  event.preventDefault();
  setSelection(container, { selectedKey: targets[clamp(newIndex, 0, lastIndex)]?.key });
}

/**
 * Add a chart's SVG, tooltip and legend elements and its event handlers to an empty container.
 * @param {HTMLElement} container It must be inside a section with a heading, which becomes the accessible name.
 */
function initializeChart(container) {
  const heading = container.closest("section").querySelector("h2").textContent;
  const svg = createElement(
    "svg",
    { role: "img", "aria-label": `${heading}. The arrow keys give values.` },
    createElement("g"),
    createElement("g", { class: "cursor" }),
  );
  const tooltip = createElement("div", { class: "tip", role: "status", hidden: "" });
  container.append(svg, tooltip, createElement("div", { class: "legend" }));
  container.tabIndex = 0;

  const handlePointer = event => {
    const bounds = svg.getBoundingClientRect();
    const position = [event.clientX - bounds.left, event.clientY - bounds.top];
    if (event.pointerType === "mouse") setSelection(container, { mousePosition: position });
    else setSelection(container, { selectedKey: findNearestTarget(container.chartState.targets, position)?.key });
  };
  container.addEventListener("pointerdown", handlePointer);
  container.addEventListener("pointermove", handlePointer);
  container.addEventListener("pointerleave", event => {
    if (event.pointerType === "mouse") setSelection(container, {});
  });
  container.addEventListener("focus", () => {
    if (!container.matches(":focus-visible")) return;
    setSelection(container, { selectedKey: container.chartState.targets.at(-1)?.key });
  });
  container.addEventListener("blur", () => {
    setSelection(container, { mousePosition: container.chartState.mousePosition });
  });
  container.addEventListener("keydown", event => handleChartKeyDown(container, event));
}

/**
 * Draw a chart, or update it in place and preserve its selection.
 * @param {HTMLElement} container
 * @param {Series[]} seriesList
 * @param {ChartOptions} [options]
 */
function drawChart(container, seriesList, options = {}) {
  if (!container.chartState) initializeChart(container);
  const points = seriesList.flatMap(series => series.points).filter(([, y]) => y !== null);
  const hasData = points.length > 0;
  const layout = computeLayout(points, container.clientWidth, options);
  const styles = assignStyles(seriesList.map(series => series.name), options);
  const [minX, maxX] = layout.xDomain;
  const annotations = (options.marks ?? [])
    .filter(({ x }) => hasData && x >= minX && x <= maxX)
    .sort((first, second) => first.x - second.x);

  const axes = hasData && !options.scatter ? createAxes(layout, options.xTitle) : [];
  const createSeries = options.scatter ? createScatterSeries : createLineSeries;
  // The primary series is drawn last, so that it is on top.
  const seriesElements = [
    ...seriesList.filter(({ name }) => name !== options.lead),
    ...seriesList.filter(({ name }) => name === options.lead),
  ].map(series => createSeries(layout, series.points, styles.get(series.name)));

  const [svg, , legend] = container.children;
  svg.setAttribute("viewBox", `0 0 ${layout.width} ${layout.height}`);
  patchChildren(
    svg.firstChild,
    createElement("g", {}, ...axes),
    createElement("g", {}, ...createAnnotations(layout, annotations)),
    ...seriesElements,
  );
  const legendNames = options.legend ? seriesList.map(series => series.name) : [];
  patchChildren(legend, ...legendNames.map(name => createElement("span", {}, createSwatch(styles.get(name)), name)));

  const targets = buildTooltipTargets(layout, seriesList, styles, annotations, options.scatter);
  container.chartState = { ...container.chartState, layout, targets };
  drawTooltip(container);
}

/** Draw the charts of a static report. Each `data-chart` attribute contains the JSON of [seriesList, options]. */
function drawEmbeddedCharts() {
  for (const container of document.querySelectorAll("[data-chart]")) {
    drawChart(container, ...JSON.parse(container.dataset.chart));
  }
}

addEventListener("DOMContentLoaded", drawEmbeddedCharts);
addEventListener("resize", drawEmbeddedCharts);
