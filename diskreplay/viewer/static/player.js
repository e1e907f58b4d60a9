// One episode on one timeline. A step comes whole from the server, so its parts cannot drift.

import { $, call, element, toast } from "./common.js";
import { Signal } from "./signals.js";

const USUAL_FPS = 20;
const PAINT_MILLISECONDS = 50;
const MOST_FPS = 40; // Faster than this, steps are skipped.
const [RUN, AHEAD, KEPT] = [6, 18, 300]; // Steps in a request, asked for early, and cached.
const [SMALL_PIXELS, MOST_CHIPS] = [100, 30];

const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

export class Player {
  episode = null;
  step = 0;
  #cache = new Map();
  #drawing = null;
  #playing = null;
  #tracks = "";
  #signals = [];

  /** `moved()` is called when the player comes to rest at a step. */
  constructor(moved) {
    this.moved = moved;
    $("play").onclick = () => this.toggle();
    $("scrub").oninput = () => this.seek($("scrub").valueAsNumber);
  }

  /** Without a `step`, this is the same episode at a later moment, and it plays on. */
  async show(episode, step = null) {
    const before = this.episode;
    if (before?.id !== episode.id || before.revision !== episode.revision) this.#cache = new Map();
    this.episode = episode;
    $("scrub").max = episode.length - 1;
    this.#drawTracks();
    this.#drawFaults();
    this.#goTo(step ?? this.step);
    // Charts are slow to draw, and would hold up the first frame.
    await this.#row(this.step);
    await sleep(PAINT_MILLISECONDS);
    for (const signal of this.#signals) signal.setEpisode(this.episode);
    this.moved();
  }

  close() {
    this.#pause();
    this.episode = null;
  }

  async seek(step) {
    if (!this.episode) return;
    this.#pause();
    $("follow").checked = false;
    await this.#goTo(step);
    this.moved();
  }

  #pause() {
    this.#playing = null;
    $("play").textContent = "Play";
  }

