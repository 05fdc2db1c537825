// The findings of the report, and the dialog with its full text.

import { createDescriptions, createElement, getElement } from "./dom.js";

const LABELS_SHOWN_BY_GRID = ["Inspect", "Label next"];

export function bindFindings() {
  getElement("show-report").addEventListener("click", () => getElement("report").showModal());
}

export function showFindings({ findings, report }) {
  const entries = findings
    .filter(([label]) => !LABELS_SHOWN_BY_GRID.includes(label))
    .map(([label, text]) => (label === "WARNING" ? ["Warning", text, "warning"] : [label, text]));
  const placeholder = createElement("p", { class: "muted" }, "The report has no findings.");
  getElement("findings").replaceChildren(...(entries.length ? createDescriptions(entries) : [placeholder]));
  getElement("report-text").textContent = report;
}
