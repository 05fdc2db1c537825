// The plot of aleatoric against epistemic uncertainty, in which a box selects samples.

import { createAxes, Scale } from "./axes.js";
import { createSvgElement, getElement } from "./dom.js";
import { formatScoreName } from "./format.js";

const WIDTH = 340;
const HEIGHT = 300;
const MARGIN = { left: 62, right: 10, top: 8, bottom: 38 };
const MIN_DRAG_PIXELS = 4;
const OPACITY_LEVELS = 4;
const UNBOUNDED = [-Infinity, Infinity, -Infinity, Infinity]; // a box is [min x, max x, min y, max y]

const selection = createSvgElement("rect", { class: "selection" });
let scales = null;

export function bindPlot(updateState) {
  const svg = getElement("plot");
  svg.setAttribute("viewBox", `0 0 ${WIDTH} ${HEIGHT}`);
  const getPoint = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  let origin = null;
  svg.addEventListener("pointerdown", (event) => {
    origin = getPoint(event);
    svg.setPointerCapture(event.pointerId);
  });
  svg.addEventListener("pointermove", (event) => {
    if (origin) {
      drawSelection(computeBox(origin, getPoint(event)));
    }
  });
  svg.addEventListener("pointerup", (event) => {
    const point = getPoint(event);
    if (origin) {
      const isClick = Math.hypot(point.x - origin.x, point.y - origin.y) < MIN_DRAG_PIXELS;
      updateState({ box: isClick ? "" : computeBox(origin, point).join() });
    }
  });
  svg.addEventListener("lostpointercapture", () => {
    origin = null;
  });
  getElement("box").addEventListener("change", ({ currentTarget: form }) => {
    const box = [...form.elements].map(({ value }, position) => (value === "" ? UNBOUNDED[position] : Number(value)));
    updateState({ box: box.some(Number.isFinite) ? box.join() : "" });
  });
}

function computeBox(first, second) {
  const computeRange = (axis) =>
    [first[axis], second[axis]]
      .map((coordinate) => Number(scales[axis].toValue(coordinate).toPrecision(4)))
      .sort((low, high) => low - high);
  return [...computeRange("x"), ...computeRange("y")];
}

function drawSelection(box) {
  selection.style.display = box ? "" : "none";
  if (!box) {
    return;
  }
  const clampCoordinate = (scale, value) => scale.toCoordinate(Math.min(Math.max(value, scale.min), scale.max));
  const [left, right] = box.slice(0, 2).map((value) => clampCoordinate(scales.x, value));
  const [bottom, top] = box.slice(2).map((value) => clampCoordinate(scales.y, value));
  const geometry = { x: left, y: top, width: Math.max(right - left, 0), height: Math.max(bottom - top, 0) };
  for (const [name, value] of Object.entries(geometry)) {
    selection.setAttribute(name, value);
  }
}

export function showBox(boxText) {
  const box = boxText ? boxText.split(",").map(Number) : null;
  drawSelection(box);
  for (const [position, input] of [...getElement("box").elements].entries()) {
    if (input !== document.activeElement) {
      input.value = Number.isFinite(box?.[position]) ? box[position] : "";
    }
  }
}

/** Draw a dot for each bin, in one path for each opacity. The opacity grows with the logarithm of the count. */
function createDots(plot, getCount, className) {
  const maxCount = Math.max(...plot.bins.map(([, , count]) => count), 2);
  const getCoordinate = ({ start, end }, bin) => start + ((bin + 0.5) / plot.bin_count) * (end - start);
  const getLevel = (bin) => Math.round((Math.log(getCount(bin)) / Math.log(maxCount)) * OPACITY_LEVELS);
  const binsByLevel = Map.groupBy(plot.bins.filter(getCount), getLevel);
  return [...binsByLevel].map(([level, bins]) =>
    createSvgElement("path", {
      class: className,
      opacity: 0.7 + (0.3 * level) / OPACITY_LEVELS,
      "stroke-width": plot.bins.length > 1500 ? 3 : 5,
      d: bins.map(([x, y]) => `M${getCoordinate(scales.x, x)} ${getCoordinate(scales.y, y)}h0`).join(""),
    }),
  );
}

export function showPlot(plot, boxText) {
  getElement("plot-section").hidden = !plot;
  if (!plot) {
    return;
  }
  scales = {
    x: new Scale(plot.x.min, plot.x.max, MARGIN.left, WIDTH - MARGIN.right),
    y: new Scale(plot.y.min, plot.y.max, HEIGHT - MARGIN.bottom, MARGIN.top),
  };
  const xName = formatScoreName(plot.x.name);
  const yName = formatScoreName(plot.y.name);
  const createTitle = (text, transform) => createSvgElement("text", { class: "title", transform }, text);
  getElement("plot").replaceChildren(
    ...createAxes(scales.x, scales.y, 5),
    ...createDots(plot, ([, , count, errorCount]) => count - errorCount, "dots"),
    ...createDots(plot, ([, , , errorCount]) => errorCount, "dots wrong"),
    createTitle(xName, `translate(${(scales.x.start + scales.x.end) / 2} ${HEIGHT - 4})`),
    createTitle(yName, `translate(11 ${(scales.y.start + scales.y.end) / 2}) rotate(-90)`),
    selection,
  );
  showBox(boxText);
  getElement("x-name").textContent = xName;
  getElement("y-name").textContent = yName;
  getElement("plot-legend").hidden = !plot.marks_errors;
}
