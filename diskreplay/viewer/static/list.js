// The table and the plot of the episodes, and their filters.

import { Chart } from "./chart.js";
import {
  $,
  LABEL,
  call,
  colourKey,
  counted,
  element,
  nameOf,
  notice,
  number,
  setOptions,
  state,
  tick,
  toast,
} from "./common.js";

export const DEFAULTS = {
  show: "all",
  where: [],
  sort: "id",
  descending: false,
  plot: "",
  start: 0,
};
const TESTS = { number: ["≥", "≤", ">", "<", "=", "≠"], text: ["=", "≠", "has"], bool: ["=", "≠"] };
const UNSET = "is unset";
const ORDER = ["id", "length", "return", "faults", "ending"];
const NO_PAGE = { rows: [], start: 0, total: 0, dots: { ids: [] } };
const NEAR_PIXELS = 20;

export class List {
  query = { ...DEFAULTS };
  page = NO_PAGE;
  #current = null; // The episode in the player,
  #position = 0; // and its last known place in the list.
  #requests = 0;
  #loading;
  #chart = new Chart($("plot"));
  #ring = this.#chart.frame.appendChild(element("div", { className: "ring", hidden: true }));

  /** `open(id, fault)` is called to play an episode, and `changed()` after each new page. */
  constructor(open, changed) {
    Object.assign(this, { open, changed });
    const form = $("filter");
    $("show").onchange = () => this.#show($("show").value);
    $("plotted").onchange = () => this.#ask({ plot: $("plotted").value, start: this.page.start });
    $("previous").onclick = () => this.#ask({ start: this.page.start - 1 });
    $("next").onclick = () => this.#ask({ start: this.page.start + this.page.size });
    $("add-filter").onclick = () => {
      form.hidden = !form.hidden;
      form.column.focus();
    };
    $("plot").onclick = (event) => this.#openNearest(event);
    form.column.onchange = () => this.#drawForm();
    form.onsubmit = (event) => {
      event.preventDefault();
      const [column, test, text] = [form.column, form.test, form.value].map((part) => part.value);
      this.addFilter([column, test, test === UNSET ? "" : text.trim()]);
      document.activeElement.blur();
      [form.hidden, form.value.value] = [true, ""];
    };
  }

  addFilter(filter) {
    const others = this.query.where.filter((own) => `${own}` !== `${filter}`);
    this.#ask({ where: [...others, filter] });
  }

