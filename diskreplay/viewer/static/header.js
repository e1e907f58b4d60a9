// The top of the page: the store's name and version, whether it can be edited, and its figures.

import { $, counted, element, number, setOptions, state } from "./common.js";

/** `check()` is called to check the store again. */
export function drawHeader(check) {
  const { title, version, checkpoint, checkpoints, live, editable, undo } = state;
  document.title = `${title} · diskreplay`;
  document.body.classList.toggle("editable", editable);
  $("title").textContent = title;
  $("version").textContent = version ? `version ${version}` : "";
  const names = [...new Set([...checkpoints, checkpoint ?? ""])].filter(Boolean);
  $("checkpoint").hidden = !names.length;
  if (document.activeElement !== $("checkpoint")) {
    const options = [["", "Latest"], ...names.map((name) => [name, `Checkpoint ${name}`])];
    setOptions($("checkpoint"), options, checkpoint ?? "");
  }
  $("following").hidden = !live;
  Object.assign($("undo"), { disabled: !undo, title: undo ?? "" });
  drawTiles(check);
}

/** `text` says why the page cannot keep up with the store, or is empty. */
export function drawTrouble(text) {
  state.trouble = text;
  const failure = state.check?.error ? `The check failed: ${state.check.error}` : "";
  Object.assign($("trouble"), { hidden: !(text || failure), textContent: text || failure });
  document.body.classList.toggle("locked", Boolean(text || state.read_only));
  if (text) $("mode").textContent = "Out of date: nothing can be changed";
  else if (state.read_only) $("mode").textContent = `Read-only: ${state.read_only}`;
  else $("mode").textContent = "Editing: each change is saved at once";
}

function drawTiles(check) {
  const { rows, episodes, dropped, figures } = state;
  const tile = (name, value, remark, className = "", title = "") =>
    element(
      "div",
      { title },
      element("dt", {}, name),
      element("dd", {}, element("b", { className }, value), element("small", {}, remark)),
    );
  const means = Object.entries(figures).filter(([, { mean }]) => mean !== null);
  const tiles = [
    tile("Rows", number(rows), ""),
    tile("Episodes", number(episodes), dropped ? `${number(dropped)} dropped` : ""),
    ...means.map(([name, { mean, min, max }]) =>
      tile(
        `Mean ${name}`,
        number(mean),
        `${number(min)} to ${number(max)}`,
        "mean",
        "Of the complete episodes",
      ),
    ),
    tile("Faults", ...faultFigures(check)),
  ];
  if (tiles.map((own) => own.textContent).join("") !== $("tiles").textContent)
    $("tiles").replaceChildren(...tiles);
}

function faultFigures(onclick) {
  const { check, findings, faulty, unchecked } = state;
  const again = (text) => element("button", { onclick }, text);
  if (check.status === "failed") return ["Unknown", again("check again"), "bad"];
  if (check.status !== "done") return ["…", "checking", "loading"];
  const found = faulty ? `in ${counted(faulty, "episode")}` : "found";
  const remark = unchecked ? again(`check ${number(unchecked)} unchecked`) : found;
  if (findings.length) return [number(findings.length), remark, "bad"];
  return unchecked ? ["None so far", remark] : ["None", remark, "good"];
}

$("checkpoint").onchange = ({ target }) =>
  location.assign(`?${new URLSearchParams({ checkpoint: target.value })}${location.hash}`);
