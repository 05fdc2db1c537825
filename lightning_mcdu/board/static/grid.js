// The grid of samples, its pager and its download link.

import { createDescriptions, createElement, getElement, replaceKeyedChildren } from "./dom.js";
import { formatCount, formatNumber, formatSampleCount, formatShortScoreName } from "./format.js";

let currentPage = { page: 0, page_count: 1 };

export function bindGrid(updateState, openSample) {
  const grid = getElement("grid");
  const getPosition = (target) => [...grid.children].indexOf(target.closest(".card"));
  grid.addEventListener("click", ({ target }) => {
    if (getPosition(target) >= 0) {
      openSample(getPosition(target));
    }
  });
  grid.addEventListener("keydown", (event) => moveFocus(event, getPosition(event.target)));
  grid.addEventListener("focusin", ({ target }) => {
    for (const card of grid.children) {
      card.tabIndex = card === target ? 0 : -1;
    }
  });
  const turnPage = (offset) => {
    const page = currentPage.page + offset;
    if (page >= 0 && page < currentPage.page_count) {
      updateState({ page });
    }
  };
  getElement("previous-page").addEventListener("click", () => turnPage(-1));
  getElement("next-page").addEventListener("click", () => turnPage(1));
}

/** The grid is one tab stop, within which the arrow keys move. */
function moveFocus(event, position) {
  const grid = getElement("grid");
  const columnCount = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const destinations = {
    ArrowLeft: position - 1,
    ArrowRight: position + 1,
    ArrowUp: position - columnCount,
    ArrowDown: position + columnCount,
    Home: 0,
    End: grid.children.length - 1,
  };
  if (event.key in destinations) {
    event.preventDefault();
    grid.children[destinations[event.key]]?.focus();
  }
}

/** Return a prediction with its mark, so that colour is not the only sign of an error. */
export function createPrediction({ pred, is_wrong: isWrong }) {
  if (isWrong === null) {
    return createElement("span", { title: pred }, pred);
  }
  const attributes = { class: isWrong ? "wrong" : "right", title: `${pred} (${isWrong ? "wrong" : "right"})` };
  return createElement("span", attributes, pred);
}

export function createThumbnail(image) {
  return createElement("img", { class: "thumbnail", src: image, alt: "" });
}

function createCard(sample, position, scoreName, hasImages) {
  const { baseline } = sample;
  const entries = [];
  if (sample.target !== null) {
    entries.push(["label", createElement("span", { title: sample.target }, sample.target)]);
  }
  if (sample.pred !== null) {
    entries.push(["pred", createPrediction(sample)]);
  }
  if (baseline?.pred) {
    entries.push(["was", createPrediction(baseline), "baseline-value"]);
  }
  if (sample.pred === null && scoreName !== "error" && Number.isFinite(sample.scores.error)) {
    entries.push(["error", formatNumber(sample.scores.error)]);
  }
  if (scoreName) {
    entries.push([formatShortScoreName(scoreName), formatNumber(sample.score), "score"]);
  }
  if (baseline && scoreName in baseline.scores) {
    entries.push(["was", formatNumber(baseline.scores[scoreName]), "baseline-value"]);
  }
  const placeholder = hasImages && createElement("span", { class: "thumbnail absent" }, "no thumbnail");
  return createElement(
    "button",
    { class: "card", "data-key": sample.index, tabindex: position ? -1 : 0 },
    sample.image ? createThumbnail(sample.image) : placeholder,
    createElement("strong", { class: "id", title: sample.id }, createElement("bdi", {}, sample.id)),
    sample.text && createElement("span", { class: "text", dir: "auto" }, sample.text),
    createElement("dl", { class: "values" }, ...createDescriptions(entries)),
  );
}

export function showGrid(page, sheetUrl) {
  currentPage = page;
  const { samples, total } = page;
  const hasImages = samples.some(({ image }) => image);
  const grid = getElement("grid");
  grid.classList.toggle("texts", !hasImages && samples.some(({ text }) => text));
  const cards = samples.map((sample, position) => createCard(sample, position, page.score_name, hasImages));
  replaceKeyedChildren(grid, cards);
  const offset = page.page * page.page_size;
  getElement("total").textContent = formatSampleCount(total);
  getElement("page-range").textContent = `${formatCount(offset + 1)}–${formatCount(offset + samples.length)}`;
  getElement("previous-page").ariaDisabled = page.page === 0;
  getElement("next-page").ariaDisabled = page.page === page.page_count - 1;
  getElement("pager").hidden = page.page_count < 2;
  getElement("download").href = sheetUrl;
  getElement("download").hidden = total === 0;
  getElement("warning").textContent = page.warning ?? "";
  getElement("no-samples").textContent = total ? "" : "No sample matches. Clear the filters, or choose another list.";
}
