// The one place that decides what a key does.

const BOX = "input:not([type]), input[type=number]";
const CONTROL = "button, summary, a, select, [type=checkbox]";
const LEAVING = ["Enter", "Escape", "Tab"];

let box = null; // The text box that is being typed in. The page may take its focus meanwhile.
let byPointer = false;

/** Has the keys that follow go to this box, whether or not it can take the focus. */
export function typeInto(input) {
  box = input;
  input.focus();
  input.select();
}

/**
 * `moves` repeat while their key is held, and `actions` do not.
 * If `waitingBox()` gives a box, letters go to it, even after a click elsewhere.
 */
export function listen(moves, actions, waitingBox) {
  document.onkeydown = (event) => {
    const { key, target } = event;
    byPointer = false;
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if (key === "Escape") {
      box = null;
      target.blur();
      return actions.escape();
    }
    if (target.matches(BOX)) return void (box = LEAVING.includes(key) ? null : target);
    if (box && target === document.body && !key.startsWith("Arrow")) return keep(event);
    box = null;
    if (target.matches("select")) return;
    if (/^\S$/u.test(key) && waitingBox()) return (box = waitingBox()).focus();
    if (target.matches(CONTROL) && [" ", "Enter"].includes(key))
      return void (event.repeat && event.preventDefault());
    const [move, action] = [moves[key], actions[key.toLowerCase()]];
    if (move || action) event.preventDefault();
    move?.(event.shiftKey ? 10 : 1);
    if (!event.repeat) action?.();
  };
  document.onpointerdown = () => ([box, byPointer] = [null, true]);
  // A control keeps the keys only if the keyboard reached it: Enter must not repeat a click.
  const release = (kinds) => () =>
    byPointer && document.activeElement.matches(kinds) && document.activeElement.blur();
  document.addEventListener("click", release(`:is(${CONTROL}):not(select)`));
  document.addEventListener("change", release("select"));
}

/** What is typed for a box that has lost the focus goes into it, and does not run as keys. */
function keep(event) {
  event.preventDefault();
  if (event.key.length === 1) box.value += event.key;
  else if (LEAVING.includes(event.key)) box = null;
}
