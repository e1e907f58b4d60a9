// The dataset at a glance: episodes and mean returns by task and by each other label.

import { $, call, element, nameOf, number, state } from "./common.js";

let drawn; // The stamp of what the table shows, or has asked for.

/** A click on a value calls `choose(filter)`. A folded table is not worked out. */
export async function drawCounts(choose) {
  const { stamp } = state;
  $("counts").ontoggle = () => drawCounts(choose);
  if (!$("counts").open || drawn === stamp) return;
  drawn = stamp;
  const counts = await call("counts").catch(() => null);
  if (drawn !== stamp) return;
  if (!counts) return (drawn = null);
  $("counts").hidden = !Object.keys(counts).length;
  const parts = Object.entries(counts).map(([column, groups]) => {
    const headings = [nameOf(column), "episodes", "mean return"].map((text) =>
      element("th", {}, text),
    );
    const lines = groups.map((group) => line(column, group, choose));
    return element("tbody", {}, element("tr", {}, ...headings), ...lines);
  });
  $("counts")
    .querySelector("table")
    .replaceChildren(...parts);
}

function line(column, group, choose) {
  const { title, value, values, episodes, complete, non_finite, mean_return } = group;
  const filter = values ? [column, "=", `${value}`] : [column, "is unset", ""];
  const disabled = values > 1;
  const name = element("button", { title, disabled, onclick: () => choose(filter) }, title);
  const averaged = complete - non_finite;
  const partly = mean_return !== null && averaged < episodes;
  const remark = partly ? element("small", {}, ` of ${number(averaged)}`) : "";
  const cells = [[name], [number(episodes)], [number(mean_return), remark]];
  return element("tr", {}, ...cells.map((parts) => element("td", {}, ...parts)));
}
