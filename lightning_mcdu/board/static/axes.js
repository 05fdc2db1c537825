// Linear scales and their axes, for the SVG charts.

import { createSvgElement } from "./dom.js";

/** Maps the values from `min` to `max` to the coordinates from `start` to `end`. */
export class Scale {
  constructor(min, max, start, end) {
    Object.assign(this, { min, max, start, end });
    this.span = max - min || 1;
  }

  toCoordinate(value) {
    return this.start + ((value - this.min) / this.span) * (this.end - this.start);
  }

  toValue(coordinate) {
    return this.min + ((coordinate - this.start) / (this.end - this.start)) * this.span;
  }

  /** Return at most about `count` round values. */
  listTicks(count, minStep = 0) {
    const magnitude = 10 ** Math.floor(Math.log10(this.span / count));
    const factor = [1, 2, 5, 10].find((each) => each * magnitude * count >= this.span);
    const step = Math.max(factor * magnitude, minStep);
    const first = Math.ceil(this.min / step);
    const length = Math.floor(this.max / step) - first + 1;
    return Array.from({ length }, (_, position) => Number(((first + position) * step).toPrecision(12)));
  }
}

function formatTick(value) {
  const magnitude = Math.abs(value);
  return magnitude >= 1e6 || (magnitude > 0 && magnitude < 1e-4) ? value.toExponential() : String(value);
}

/** Return the grid lines and tick labels. `minXStep` is 1 for an axis of integers. */
export function createAxes(x, y, tickCount, minXStep = 0) {
  const horizontal = x.listTicks(tickCount, minXStep).flatMap((value) => {
    const left = x.toCoordinate(value);
    return [
      createSvgElement("line", { class: "rule", x1: left, x2: left, y1: y.start, y2: y.end }),
      createSvgElement("text", { x: left, y: y.start + 16, "text-anchor": "middle" }, formatTick(value)),
    ];
  });
  const vertical = y.listTicks(tickCount).flatMap((value) => {
    const top = y.toCoordinate(value);
    return [
      createSvgElement("line", { class: "rule", x1: x.start, x2: x.end, y1: top, y2: top }),
      createSvgElement("text", { x: x.start - 7, y: top + 4, "text-anchor": "end" }, formatTick(value)),
    ];
  });
  return [...horizontal, ...vertical];
}