  #ask(changes) {
    Object.assign(this.query, { start: 0 }, changes);
    this.#position = this.query.start;
    $("table").parentElement.scrollTop = 0;
    return this.load();
  }

  async #show(show) {
    await this.#ask({ show });
    if (show === this.query.show && this.page.rows.length) this.open(this.page.rows[0].id, show);
  }

  /** With `around`, it turns to the page that has this episode. */
  load(around = null) {
    return (this.#loading = this.#load(around));
  }

  async #load(around) {
    const request = ++this.#requests;
    if (!Object.hasOwn(state.columns, this.query.sort)) this.query.sort = DEFAULTS.sort;
    this.#drawControls();
    $("table").classList.add("loading");
    const needsCheck = !["all", "dropped", "unchecked"].includes(this.query.show);
    const waits = needsCheck && state.check.status !== "done";
    const query = { ...this.query, plot: this.#plotted(), around };
    const answer = waits ? NO_PAGE : await call("episodes", { query }).catch((error) => error);
    if (request !== this.#requests) return this.#loading; // The caller must not see the old page.
    this.page = answer instanceof Error ? NO_PAGE : { ...answer, query };
    this.query.start = this.page.start;
    $("table").classList.remove("loading");
    if (answer instanceof Error) notice($("no-rows"), answer.message, "bad");
    else if (waits) notice($("no-rows"), "This list needs the check, which has not finished.");
    else if (!state.episodes && !state.dropped)
      notice($("no-rows"), "The store has no episodes yet.");
    else notice($("no-rows"), answer.total ? "" : "No episode passes the filters.");
    this.#drawPlot();
    this.#drawTable();
    this.changed();
  }

  /** The id of the next episode or the one before. One that has left the list counts from its gap. */
  async beside(by) {
    const listed = this.page.rows.some((row) => row.id === this.#current);
    const wanted = this.#position + (listed ? by : Math.min(by, 0));
    const position = Math.max(Math.min(wanted, this.page.total - 1), 0);
    if (!this.page.rows[position - this.page.start]) await this.#ask({ start: position });
    const row = this.page.rows[position - this.page.start];
    return row && row.id !== this.#current ? row.id : null;
  }

  mark(id, scroll = true) {
    this.#current = id;
    const index = this.page.rows.findIndex((row) => row.id === id);
    const rows = [...$("table").tBodies[0].rows];
    rows.forEach((row, own) => (row.ariaCurrent = own === index ? "true" : null));
    if (index >= 0) this.#position = this.page.start + index;
    if (scroll) rows[index]?.scrollIntoView({ block: "nearest" });
    this.#drawRing();
    return index >= 0;
  }

  /** Until one is chosen, it is the return, if that tells episodes apart. */
  #plotted() {
    const { columns, figures } = state;
    if (Object.hasOwn(columns, this.query.plot)) return this.query.plot;
    const gains = figures.return;
    return gains && (gains.min !== gains.max || gains.min === null) ? "return" : "length";
  }

  #columns() {
    const first = ORDER.filter((name) => name in state.columns);
    return [...first.slice(0, -1), ...state.labels, ...first.slice(-1)];
  }

  #drawControls() {
    const { columns, findings, episodes, faulty, clean, unchecked, dropped, check } = state;
    const { show, where } = this.query;
    const shows = [["all", `All (${number(episodes)})`]];
    if (check.status === "done") {
      shows.push(["faulty", `With faults (${number(faulty)})`]);
      shows.push(["clean", `Without faults (${number(clean)})`]);
    }
    if (unchecked) shows.push(["unchecked", `Unchecked (${number(unchecked)})`]);
    shows.push(["dropped", `Dropped (${number(dropped)})`]);
    if (!shows.some(([own]) => own === show)) shows.push([show, show]);
    setOptions($("show"), shows, show);

    const pairs = [...this.#columns(), "complete", "stream"].map((name) => [name, nameOf(name)]);
    setOptions(
      $("plotted"),
      pairs.filter(([name]) => name !== "id" && columns[name].kind === "number"),
      this.#plotted(),
    );
    setOptions($("filter").column, [...pairs.slice(1), pairs[0]]);
    this.#drawForm();

    const chips = where.map((filter) => {
      const onclick = () => this.#ask({ where: where.filter((other) => other !== filter) });
      const text = `${nameOf(filter[0])} ${filter[1]} ${filter[2]} ×`;
      return element("button", { onclick, title: "Remove this filter" }, text);
    });
    $("filters").replaceChildren(...chips);
    const lines = findings.map(({ show, message, episodes }) =>
      element(
        "button",
        {
          className: "finding",
          title: message,
          disabled: !episodes,
          onclick: () => this.#show(show),
        },
        element("span", {}, episodes ? show : message),
        element("small", {}, episodes ? counted(episodes, "episode") : ""),
      ),
    );
    $("findings").replaceChildren(...lines);
  }

  #drawForm() {
    const column = $("filter").column.value;
    const { kind, choices } = state.columns[column];
    setOptions(
      $("filter").test,
      [...TESTS[kind], ...(column.startsWith(LABEL) ? [UNSET] : [])].map((test) => [test, test]),
    );
    setOptions(
      $("choices"),
      (kind === "bool" ? ["true", "false"] : choices).map((text) => [text, ""]),
    );
  }

  #drawTable() {
    const { rows, start, total } = this.page;
    const { sort, descending } = this.query;
    const names = this.#columns();
    const align = (name) =>
      name !== "id" && state.columns[name].kind === "number" ? "figure" : "";
    const heading = (name) => {
      const onclick = () => this.#ask({ sort: name, descending: name === sort && !descending });
      const ariaSort = name !== sort ? null : descending ? "descending" : "ascending";
      return element(
        "th",
        { ariaSort, className: align(name) },
        element("button", { onclick }, nameOf(name)),
      );
    };
    const cell = (row, name) => {
      const value = row[name];
      if (name === "id")
        return element("td", {}, element("a", { href: `#episode=${value}`, tabIndex: -1 }, value));
      if (name === "faults" && value === null)
        return element("td", { className: "figure muted", title: "Unchecked" }, "?");
      if (name === "faults") return element("td", { className: "figure bad" }, value || "");
      if (row.evicted && ["length", "return"].includes(name)) {
        const title = "Partly evicted: of the steps that are left";
        return element(
          "td",
          { className: "figure", title },
          element("mark", {}, `…${number(value)}`),
        );
      }
      if (row.evicted && name === "ending")
        return element("td", {}, element("mark", {}, "partly evicted"), ` ${value}`);
      const text = typeof value === "boolean" ? tick(value) : number(value ?? "");
      return element("td", { className: align(name), title: text }, text);
    };
    const line = (row) => {
      const onclick = (event) => {
        if (event.ctrlKey || event.metaKey) return; // The link opens in a tab of its own.
        event.preventDefault();
        this.open(row.id, this.query.show);
      };
      return element("tr", { onclick }, ...names.map((name) => cell(row, name)));
    };
    $("table").hidden = !total;
    $("table").tHead.replaceChildren(element("tr", {}, ...names.map(heading)));
    $("table").tBodies[0].replaceChildren(...rows.map(line));
    $("range").textContent = total
      ? `${number(start + 1)}–${number(start + rows.length)} of ${number(total)}`
      : "";
    $("previous").disabled = !start;
    $("next").disabled = start + rows.length >= total;
    $("drop-all").textContent = this.query.show === "dropped" ? "Restore all" : "Drop all";
    $("drop-all").disabled = !total;
    $("label-all").disabled = !total || this.query.show === "dropped";
    this.mark(this.#current, false);
  }

  #drawRing() {
    const { ids, values } = this.page.dots;
    const index = ids.indexOf(this.#current);
    this.#ring.hidden = index < 0;
    if (index < 0) return;
    const [left, top] = this.#chart
      .place(ids[index], values[index])
      .map((share) => `${100 * share}%`);
    Object.assign(this.#ring.style, { left, top });
  }

  #drawPlot() {
    const { ids, values, faults, complete, sampled, span } = this.page.dots;
    $("figure").hidden = !this.page.total;
    $("plot").hidden = !ids.length;
    if (!ids.length) return;
    const size = ids.length > 100 ? 4 : 7;
    // An incomplete one's dot is larger, so that it shows round a fault's.
    const kinds = [
      { colour: "#2f6fde99", size, has: (i) => complete[i] && !faults[i] },
      { colour: "#d9a514", size: size + 4, has: (i) => !complete[i], key: "incomplete" },
      { colour: "#d1495b", size, has: (i) => faults[i], key: "faulty" },
    ];
    const keys = kinds
      .filter(({ key, has }) => key && ids.some((_, i) => has(i)))
      .map(({ key, colour }) => colourKey(key, colour));
    $("figure")
      .querySelector("small")
      .replaceChildren(`by id${sampled ? "; a sample, with the extremes" : ""} `, ...keys);
    const dots = kinds.map(({ colour, size, has }) => {
      return { x: ids, y: values.map((value, i) => (has(i) ? value : null)), colour, size };
    });
    const margin = (span.at(-1) - span[0]) / 40 || 1;
    this.#chart
      .draw([span[0] - margin, span.at(-1) + margin], { dots })
      .catch((error) => toast(error.message, "bad"));
  }

  #openNearest({ clientX, clientY }) {
    const { ids, values } = this.page.dots;
    const { left, top, width, height } = this.#chart.frame.getBoundingClientRect();
    const distances = ids.map((id, i) => {
      const [across, down] = this.#chart.place(id, values[i]);
      return Math.hypot(left + across * width - clientX, top + down * height - clientY);
    });
    const least = Math.min(...distances);
    if (least < NEAR_PIXELS) this.open(ids[distances.indexOf(least)], this.query.show);
  }
}
