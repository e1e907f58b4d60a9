// Charts in the report's style, drawn by BokehJS.

import { element, number } from "./common.js";

export const COLOURS = "#2f6fde #e8862e #2a9d73 #d1495b #8a63c9 #12a5b8 #b99a1c #77808f".split(" ");
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 6 });
const AXIS = {
  axis_line_color: null,
  major_label_standoff: 2,
  major_label_text_color: "#5b6472",
  major_label_text_font: "system-ui, sans-serif",
  major_label_text_font_size: "11px",
  major_tick_in: 0,
  major_tick_line_color: "#c9ced6",
  major_tick_out: 3,
  minor_tick_line_color: null,
};

/** BokehJS is most of what the page loads, so the table and the pictures do not wait for it. */
let library;
const script = (src) =>
  new Promise((onload, fail) => {
    const onerror = () => fail(new Error("The charts could not be loaded. Reload the page."));
    document.head.append(element("script", { src, async: false, onload, onerror }));
  });
export const loadCharts = () =>
  (library ??= Promise.all(["bokeh.min.js", "bokeh-api.min.js"].map(script)).then(() =>
    Bokeh.logger.set_level("warn"),
  ));

const tick = (value) =>
  Math.abs(value) < 1000 || Math.abs(value) >= 1e12
    ? number(value)
    : COMPACT.format(value).replace("K", "k");

/** Ticks that would read the same, as those of a clock do, are counted from the first. */
function labels(ticks) {
  const texts = ticks.map(tick);
  if (new Set(texts).size === texts.length) return texts;
  return texts.map((text, i) => (i ? `+${tick(ticks[i] - ticks[0])}` : text));
}

function padded(values) {
  const finite = values.filter(Number.isFinite);
  if (!finite.length) return { start: 0, end: 1 };
  const [low, high] = [Math.min, Math.max].map((pick) => finite.reduce((a, b) => pick(a, b)));
  const isFlat = high - low <= 1e-12 * Math.abs(low);
  const margin = isFlat ? Math.abs(low) / 20 || 0.5 : (high - low) / 12;
  return { start: low - margin, end: high + margin };
}

/** It fills `parent`. Marks that move often go in `frame`, which covers the area inside the axes. */
export class Chart {
  frame = element("div", { className: "frame" });
  #canvas = element("div", { className: "canvas" });
  #parts;
  #x = { start: 0, end: 1 };
  #y = { start: 0, end: 1 };

  constructor(parent) {
    parent.append(this.#canvas, this.frame);
  }

  /** Each of `lines` and `dots` has `x`, `y` and a `colour`, and dots a `size`. A `y` of null leaves a gap. */
  async draw([start, end], { lines = [], dots = [] }) {
    this.#x = { start, end };
    this.#y = padded([...lines, ...dots].flatMap(({ y }) => y));
    await loadCharts();
    const isNew = !this.#parts;
    const { figure, lineSource, dotSource } = (this.#parts ??= this.#build());
    const numbers = ({ y }) => y.map((value) => value ?? NaN);
    figure.x_range.setv(this.#x);
    figure.y_range.setv(this.#y);
    lineSource.data = {
      x: lines.map(({ x }) => x),
      y: lines.map(numbers),
      colour: lines.map(({ colour }) => colour),
    };
    dotSource.data = {
      x: dots.flatMap(({ x }) => x),
      y: dots.flatMap(numbers),
      colour: dots.flatMap(({ x, colour }) => x.map(() => colour)),
      size: dots.flatMap(({ x, size = 4 }) => x.map(() => size)),
    };
    if (isNew) await Bokeh.Plotting.show(figure, this.#canvas);
  }

  #build() {
    const figure = Bokeh.Plotting.figure({
      x_range: [0, 1],
      y_range: [0, 1],
      sizing_mode: "stretch_both",
      tools: [],
      toolbar_location: null,
      outline_line_color: null,
      min_border_top: 6, // These four are those of `.frame`.
      min_border_right: 12,
      min_border_bottom: 20,
      min_border_left: 58,
    });
    class Ticks extends Bokeh.TickFormatter {
      doFormat = (ticks) => labels(ticks);
    }
    for (const axis of [...figure.below, ...figure.left])
      axis.setv({ ...AXIS, formatter: new Ticks() });
    figure.below[0].ticker.min_interval = 1;
    figure.left[0].ticker.desired_num_ticks = 3;
    figure.xgrid.visible = false;
    figure.ygrid.grid_line_color = "#edf0f4";
    // A long label widens the axis.
    figure.properties.inner_width.change.connect(
      () => (this.frame.style.width = `${figure.inner_width}px`),
    );
    const [x, y, color, size] = ["x", "y", "colour", "size"].map((field) => ({ field }));
    const [lineSource, dotSource] = [0, 1].map(
      () => new Bokeh.ColumnDataSource({ data: { x: [], y: [], colour: [], size: [] } }),
    );
    figure.multi_line({ xs: x, ys: y, line_color: color, source: lineSource });
    figure.scatter({ x, y, size, fill_color: color, line_color: null, source: dotSource });
    return { figure, lineSource, dotSource };
  }

  /** How far across `frame` a point lies, and how far down, each from 0 to 1. */
  place(x, y) {
    const share = (value, { start, end }) => (value - start) / (end - start);
    return [share(x, this.#x), 1 - share(y, this.#y)];
  }
}
