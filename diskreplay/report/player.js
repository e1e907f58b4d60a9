"use strict";
// A film has one set of controls, and a canvas for each camera. Each canvas follows its sheet.
for (const film of document.querySelectorAll(".film")) {
  const [button, slider, label] = ["button", "input", "output"].map((tag) => film.querySelector(tag));
  const screens = [...film.querySelectorAll("canvas")].map((canvas) => ({
    canvas,
    sheet: canvas.previousElementSibling,
    steps: canvas.dataset.steps.split(",").map(Number),
  }));
  const { steps } = screens.reduce((a, b) => (b.steps.length > a.steps.length ? b : a));
  const stepsPerFrame = (steps.at(-1) + 1) / steps.length;
  const milliseconds = Math.min((1000 * stepsPerFrame) / film.dataset.fps, 1000);
  let timer = null;
  slider.max = steps.length - 1;

  const draw = () => {
    const step = steps[slider.valueAsNumber];
    for (const screen of screens) {
      const { width, height } = screen.canvas;
      const frame = screen.steps.findLastIndex((own) => own <= step);
      const columns = screen.sheet.naturalWidth / width;
      const [x, y] = [(frame % columns) * width, Math.floor(frame / columns) * height];
      screen.canvas.getContext("2d").drawImage(screen.sheet, x, y, width, height, 0, 0, width, height);
    }
    label.textContent = `step ${step}`;
  };
  const advance = () => {
    slider.value = (slider.valueAsNumber + 1) % steps.length;
    draw();
  };
  const play = (playing) => {
    clearInterval(timer);
    timer = playing ? setInterval(advance, milliseconds) : null;
    button.textContent = playing ? "Pause" : "Play";
  };

  for (const target of [button, ...screens.map((screen) => screen.canvas)]) {
    target.addEventListener("click", () => play(timer === null));
  }
  slider.addEventListener("input", () => {
    play(false);
    draw();
  });
  window.addEventListener("load", draw);
}
