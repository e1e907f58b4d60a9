// Joins the parts of the page, binds the keys, and follows the store.

import { Address, readAddress } from "./address.js";
import { Bands } from "./bands.js";
import { loadCharts } from "./chart.js";
import { $, call, state, toast } from "./common.js";
import { drawCounts } from "./counts.js";
import { Edits } from "./edits.js";
import { drawHeader, drawTrouble } from "./header.js";
import { listen } from "./keys.js";
import { List } from "./list.js";
import { Player } from "./player.js";
import { Watching } from "./watching.js";

const [LEAST_PAUSE, MOST_PAUSE, STALL_MILLISECONDS] = [1000, 3000, 4000];
const STALLED =
  "The viewer is not answering. Is `diskreplay view` suspended, or the connection down?";

const list = new List(
  (id, show) => watching.open(id, { show }),
  () => address.writeSoon(),
);
const player = new Player(() => address.writeSoon());
const address = new Address(list, player);
const watching = new Watching(list, player, address, (episode) => {
  edits.draw(episode);
  bands.show(episode);
});
const edits = new Edits(watching, refresh);
const bands = new Bands(player, edits);

async function goToAddress(url = location.href) {
  address.cancel();
  const { query, id, step } = readAddress(url);
  list.query = query;
  await list.load(id);
  if (query !== list.query) return; // A later address has been read.
  const first = id ?? list.page.rows[0]?.id;
  if (first !== undefined) await watching.open(first, { step, by: "address" });
}

function follow() {
  return state.newest >= 0 && watching.open(state.newest, { step: Infinity, by: "page" });
}

const check = () => call("check").then(refresh, (error) => toast(error.message, "bad"));

async function update() {
  const { stamp, store } = state;
  Object.assign(state, await call("state", { stamp }));
  drawHeader(check);
  drawTrouble("");
  if (stamp === state.stamp) return;
  if (!stamp) await goToAddress();
  else if (store !== state.store) await startAgain();
  else await catchUp();
  drawCounts((filter) => list.addFilter(filter));
}

async function catchUp() {
  await list.load();
  if ($("follow").checked) await follow();
  else if (player.episode && !watching.isOpening) await watching.reopen();
  else if (watching.isVacant && list.page.total) await watching.open(list.page.rows[0].id);
}

/** Another store has taken this one's place. Its ids are of other rows, and its columns may differ. */
async function startAgain() {
  const following = $("follow").checked;
  watching.close();
  $("replaced").hidden = false;
  history.replaceState(null, "", location.pathname + location.search);
  await goToAddress();
  $("follow").checked = following;
}

/** One update at a time, so that an older answer never follows a newer. */
let updating = Promise.resolve();
function refresh() {
  updating = updating.then(async () => {
    const stall = setTimeout(() => state.stamp && drawTrouble(STALLED), STALL_MILLISECONDS);
    await update().then(
      () => drawTrouble(""),
      (error) => drawTrouble(error.message),
    );
    clearTimeout(stall);
  });
  return updating;
}

async function poll() {
  const started = performance.now();
  // To replace a row while the button is down on it would lose the click.
  if (!state.stamp || !(document.hidden || document.body.matches(":active"))) await refresh();
  // The check reads the whole store, so it starts only once the first episode is on the page.
  if (state.check?.status === "waiting") call("check").catch(() => {});
  // A large store that keeps changing is asked less often.
  const pause = Math.max(LEAST_PAUSE, 3 * (performance.now() - started));
  setTimeout(poll, Math.min(pause, MOST_PAUSE));
}

const digits = Array.from({ length: 9 }, (_, i) => [i + 1, () => edits.switchLabel(i)]);
listen(
  {
    ArrowDown: () => watching.move(1),
    ArrowUp: () => watching.move(-1),
    ArrowRight: (stride) => player.seek(player.step + stride),
    ArrowLeft: (stride) => player.seek(player.step - stride),
    Home: () => player.seek(0),
    End: () => player.seek(Infinity),
  },
  {
    " ": () => player.toggle(),
    f: () => player.goToFault(),
    l: () => edits.startLabel(),
    x: () => edits.drop(),
    u: () => edits.undo(),
    i: () => bands.markFirst(),
    o: () => bands.markLast(),
    escape: () => bands.cancel(),
    ...Object.fromEntries(digits),
  },
  () => bands.waitingBox,
);
$("replaced").onclick = () => ($("replaced").hidden = true);
$("follow").onchange = () => $("follow").checked && follow();
// The event comes late, and the page may have written its own address since.
window.onhashchange = ({ newURL }) => state.stamp && goToAddress(newURL);
poll();
loadCharts(); // While the server reads the episodes.
