// Labels, drops and Undo. Each edit keeps the target that was on the page when it was asked for.

import { $, call, counted, element, nameOf, setOptions, state, tick, toast } from "./common.js";
import { typeInto } from "./keys.js";

const labelsOf = (kind) => state.labels.filter((name) => state.columns[name].kind === kind);

export class Edits {
  #queue = Promise.resolve();
  #strays = 0; // Those of `watching` when the typing of a label began.

  /** `refresh()` brings the page up to date. */
  constructor(watching, refresh) {
    Object.assign(this, { watching, refresh, list: watching.list, player: watching.player });
    // The second click of two would reach the next episode.
    $("drop").onclick = ({ detail }) => detail > 1 || this.drop();
    $("undo").onclick = () => this.undo();
    $("label").text.onfocus = () => (this.#strays = watching.strays);
    $("label").onsubmit = (event) => {
      event.preventDefault();
      this.#labelAsTyped($("label").text);
    };
    $("label-all").onclick = () => {
      const [target, which] = this.#listed();
      const text = prompt(`Label ${which}, as name or name=value. To take one off, name=`);
      if (text) this.#inTurn(() => this.#send("label", { ...target, text }));
    };
    $("drop-all").onclick = () => {
      const [target, which] = this.#listed();
      const dropped = target.query.show !== "dropped";
      if (confirm(`${dropped ? "Drop" : "Restore"} ${which}?`))
        this.#inTurn(() => this.#send("drop", { ...target, dropped }));
    };
  }

  #listed() {
    const { query, digest, history, total } = this.list.page;
    return [{ query, digest, history }, counted(total, "episode")];
  }

  /** Edits wait their turn. Unless it is refused at once, this promises what `work` returns. */
  #inTurn(work) {
    if (state.trouble) return toast(`Nothing was done. ${state.trouble}`, "bad");
    if (state.read_only) return toast(`Read-only: ${state.read_only}.`, "bad");
    return (this.#queue = this.#queue.then(work).catch((error) => toast(error.message, "bad")));
  }

  async #send(name, body) {
    const answer = await call(name, body);
    toast(answer.text);
    await this.refresh();
    return answer;
  }

  /** The episode on the page, unless another is on its way. */
  #watched() {
    if (this.player.episode && !this.watching.isOpening) return this.player.episode;
    return toast("Nothing was done: no episode is on the page yet.", "bad");
  }

  /** Sends an edit of the episode on the page. `body(episode)` has its arguments. */
  ofWatched(name, body) {
    const episode = this.#watched();
    const sent = episode && { ...body(episode), history: episode.history };
    return episode && this.#inTurn(() => this.#send(name, sent));
  }

  #label(text) {
    return this.ofWatched("label", ({ last_id }) => ({ id: last_id, text }));
  }

  startLabel() {
    if (state.editable) typeInto($("label").text);
    else toast(`Read-only: ${state.read_only}.`, "bad");
  }

  /** The text stays, so L and Enter give the next episode the same label. */
  #labelAsTyped(box) {
    const { episode } = this.player;
    if (episode && this.#strays !== this.watching.strays) {
      this.#strays = this.watching.strays;
      toast(`Nothing was done: episode ${episode.id} opened as you typed. Enter labels it.`, "bad");
    } else if (!box.value.trim() || this.#label(box.value)) box.blur();
  }

  switchLabel(index) {
    const column = labelsOf("bool")[index];
    if (column) this.#label(`${nameOf(column)}=${!this.player.episode?.[column]}`);
  }

  drop() {
    const episode = this.#watched();
    if (!episode) return;
    const { id, last_id, dropped, history } = episode;
    const own = this.watching.openings;
    this.#inTurn(async () => {
      const wasListed = this.list.page.rows.some((row) => row.id === id);
      await this.#send("drop", { id: last_id, history, dropped: !dropped });
      if (wasListed && own === this.watching.openings) await this.watching.move(1, "page");
    });
  }

  undo() {
    this.#inTurn(async () => {
      const own = this.watching.openings; // An episode that is opened meanwhile stays on the page.
      const { episode } = await this.#send("undo");
      if (own === this.watching.openings && episode !== null && episode !== this.player.episode?.id)
        await this.watching.open(episode, { by: "page" });
    });
  }

  /** The labels of the episode on the page, and the button that drops it. */
  draw(episode) {
    const known = state.labels.flatMap((column) => {
      const [{ kind, choices }, name] = [state.columns[column], nameOf(column)];
      return kind === "text" ? choices.map((text) => `${name}=${text}`) : [name];
    });
    setOptions(
      $("known-labels"),
      known.map((text) => [text, ""]),
    );
    if (!episode) return $("labels").replaceChildren();
    Object.assign($("drop"), {
      textContent: episode.dropped ? "Restore" : "Drop",
      className: `edit ${episode.dropped ? "" : "danger"}`,
    });
    const valued = [...labelsOf("text"), ...labelsOf("number")]
      .filter((column) => (episode[column] ?? null) !== null)
      .map((column) => this.#chip(column, episode, `${nameOf(column)}: ${episode[column]}`));
    const switches = labelsOf("bool").map((column, index) => {
      const properties = {
        ariaPressed: Boolean(episode[column]),
        disabled: !state.editable || episode.dropped,
        title: `Key ${index + 1}`,
        onclick: () => this.switchLabel(index),
      };
      const text = `${tick(episode[column])} ${nameOf(column)}`;
      return this.#chip(column, episode, element("button", properties, text));
    });
    $("labels").replaceChildren(...valued, ...switches);
  }

  #chip(column, episode, content) {
    const name = nameOf(column);
    const remove = element("a", {
      className: "remove edit",
      href: "#",
      role: "button",
      ariaLabel: `Take ${name} off`,
      hidden: (episode[column] ?? null) === null,
      onclick: (event) => {
        event.preventDefault();
        this.#label(`${name}=`);
      },
    });
    return element("span", {}, content, remove);
  }
}
