// Text fields as labelled bands under the slider, and choosing steps to give them a value.

import { COLOURS } from "./chart.js";
import { $, call, element, number, setOptions, state, toast } from "./common.js";
import { typeInto } from "./keys.js";

const DRAG_PIXELS = 3;
const form = $("annotation");

export class Bands {
  #episode = null;
  #asked; // What the lanes show, or have asked for.
  #loading;
  #lanes = null; // Until they have come.
  #unseen = new Set(); // Ranges that were saved, and are not in the lanes yet.
  #was = null; // The band that is being changed.
  #start = null; // The step that was marked as the first.
  #colours = new Map();

  constructor(player, edits) {
    Object.assign(this, { player, edits });
    this.#listenForDrags($("lanes"));
    form.first.oninput = form.last.oninput = () => this.#drawChoice();
    form.cancel.onclick = () => this.cancel();
    form.clear.onclick = () => this.#save("");
    form.onsubmit = (event) => {
      event.preventDefault();
      // The box cannot hold line breaks, so a band's text that was not edited is kept as it is.
      const [typed, stored] = [form.value.value.trim(), this.#was?.value];
      this.#save(typed === stored?.replace(/[\r\n]/g, "").trim() ? stored : typed);
    };
  }

  show(episode) {
    if (episode?.id !== this.#episode?.id) {
      this.cancel();
      this.#drawLanes([]);
      this.#lanes = null;
    }
    this.#episode = episode;
    if (!episode) return (this.#asked = null);
    const { id, length, revision, tracks } = episode;
    const asked = JSON.stringify([id, length, revision, tracks.texts]);
    if (asked !== this.#asked) this.#loading = this.#load(episode, (this.#asked = asked));
  }

  async #load({ last_id, length, tracks }, asked) {
    const lanes = tracks.texts.length
      ? await call("bands", { last_id, length }).catch((error) => error)
      : [];
    if (asked !== this.#asked) return;
    if (!(lanes instanceof Error)) return this.#drawLanes(lanes);
    toast(lanes.message, "bad");
    this.#drawLanes([]);
    this.#lanes = null;
  }

  markFirst() {
    if (!this.#episode || !state.editable) return;
    this.#choose([this.player.step, this.player.step]);
    this.#start = this.player.step;
  }

  markLast() {
    if (!state.editable) return toast(`Read-only: ${state.read_only}.`, "bad");
    const { step } = this.player;
    this.player.seek(step);
    if (this.#episode) this.#choose([this.#start ?? this.#gapStart(step), step]);
    typeInto(form.value);
  }

  /** The step after the band before. Where the bands are not known, none may be written over. */
  #gapStart(step) {
    const name = form.field.value.trim();
    const lane = this.#lanes?.find(({ field }) => field === name);
    if (!this.#lanes || step > (lane?.end ?? step)) return step;
    const saved = [...this.#unseen].filter(
      ({ id, field }) => id === this.#episode.id && field === name,
    );
    const before = [...(lane?.bands ?? []), ...saved].filter(({ steps }) => steps[0] <= step);
    return Math.min(Math.max(0, ...before.map(({ steps }) => steps[1] + 1)), step);
  }

  /** The box of a range that has both its ends, and waits for its text. */
  get waitingBox() {
    return form.hidden || this.#start !== null ? null : form.value;
  }

  cancel() {
    this.#start = this.#was = null;
    if (form.contains(document.activeElement)) document.activeElement.blur();
    form.hidden = $("choice").hidden = true;
  }

  #choose(ends, was = null) {
    [this.#start, this.#was] = [null, was];
    [form.first.value, form.last.value] = [Math.min(...ends), Math.max(...ends)];
    form.first.max = form.last.max = this.#episode.length - 1;
    form.hidden = $("choice").hidden = false;
    this.#drawChoice();
  }

  /** If it is refused, the range comes back. */
  async #save(value) {
    const [id, field, steps] = [this.#episode.id, form.field.value.trim(), this.#chosen()];
    const band = this.#was;
    const was = band?.field === field ? band.steps : null;
    const body = ({ last_id, length }) => ({ last_id, length, field, value, steps, was });
    const [answer, saved] = [this.edits.ofWatched("annotate", body), { id, field, steps }];
    if (!answer) return;
    this.cancel();
    this.#unseen.add(saved);
    if (!(await answer) && form.hidden && id === this.#episode?.id) this.#choose(steps, band);
    for (let awaited; awaited !== this.#loading;) await (awaited = this.#loading);
    this.#unseen.delete(saved);
  }

  #chosen() {
    return [form.first.valueAsNumber, form.last.valueAsNumber];
  }

  /** A drag chooses steps, and shows the frame at its end. A click on a band is that band's. */
  #listenForDrags(area) {
    let [down, dragged] = [null, false];
    const stepAt = ({ clientX }) => {
      const { left, width } = area.getBoundingClientRect();
      const share = Math.max(Math.min((clientX - left) / width, 1), 0);
      return Math.round(share * (this.#episode.length - 1));
    };
    area.onpointerdown = (event) => ([down, dragged] = [state.editable && event, false]);
    area.onpointermove = (event) => {
      if (!down || event.buttons !== 1) return;
      if (!dragged && Math.abs(event.clientX - down.clientX) < DRAG_PIXELS) return;
      dragged = true;
      area.setPointerCapture(event.pointerId);
      this.#choose([stepAt(down), stepAt(event)]);
      this.player.seek(stepAt(event));
    };
    area.onpointerup = () => {
      if (dragged) typeInto(form.value);
      [down, dragged] = [null, false];
    };
  }

  /** A band reaches half a step past its ends, so that neighbours touch. */
  #place(target, [first, last]) {
    const end = this.#episode.length - 1;
    const [left, right] = end
      ? [Math.max(first - 0.5, 0) / end, Math.min(last + 0.5, end) / end]
      : [0, 1];
    Object.assign(target.style, { left: `${100 * left}%`, width: `${100 * (right - left)}%` });
    return target;
  }

  #drawChoice() {
    this.#place($("choice"), this.#chosen());
  }

  #drawLanes(lanes) {
    this.#lanes = lanes;
    // A band that has changed meanwhile is not for the form to replace.
    const all = lanes.flatMap(({ field, bands }) => bands.map((band) => ({ field, ...band })));
    if (!all.some((band) => JSON.stringify(band) === JSON.stringify(this.#was))) this.#was = null;
    const rows = lanes.map(({ field, bands }) =>
      element("div", {}, ...bands.map((band) => this.#band(field, band))),
    );
    const names = lanes.map(({ field, end }) => {
      const remark = end === null ? "" : ` to step ${number(end - 1)} only`;
      return element("div", { title: field + remark }, element("code", {}, field), remark);
    });
    const hint = "Drag here, or press I and O, to annotate steps";
    if (!rows.length) rows.push(element("div", { className: "edit hint" }, hint));
    $("lanes").replaceChildren(...rows, $("choice"));
    $("lane-names").replaceChildren(...names);
    setOptions(
      $("known-fields"),
      lanes.map(({ field }) => [field, ""]),
    );
    setOptions(
      $("known-values"),
      [...this.#colours.keys()].slice(-50).map((value) => [value, ""]),
    );
  }

  #band(field, { value, steps }) {
    const onclick = () => {
      this.player.seek(steps[0]);
      if (!state.editable) return;
      this.#choose(steps, { field, value, steps });
      [form.field.value, form.value.value] = [field, value];
      typeInto(form.value);
    };
    const title = `${value} · steps ${steps[0]}–${steps[1]}`;
    const band = element("button", { className: "band", title, onclick }, value);
    if (!this.#colours.has(value)) this.#colours.set(value, this.#colours.size % COLOURS.length);
    band.style.setProperty("--colour", COLOURS[this.#colours.get(value)]);
    return this.#place(band, steps);
  }
}
