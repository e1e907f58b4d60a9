"use strict";
const FRAME_MILLISECONDS = 50;

for (const film of document.querySelectorAll(".film")) {
  const [sheet, canvas, button, slider, label] = ["img", "canvas", "button", "input", "output"].map(
    (tag) => film.querySelector(tag),
  );
  const steps = film.dataset.steps.split(",");
  let timer = null;

  const draw = () => {
    const { width, height } = canvas;
    const frame = slider.valueAsNumber;
    const columns = sheet.naturalWidth / width;
    const [x, y] = [(frame % columns) * width, Math.floor(frame / columns) * height];
    canvas.getContext("2d").drawImage(sheet, x, y, width, height, 0, 0, width, height);
    label.textContent = `step ${steps[frame]}`;
  };
  const advance = () => {
    slider.value = (slider.valueAsNumber + 1) % steps.length;
    draw();
  };
  const play = (playing) => {
    clearInterval(timer);
    timer = playing ? setInterval(advance, FRAME_MILLISECONDS) : null;
    button.textContent = playing ? "Pause" : "Play";
  };

  for (const target of [button, canvas]) {
    target.addEventListener("click", () => play(timer === null));
  }
  slider.addEventListener("input", () => {
    play(false);
    draw();
  });
  window.addEventListener("load", draw);
}
