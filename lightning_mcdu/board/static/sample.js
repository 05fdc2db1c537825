// The dialog of one sample.

import { fetchJson } from "./api.js";
import { createDescriptions, createElement, getElement } from "./dom.js";
import { formatNumber, formatScoreName } from "./format.js";
import { createPrediction, createThumbnail } from "./grid.js";
import { createMaps } from "./maps.js";
import { createTimeline } from "./timeline.js";

let current = null;

export function bindSample() {
  const moveBy = (offset) => {
    const { source, samples, position } = current;
    if (samples[position + offset]) {
      openSample(source, samples, position + offset);
    }
  };
  getElement("previous-sample").addEventListener("click", () => moveBy(-1));
  getElement("next-sample").addEventListener("click", () => moveBy(1));
  getElement("sample").addEventListener("keydown", ({ key }) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (offset) {
      moveBy(offset);
    }
  });
  getElement("sample").addEventListener("close", () => {
    document.querySelector(`.card[data-key="${current.samples[current.position].index}"]`)?.focus();
  });
}

/** Show `samples[position]` of the export that the query parameters in `source` name. */
export async function openSample(source, samples, position) {
  const request = { source, samples, position };
  current = request;
  const dialog = getElement("sample");
  const body = getElement("sample-body");
  getElement("sample-title").textContent = `Sample ${samples[position].id}`;
  getElement("previous-sample").ariaDisabled = position === 0;
  getElement("next-sample").ariaDisabled = position === samples.length - 1;
  body.ariaBusy = true;
  if (!dialog.open) {
    body.replaceChildren();
    dialog.showModal();
  }
  let sections;
  try {
    sections = createSections(await fetchJson("sample", { ...source, index: samples[position].index }));
  } catch (error) {
    sections = [createWarning(error.message)];
  }
  if (current === request) {
    body.replaceChildren(...sections.filter(Boolean));
    body.ariaBusy = false;
  }
}

function createWarning(message) {
  return createElement("p", { class: "warning", role: "alert" }, message);
}

function createSections(sample) {
  const identity = [
    sample.target !== null && ["Label", sample.target],
    sample.pred !== null && ["Prediction", createPrediction(sample)],
    ["Index", String(sample.index)],
  ];
  const scores = Object.entries(sample.scores)
    .filter(([name]) => name !== "pred")
    .map(([name, value]) => [formatScoreName(name), formatNumber(value)]);
  const overview = createElement(
    "div",
    { class: "overview" },
    sample.image && createThumbnail(sample.image),
    createElement("dl", { class: "values" }, ...createDescriptions([...identity.filter(Boolean), ...scores])),
  );
  return [
    sample.warning && createWarning(sample.warning),
    sample.text && createElement("blockquote", { dir: "auto" }, sample.text),
    overview,
    sample.maps && createMaps(sample.maps),
    createTimeline(sample.timeline),
  ];
}
