// Which episode is on the page, and its heading. Only the last one to be asked for is shown.

import { $, call, counted, element, notice, number } from "./common.js";

export class Watching {
  openings = 0;
  isOpening = false;
  isVacant = true; // No episode of this store has been opened.
  strays = 0; // How often the page has gone to another episode of its own accord.

  /** `drawn(episode)` is called with each episode that comes on the page, or with null. */
  constructor(list, player, address, drawn) {
    Object.assign(this, { list, player, address, drawn });
  }

  /**
   * Plays the episode with this row: from `step`, or the fault that the list shows, or the row.
   * `by` is "user", "address", or "page" if nobody asked for it.
   */
  async open(id, { show = null, step = null, by = "user" } = {}) {
    const { list, player, address } = this;
    const own = ++this.openings;
    const follows = step === Infinity;
    [this.isOpening, this.isVacant] = [true, false];
    if (!follows) $("follow").checked = false;
    list.mark(id);
    if (!player.episode) notice($("no-episode"), "Reading the episode…", "loading");
    const episode = await call("episode", { id }).catch((error) => error);
    if (own !== this.openings) return;
    this.isOpening = false;
    if (by === "page") this.strays++;
    const push = by !== "address" && !follows && player.episode && player.episode.id !== episode.id;
    if (push) address.write();
    if (!this.#draw(episode)) return;
    if (!list.mark(episode.id) && !follows)
      list.load(episode.id).then(() => own === this.openings && list.mark(episode.id));
    const fault = episode.faults.find((fault) => show === "faulty" || fault.show === show);
    const shown = player.show(episode, step ?? fault?.first ?? episode.step);
    if (fault) player.goToFault(fault);
    if (push) address.write(true);
    await shown;
  }

  /** Opens the next episode of the list, or the one before. */
  async move(places, by = "user") {
    const id = await this.list.beside(places);
    if (id !== null) await this.open(id, { show: this.list.query.show, by });
  }

  /** The same episode after the store has changed. Eviction may have taken its first steps. */
  async reopen() {
    const [own, before] = [this.openings, this.player.episode];
    const episode = await call("episode", { id: before.last_id }).catch((error) => error);
    if (own !== this.openings || !this.#draw(episode)) return;
    this.list.mark(episode.id, false);
    await this.player.show(episode, this.player.step - (before.length - 1 - episode.step));
  }

  /** For when another store has taken this one's place. */
  close() {
    this.openings++; // An episode that is on its way is of the old store.
    [this.isOpening, this.isVacant] = [false, true];
    this.#draw(new Error(""));
  }

  #draw(episode) {
    const failed = episode instanceof Error;
    notice($("no-episode"), failed ? episode.message : "", "bad");
    for (const id of ["episode", "name", "facts", "drop"]) $(id).hidden = failed;
    this.drawn(failed ? null : episode);
    if (failed) return this.player.close();
    const { id, length, ending, stream, dropped, evicted, checked } = episode;
    const gain = "return" in episode ? [`return ${number(episode.return)}`] : [];
    const facts = [counted(length, "step"), ...gain, ending, `stream ${stream}`];
    const remarks = [
      evicted && "partly evicted: its first steps are gone",
      !checked && "unchecked",
    ].filter(Boolean);
    $("name").textContent = `Episode ${id}${dropped ? ", dropped" : ""}`;
    $("name").className = dropped ? "dropped" : "";
    $("facts").replaceChildren(
      facts.join(" · "),
      ...remarks.flatMap((text) => [" ", element("mark", {}, text)]),
    );
    return true;
  }
}
