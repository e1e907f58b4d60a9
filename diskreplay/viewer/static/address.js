// The part of the address after "#": the episode, the step and the list's query.

import { toast } from "./common.js";
import { DEFAULTS } from "./list.js";

const PAUSE_MILLISECONDS = 350; // Browsers refuse a page that changes its address too often.

export function readAddress(url) {
  const parts = new URLSearchParams(new URL(url).hash.slice(1));
  const given = (name) => (/^\d{1,15}$/.test(parts.get(name)) ? Number(parts.get(name)) : null);
  const query = { ...DEFAULTS, descending: parts.get("descending") === "true" };
  for (const name of ["show", "sort", "plot"]) query[name] = parts.get(name) ?? DEFAULTS[name];
  try {
    query.where = JSON.parse(parts.get("where") ?? "[]").map((filter) => filter.map(String));
  } catch {
    toast("The filters in this address cannot be read.", "bad");
  }
  return { query, id: given("episode"), step: given("step") };
}

export class Address {
  #timer = null;

  constructor(list, player) {
    Object.assign(this, { list, player });
  }

  writeSoon() {
    this.#timer ??= setTimeout(() => this.write(), PAUSE_MILLISECONDS);
  }

  cancel() {
    clearTimeout(this.#timer);
    this.#timer = null;
  }

  /** With `push`, Back returns to the address that it replaces. */
  write(push = false) {
    this.cancel();
    const { episode, step } = this.player;
    if (!episode) return;
    const parts = new URLSearchParams({ episode: episode.id, step });
    for (const [name, usual] of Object.entries(DEFAULTS)) {
      const value = JSON.stringify(this.list.query[name]);
      if (value !== JSON.stringify(usual) && name !== "start") {
        parts.set(name, typeof usual === "string" ? this.list.query[name] : value);
      }
    }
    try {
      if (location.hash !== `#${parts}`)
        history[push ? "pushState" : "replaceState"](null, "", `#${parts}`);
    } catch {
      this.writeSoon(); // It was too often, as while an arrow key is held.
    }
  }
}
