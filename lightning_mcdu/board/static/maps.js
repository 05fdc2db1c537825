// One sample's prediction and uncertainty at each pixel or token.

import { createElement } from "./dom.js";
import { formatNumber } from "./format.js";

const HEAT_STOPS = ["#000004", "#51127c", "#b73779", "#fc8961", "#fcfdbf"];
const CLASS_COLOURS = "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf".split(" ");
const MAX_LEGEND_ENTRIES = 10;
const TITLES = { pred: "Prediction", aleatoric: "Aleatoric", epistemic: "Epistemic" };

const parseColour = (hex) => Uint8Array.fromHex(hex.replace("#", ""));
const findMaximum = (values) => values.reduce((first, second) => Math.max(first, second), 0);
const HEAT_COLOURS = HEAT_STOPS.map(parseColour);

export function createMaps(maps) {
  return maps.shape.length === 2 ? createImageMaps(maps) : createTokenMaps(maps);
}

/** Beyond the palette, its colours repeat in lighter shades. */
function getClassColour(label) {
  const lightness = (Math.floor(label / CLASS_COLOURS.length) % 3) / 3;
  return parseColour(CLASS_COLOURS[label % CLASS_COLOURS.length]).map((value) => value + (255 - value) * lightness);
}

function getHeatColour(fraction) {
  const position = Math.max(fraction, 0) * (HEAT_COLOURS.length - 1);
  const stop = Math.min(Math.floor(position), HEAT_COLOURS.length - 2);
  const [low, high] = HEAT_COLOURS.slice(stop);
  return low.map((value, channel) => value + (high[channel] - value) * (position - stop));
}

function drawCanvas([height, width], values, getColour, label) {
  const canvas = createElement("canvas", { width, height, role: "img", "aria-label": label });
  const image = new ImageData(width, height);
  for (const [pixel, value] of values.entries()) {
    image.data.set([...getColour(value), 255], 4 * pixel);
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function createImageMaps({ shape, layers, classes }) {
  const figures = Object.entries(layers).map(([name, values]) => {
    const caption = createElement("figcaption", {}, TITLES[name]);
    const label = `${TITLES[name]} map`;
    if (name === "pred") {
      const canvas = drawCanvas(shape, values, getClassColour, label);
      return createElement("figure", {}, caption, canvas, createClassLegend(classes));
    }
    const maximum = findMaximum(values);
    const canvas = drawCanvas(shape, values, (value) => getHeatColour(value / (maximum || 1)), label);
    const bar = createElement("i", { class: "bar", style: `background: linear-gradient(90deg, ${HEAT_STOPS})` });
    const legend = createElement("div", { class: "legend" }, "0", bar, `${formatNumber(maximum)} nats`);
    return createElement("figure", {}, caption, canvas, legend);
  });
  const heading = createElement("h3", {}, "Maps");
  return createElement("section", {}, heading, createElement("div", { class: "charts" }, ...figures));
}

function createClassLegend(classes) {
  const entries = classes.slice(0, MAX_LEGEND_ENTRIES).map(([label, name]) => {
    const dot = createElement("i", { class: "dot", style: `background: rgb(${getClassColour(label)})` });
    return createElement("span", {}, dot, name);
  });
  return createElement("div", { class: "legend" }, ...entries);
}

/** Positions that were not scored, such as padding, have no uncertainty and are left out. */
function createTokenMaps({ layers, classes }) {
  const names = new Map(classes);
  const maximum = findMaximum(layers.epistemic);
  const tokens = layers.pred.map((label, position) => {
    const epistemic = layers.epistemic[position];
    const aleatoric = layers.aleatoric[position];
    const attributes = {
      style: `--strength: ${(70 * epistemic) / (maximum || 1)}%`,
      title: `epistemic ${formatNumber(epistemic)}, aleatoric ${formatNumber(aleatoric)}`,
    };
    const index = createElement("small", {}, String(position));
    return epistemic + aleatoric + label > 0 && createElement("li", attributes, index, names.get(label));
  });
  const note = `The prediction at each position, shaded by epistemic uncertainty up to ${formatNumber(maximum)} nats.`;
  return createElement(
    "section",
    {},
    createElement("h3", {}, "Tokens"),
    createElement("p", { class: "muted" }, note),
    createElement("ol", { class: "tokens" }, ...tokens),
  );
}
