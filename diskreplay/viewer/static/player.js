// One episode on one timeline. A step comes whole from the server, so its parts cannot drift.

import { $, call, colourKey, element, toast } from "./common.js";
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
  #known = new Map(); // Every signal so far, since what was chosen in it lasts.
  #fault = null; // The one that was last gone to.

  /** `moved()` is called whenever the step changes. */
  constructor(moved) {
    this.moved = moved;
    $("play").onclick = () => this.toggle();
    $("scrub").oninput = () => this.seek($("scrub").valueAsNumber);
  }

  /** Without a `step`, this is the same episode at a later moment, and it plays on. */
  async show(episode, step = null) {
    const before = this.episode;
    const contents = ({ id, revision, tracks }) => JSON.stringify([id, revision, tracks]);
    if (!before || contents(before) !== contents(episode)) this.#cache = new Map();
    if (before?.id !== episode.id) this.#forgetFault();
    this.episode = episode;
    $("scrub").max = episode.length - 1;
    this.#drawTracks();
    this.#drawFaults();
    this.#goTo(step ?? this.step);
    // Charts are slow to draw, and would hold up the first frame.
    await this.#row(this.step);
    await sleep(PAINT_MILLISECONDS);
    for (const signal of this.#signals) signal.setEpisode(this.episode);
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
    const { last_id, length, faulty } = this.episode;
    const rows = call("steps", { last_id, length, steps, faulty });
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
    this.moved();
    this.#drawing ??= this.#catchUp().finally(() => (this.#drawing = null));
    return this.#drawing;
  }

  async #catchUp() {
    for (let step, episode; this.episode && (step !== this.step || episode !== this.episode);) {
      ({ step, episode } = this);
      const tracks = this.#tracks;
      $("pictures").classList.add("loading");
      const row = await this.#row(step);
      const images = (row.pictures ?? []).map(({ url }) => element("img", { src: url, alt: "" }));
      await Promise.allSettled(images.map((image) => image.decode()));
      $("pictures").classList.remove("loading");
      if (episode.id !== this.episode?.id || tracks !== this.#tracks) continue;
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
      const { remark = "", key = [] } = row.pictures?.[i] ?? {};
      figure
        .querySelector("small")
        .replaceChildren(` ${remark} `, ...key.map((pair) => colourKey(...pair)));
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
      const caption = element("figcaption", {}, element("code", {}, name), element("small"));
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
    this.#signals = signals.map((track) => {
      const key = JSON.stringify(track);
      if (!this.#known.has(key)) this.#known.set(key, new Signal(track, (step) => this.seek(step)));
      return this.#known.get(key);
    });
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
    if (faults.length > MOST_CHIPS)
      chips.push(element("span", {}, `and ${faults.length - MOST_CHIPS} or more others`));
    $("marks").replaceChildren(...marks);
    $("faults").replaceChildren(...chips);
  }

  #forgetFault() {
    this.#fault = null;
    for (const figure of $("pictures").children) figure.classList.remove("faulty");
    for (const signal of this.#signals) signal.reveal(null);
  }

  /** After the last comes the first. Several may begin at one step. */
  #nextFault() {
    const faults = this.episode?.faults ?? [];
    const at = faults.findIndex(
      ({ show, first }) => show === this.#fault?.show && first === this.step,
    );
    const next = at < 0 ? faults.find(({ first }) => first >= this.step) : faults[at + 1];
    return next ?? faults[0];
  }

  /** Stops at a fault, and brings its field and dimension into view. */
  goToFault(fault = this.#nextFault()) {
    if (!fault) return;
    const { first, field, dimension } = (this.#fault = fault);
    const { pictures, texts } = this.episode.tracks;
    this.seek(first);
    [...$("pictures").children].forEach((figure, i) => {
      const isFaulty = figure.classList.toggle("faulty", pictures[i].name === field);
      if (isFaulty) figure.scrollIntoView({ block: "nearest" });
      else figure.classList.remove("alone");
    });
    $("texts").children[texts.indexOf(field)]?.scrollIntoView({ block: "nearest" });
    for (const signal of this.#signals) {
      signal.reveal(signal.name === field ? { dimension } : null);
      signal.setEpisode(this.episode);
    }
  }
}
