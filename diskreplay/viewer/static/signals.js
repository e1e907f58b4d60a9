// A chart for each field of numbers, with a legend in which to choose its dimensions.

import { COLOURS, Chart } from "./chart.js";
import { call, element, notice, number } from "./common.js";

const FIRST_DIMENSIONS = 8;
const MOST_DIMENSIONS = 64;
const DOTTED_STEPS = 30;

/** It lasts from one episode to the next, and so does what was chosen in it. */
export class Signal {
  #chosen;
  #episode;
  #drawn; // What the chart shows, or has asked for.
  #values = [];
  #chart;
  #failure = element("p", { hidden: true });
  #needle = element("div", { className: "needle" });
  #visible = false;

  constructor({ name, names, size }, seek) {
    Object.assign(this, { name, names });
    this.#chosen = names.slice(0, FIRST_DIMENSIONS).map((_, index) => index);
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
    const legend = element(
      "div",
      { className: "legend" },
      names.length > FIRST_DIMENSIONS ? search : "",
      ...this.lines,
    );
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
      element("small", {}, remark),
    );
    this.area = element("div", { className: "chart" }, this.#failure);
    this.#chart = new Chart(this.area);
    this.#chart.frame.append(this.#needle);
    const className = `signal ${size === 1 ? "single" : ""}`;
    this.element = element(
      "details",
      { className, open: true },
      summary,
      element("div", {}, this.area, legend),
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
    this.#choose(terms.length ? matches : (index) => index < FIRST_DIMENSIONS);
  }

  #choose(test) {
    this.#chosen = [...this.names.keys()].filter(test).slice(0, MOST_DIMENSIONS);
    this.#draw();
  }

  reveal(dimension) {
    this.element.open = true;
    if (dimension >= 0) {
      this.#choose((index) => index === dimension || this.#chosen.includes(index));
      this.lines[dimension].hidden = false;
      this.lines[dimension].scrollIntoView({ block: "nearest" });
    }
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
    this.outputs.forEach((output, i) => (output.textContent = number(this.#values[i])));
  }

  async #draw() {
    if (!this.#visible || !this.#episode) return;
    this.#drawValues();
    const { last_id, length, revision } = this.#episode;
    const dimensions = this.#chosen;
    const colour = (index) => COLOURS[dimensions.indexOf(index) % COLOURS.length];
    this.boxes.forEach((box, index) => {
      box.checked = dimensions.includes(index);
      box.style.setProperty("--colour", colour(index));
    });
    const wanted = JSON.stringify([last_id, length, revision, dimensions]);
    if (wanted === this.#drawn) return;
    this.#drawn = wanted;
    this.area.classList.add("loading");
    let failure = "";
    try {
      const asked = { last_id, length, field: this.name, dimensions };
      const { steps, series } = await call("signal", asked);
      if (wanted !== this.#drawn) return;
      const lines = series.map((y, i) => ({ x: steps, y, colour: colour(dimensions[i]) }));
      // No line reaches a value between two gaps.
      const isDotted = (y, i) => length < DOTTED_STEPS || (y[i - 1] ?? y[i + 1] ?? null) === null;
      const dots = lines.map(({ x, y, colour }) => {
        const kept = (_, i) => isDotted(y, i);
        return { x: x.filter(kept), y: y.filter(kept), colour };
      });
      await this.#chart.draw([0, length - 1 || 1], { lines, dots });
    } catch (error) {
      failure = error.message;
    }
    if (wanted !== this.#drawn) return;
    this.area.classList.remove("loading");
    notice(this.#failure, failure, "bad");
  }
}