  /** It plays on through a change of episode, and stops at an end. */
  async toggle() {
    if (this.#playing || !this.episode) return this.seek(this.step);
    const playing = (this.#playing = {});
    $("play").textContent = "Pause";
    $("follow").checked = false;
    if (this.step === this.episode.length - 1) await this.#goTo(0);
    for (let due = performance.now(); this.#playing === playing;) {
      const rate = (this.episode.fps ?? USUAL_FPS) * $("speed").value;
      const stride = Math.ceil(rate / MOST_FPS);
      this.#readAhead(stride);
      due = Math.max(due + (1000 * stride) / rate, performance.now());
      await sleep(due - performance.now());
      if (this.#playing !== playing) break;
      if (this.step === this.episode.length - 1) return this.seek(this.step);
      await this.#goTo(this.step + stride);
    }
  }

  #readAhead(stride) {
    const steps = Array.from({ length: AHEAD }, (_, i) => this.step + stride * (i + 1));
    const missing = steps.filter((step) => step < this.episode.length && !this.#cache.has(step));
    if (missing.length >= RUN || steps.at(-1) >= this.episode.length)
      this.#request(missing.slice(0, RUN));
  }

  #request(steps) {
    if (!steps.length) return;
    const { last_id, length } = this.episode;
    const rows = call("steps", { last_id, length, steps });
    steps.forEach((step, i) =>
      this.#cache.set(
        step,
        rows.then(
          (all) => all[i],
          (error) => error,
        ),
      ),
    );
    for (const old of [...this.#cache.keys()].slice(0, -KEPT)) this.#cache.delete(old);
  }

  #row(step) {
    if (!this.#cache.has(step)) this.#request([step]);
    return this.#cache.get(step);
  }

  /** While one step is on its way, only the last of those asked for meanwhile is fetched. */
  #goTo(step) {
    this.step = $("scrub").value = Math.max(Math.min(step, this.episode.length - 1), 0);
    this.#drawing ??= this.#catchUp().finally(() => (this.#drawing = null));
    return this.#drawing;
  }

  async #catchUp() {
    for (let step, episode; this.episode && (step !== this.step || episode !== this.episode);) {
      ({ step, episode } = this);
      $("pictures").classList.add("loading");
      const row = await this.#row(step);
      const images = (row.pictures ?? []).map((src) => element("img", { src, alt: "" }));
      await Promise.allSettled(images.map((image) => image.decode()));
      $("pictures").classList.remove("loading");
      if (episode.id !== this.episode?.id) continue;
      if (row instanceof Error) {
        this.#cache.delete(step);
        this.#pause();
        toast(row.message, "bad");
      }
      this.#drawStep(step, row, images);
    }
  }

  /** A step that could not be read is blank, so that no other is taken for it. */
  #drawStep(step, row, images) {
    const { length, fps } = this.episode;
    [...$("pictures").children].forEach((figure, i) => {
      images[i]?.classList.toggle("small", images[i].naturalHeight < SMALL_PIXELS);
      figure.firstChild.replaceWith(images[i] ?? "");
    });
    [...$("texts").children].forEach(
      (line, i) => (line.lastChild.textContent = row.texts?.[i] ?? ""),
    );
    this.#signals.forEach((signal, i) =>
      signal.setStep(step / (length - 1 || 1), row.signals?.[i] ?? []),
    );
    $("step").textContent = `step ${step}${fps ? ` · ${(step / fps).toFixed(2)} s` : ""}`;
    $("step").title = `row ${row.id}`;
  }

  #drawTracks() {
    const { pictures, texts, signals } = this.episode.tracks;
    if (this.#tracks === (this.#tracks = JSON.stringify(this.episode.tracks))) return;
    const figures = pictures.map(({ name, graph }) => {
      const caption = element("figcaption", {}, element("code", {}, name));
      const figure = element(
        "figure",
        { className: graph ? "graph" : "" },
        element("span"),
        caption,
      );
      figure.onclick = () => figure.classList.toggle("alone");
      return figure;
    });
    const rows = Math.ceil(Math.sqrt(figures.length / 4));
    $("pictures").replaceChildren(...figures);
    $("pictures").style.setProperty("--columns", Math.ceil(figures.length / rows));
    $("pictures").classList.toggle("tall", rows > 1);
    $("texts").replaceChildren(
      ...texts.map((name) => element("p", {}, element("code", {}, name), element("bdi"))),
    );
    this.#signals = signals.map((signal) => new Signal(signal, (step) => this.seek(step)));
    $("signals").replaceChildren(...this.#signals.map((signal) => signal.element));
  }

  #drawFaults() {
    const { faults, length } = this.episode;
    const share = (steps) => `${(100 * steps) / (length - 1 || 1)}%`;
    const marks = faults.map(({ first, last }) => {
      const mark = element("span");
      Object.assign(mark.style, { left: share(first), width: share(last - first) });
      return mark;
    });
    const chips = faults.slice(0, MOST_CHIPS).map((fault) => {
      const { first, last, more } = fault;
      const steps = more
        ? `from step ${first}`
        : first === last
          ? `step ${first}`
          : `steps ${first}–${last}`;
      return element(
        "button",
        { title: fault.message, onclick: () => this.goToFault(fault) },
        `${fault.show} · ${steps}`,
      );
    });
    if (faults.length > MOST_CHIPS) chips.push(element("span", {}, "and more"));
    $("marks").replaceChildren(...marks);
    $("faults").replaceChildren(...chips);
  }

  /** By default the next one, and after the last the first. */
  goToFault(
    fault = this.episode?.faults.find(({ first }) => first > this.step) ?? this.episode?.faults[0],
  ) {
    if (!fault) return;
    this.seek(fault.first);
    this.reveal(fault);
  }

  /** Shows a fault's signal, and the dimension that is not finite or has moved most at its step. */
  async reveal({ field, first }) {
    const index = this.#signals.findIndex(({ name }) => name === field);
    if (index < 0) return;
    const steps = [first, first ? first - 1 : Math.min(1, this.episode.length - 1)];
    const rows = await Promise.all(steps.map((step) => this.#row(step)));
    const [now, beside] = rows.map((row) => row.signals?.[index] ?? []);
    const moves = now.map((value, i) =>
      typeof value === "string" ? Infinity : Math.abs(value - beside[i]) || 0,
    );
    this.#signals[index]?.reveal(moves.indexOf(Math.max(...moves)));
  }
}
