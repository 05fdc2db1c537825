// One sample's predictions and scores through training.

import { createAxes, Scale } from "./axes.js";
import { createElement, createSvgElement } from "./dom.js";
import { formatNumber, formatScoreName } from "./format.js";

const WIDTH = 280;
const HEIGHT = 140;
const MARGIN = { left: 44, right: 14, top: 8, bottom: 22 };
const MAX_MARKER_COUNT = 60;
const LEADING_SCORES = [
  "bald",
  "epistemic_variance",
  "expected_entropy",
  "aleatoric_variance",
  "predictive_entropy",
  "predictive_variance",
  "pred",
  "confidence",
  "target_prob",
];

export function createTimeline(timeline) {
  const heading = createElement("h3", {}, "Through training, by step");
  if (timeline.length < 2) {
    const note = createElement("p", { class: "muted" }, "Only this validation has scored the sample.");
    return createElement("section", {}, heading, note);
  }
  const present = new Set(timeline.flatMap(({ scores }) => Object.keys(scores)));
  const hasClasses = !present.has("pred") && timeline.every(({ pred }) => pred !== null);
  const names = new Set([...LEADING_SCORES.filter((name) => present.has(name)), ...present]);
  if (hasClasses) {
    names.delete("error"); // the strip of predictions shows it
  }
  const charts = createElement("div", { class: "charts" }, ...[...names].map((name) => createChart(timeline, name)));
  return createElement("section", {}, heading, hasClasses && createPredictionStrip(timeline), charts);
}

/** Show each run of validations with the same prediction as one segment. */
function createPredictionStrip(timeline) {
  const runs = [];
  for (const point of timeline) {
    const previous = runs.at(-1)?.[0];
    if (previous?.pred === point.pred && previous.is_wrong === point.is_wrong) {
      runs.at(-1).push(point);
    } else {
      runs.push([point]);
    }
  }
  const segments = runs.map((run) => {
    const [{ pred, step, is_wrong: isWrong }] = run;
    const outcome = { true: "wrong", false: "right", null: "" }[isWrong];
    const title = `${pred}, steps ${step} to ${run.at(-1).step}`;
    return createElement("li", { class: outcome, style: `flex: ${run.length}`, title }, pred);
  });
  const strip = createElement("ol", { class: "strip" }, ...segments);
  return createElement("figure", {}, createElement("figcaption", {}, "Prediction"), strip);
}

function createChart(timeline, name) {
  const points = timeline.filter(({ scores }) => Number.isFinite(scores[name]));
  if (!points.length) {
    return null;
  }
  const values = points.map(({ scores }) => scores[name]);
  const x = new Scale(timeline[0].step, timeline.at(-1).step, MARGIN.left, WIDTH - MARGIN.right);
  const y = new Scale(Math.min(...values, 0), Math.max(...values, 0), HEIGHT - MARGIN.bottom, MARGIN.top);
  const getCoordinates = ({ step, scores }) => [x.toCoordinate(step), y.toCoordinate(scores[name])];
  const createMarker = (point) => {
    const [cx, cy] = getCoordinates(point);
    const text = `epoch ${point.epoch}, step ${point.step}: ${formatNumber(point.scores[name])}`;
    const style = point.is_current ? { class: "marker current", r: 4.5 } : { class: "marker", r: 2.5 };
    return createSvgElement("circle", { cx, cy, ...style }, createSvgElement("title", {}, text));
  };
  const title = formatScoreName(name);
  const label = `${title}, from ${formatNumber(values[0])} to ${formatNumber(values.at(-1))}`;
  const svg = createSvgElement(
    "svg",
    { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label },
    ...createAxes(x, y, 4, 1),
    createSvgElement("polyline", { class: "line", points: points.map(getCoordinates).join(" ") }),
    ...points.filter((point) => point.is_current || points.length <= MAX_MARKER_COUNT).map(createMarker),
  );
  return createElement("figure", {}, createElement("figcaption", {}, title), svg);
}
