// A chart for each field of numbers, with a legend in which to choose its dimensions.

import { COLOURS, Chart } from "./chart.js";
import { call, element, notice, number, reading, toast } from "./common.js";

const FIRST_DIMENSIONS = 8;
const MOST_DIMENSIONS = 64;
const DOTTED_STEPS = 30;

/** It lasts from one episode to the next, and so does what was chosen in it. */
export class Signal {
  #chosen = null; // Until the user chooses, the server does: those that move.
  #faulty = null; // The dimension of the fault that was gone to, which is shown alone.
  #episode;
  #drawn; // What the chart shows, or has asked for.
  #values = [];
  #chart;
  #failure = element("p", { hidden: true });
  #needle = element("div", { className: "needle" });
  #remark = element("span");
  #visible = false;

  constructor({ name, names, size }, seek) {
    Object.assign(this, { name, names, size });
    this.outputs = names.map(() => element("output"));
    this.boxes = names.map(() =>
      element("input", {
        type: "checkbox",
        onchange: () => this.#choose((i) => this.boxes[i].checked),
      }),
    );
    this.lines = names.map((text, i) =>
      element("label", { title: text }, this.boxes[i], element("span", {}, text), this.outputs[i]),
    );
    const search = element("input", {
      className: "search",
      placeholder: "Choose: arm, 0-5, 9",
      ariaLabel: `Dimensions of ${name}`,
    });
    search.oninput = () => this.#search(search.value);
    this.legend = element("div", { className: "legend" }, ...this.lines);
    const remark =
      size > names.length
        ? `the first ${names.length} of ${number(size)} dimensions`
        : size > 1
          ? `${size} dimensions`
          : "";
    const summary = element(
      "summary",
      {},
      element("code", {}, name),
      " ",
      element("small", {}, remark, this.#remark),
    );
    this.area = element("div", { className: "chart" }, this.#failure);
    this.#chart = new Chart(this.area);
    this.#chart.frame.append(this.#needle);
    const className = `signal ${size === 1 ? "single" : ""}`;
    this.element = element(
      "details",
      { className, open: true },
      summary,
      element("div", {}, names.length > FIRST_DIMENSIONS ? search : "", this.area, this.legend),
    );

    this.area.onpointerdown = this.area.onpointermove = (event) => {
      if (event.buttons !== 1 || !this.#episode) return;
      this.area.setPointerCapture(event.pointerId);
      const { left, width } = this.#chart.frame.getBoundingClientRect();
      seek(Math.round(((event.clientX - left) / width) * (this.#episode.length - 1)));
    };
    // A store may have hundreds of fields, so only those in sight are read.
    new IntersectionObserver((entries) => {
      this.#visible = entries.at(-1).isIntersecting;
      this.#draw();
    }).observe(this.area);
  }

  #search(text) {
    const terms = text
      .toLowerCase()
      .split(",")
      .map((term) => term.trim())
      .filter(Boolean);
    const fits = (term, index) => {
      const [, low, high = low] = term.match(/^(\d+)(?:-(\d+))?$/) ?? [];
      return low ? low <= index && index <= high : this.names[index].toLowerCase().includes(term);
    };
    const matches = (index) => terms.some((term) => fits(term, index));
    this.lines.forEach((line, index) => (line.hidden = terms.length && !matches(index)));
    this.#choose(terms.length ? matches : null);
  }

  #choose(test) {
    this.#chosen = test && [...this.names.keys()].filter(test);
    this.#faulty = null;
    this.#draw();
  }

  /** Shows a fault's dimension or, with null, what was shown before. */
  reveal(fault) {
    const line = this.lines[fault?.dimension];
    this.#faulty = line ? [fault.dimension] : null;
    this.element.classList.toggle("faulty", Boolean(fault));
    if (!fault) return;
    if (line) line.hidden = false;
    else if (this.size > this.names.length)
      toast(`The fault may lie past the dimensions of ${this.name} that can be drawn.`, "bad");
    this.element.open = true;
    this.element.scrollIntoView({ block: "nearest" });
  }

  setEpisode(episode) {
    this.#episode = episode;
    this.#draw();
  }

  /** `share` is how far along the episode the step lies. */
  setStep(share, values) {
    this.#needle.style.left = `${100 * share}%`;
    this.#values = values;
    if (this.#visible) this.#drawValues();
  }

  #drawValues() {
    this.outputs.forEach((output, i) => (output.textContent = reading(this.#values[i])));
  }

  /** Dimensions that the user did not choose come first, where they are seen. */
  #drawLegend(dimensions) {
    this.boxes.forEach((box, index) => {
      box.checked = dimensions.includes(index);
      box.style.setProperty("--colour", COLOURS[dimensions.indexOf(index) % COLOURS.length]);
    });
    if (this.#chosen && !this.#faulty) return;
    const lines = new Set([...dimensions.map((index) => this.lines[index]), ...this.lines]);
    if ([...lines].some((line, i) => line !== this.legend.children[i]))
      this.legend.append(...lines);
    this.legend.scrollTop = 0;
  }

  async #draw() {
    if (!this.#visible || !this.#episode) return;
    this.#drawValues();
    const { last_id, length, revision } = this.#episode;
    const chosen = this.#faulty ?? this.#chosen?.slice(0, MOST_DIMENSIONS) ?? null;
    const wanted = JSON.stringify([last_id, length, revision, chosen, this.#chosen?.length]);
    if (wanted === this.#drawn) return;
    this.#drawn = wanted;
    if (chosen) this.#drawLegend(chosen);
    this.area.classList.add("loading");
    let failure = "";
    try {
      const asked = { last_id, length, field: this.name, dimensions: chosen };
      const { steps, series, dimensions, remark } = await call("signal", asked);
      if (wanted !== this.#drawn) return;
      if (!chosen) this.#drawLegend(dimensions);
      const which = this.#faulty ? " at fault" : chosen ? "" : " that move most";
      const drawn = series.length < this.names.length && `drawn: ${series.length}${which}`;
      this.#remark.textContent = ["", ...[drawn, remark].filter(Boolean)].join(" · ");
      await this.#plot(steps, series, length);
    } catch (error) {
      failure = error.message;
    }
    if (wanted !== this.#drawn) return;
    this.area.classList.remove("loading");
    notice(this.#failure, failure, "bad");
  }

  #plot(steps, series, length) {
    const lines = series.map((y, i) => ({ x: steps, y, colour: COLOURS[i % COLOURS.length] }));
    // No line reaches a value between two gaps.
    const isDotted = (y, i) => length < DOTTED_STEPS || (y[i - 1] ?? y[i + 1] ?? null) === null;
    const dots = lines.map(({ x, y, colour }) => {
      const kept = (_, i) => isDotted(y, i);
      return { x: x.filter(kept), y: y.filter(kept), colour };
    });
    return this.#chart.draw([0, length - 1 || 1], { lines, dots });
  }
}
