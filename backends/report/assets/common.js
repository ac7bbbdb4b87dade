/* Elements, numbers and colours. Text enters the page through text nodes alone. */

const [plan, run] = ["plan", "run"].map((id) => JSON.parse(document.getElementById(id).textContent));

const COLOURS = {
  blue: "#3b76e0", teal: "#14a38b", amber: "#f0a830", red: "#e0483e", violet: "#8a5cd6",
  navy: "#27406b", sky: "#9cc2f7", grey: "#aab4c3", line: "#e1e6ee", paper: "#f1f4f9", ink: "#16202e",
};
const AXIS_COLOURS = [COLOURS.violet, COLOURS.teal, COLOURS.blue, COLOURS.amber, COLOURS.red, COLOURS.navy];
const AXIS_NAMES = { pp: "pipeline", dp: "data", tp: "tensor", cp: "context", ep: "expert" };

/* Each axis as [name, size, stride]. ep adds no ranks: it is the fastest part of dp. */
const AXES = plan.mesh.axes.map(([name, size], index, axes) =>
  [name, size, axes.slice(index + 1).reduce((product, [, each]) => product * each, 1)]);
if (plan.mesh.ep > 1) AXES.push(["ep", plan.mesh.ep, AXES.find(([name]) => name === "dp")[2]]);

function axisColour(axis) {
  return AXIS_COLOURS[AXES.findIndex(([name]) => name === axis)] ?? COLOURS.grey;
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "tip") explain(element, () => value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const picture = (label, width, height, ...children) =>
  svg("svg", { width, height, viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, children);
const text = (x, y, words, anchor = "start", look = "") => svg("text", { x, y, "text-anchor": anchor, class: look }, words);
const mark = (basis) => html("span", { class: `mark ${basis}` }, basis);
const swatch = (colour) => html("i", { class: "swatch", style: `background:${colour}` });
const legend = (entries) =>
  html("div", { class: "legend" }, entries.map(([name, colour]) => html("span", {}, swatch(colour), name)));

const range = (length) => Array.from({ length }, (_, index) => index);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const whole = (number) => Math.round(number).toLocaleString("en-US");
const figure = (number, digits = 3) => (Math.abs(number) >= 10 ** digits ? whole(number) : String(+number.toPrecision(digits)));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const counted = (number, noun, plural = "s") => `${whole(number)} ${noun}${number === 1 ? "" : plural}`;
const shortened = (words, length) => (words.length > length ? `${words.slice(0, length - 1)}…` : words);

function scaled(number, units) {
  const power = clamp(Math.floor(Math.log10(number || 1) / 3), 0, units.length - 1);
  return figure(number / 1000 ** power) + units[power];
}

const bytes = (number) => scaled(number, ["B", "kB", "MB", "GB", "TB", "PB"].map((unit) => `\u00a0${unit}`));
const amount = (number) => scaled(number, ["", "K", "M", "B", "T"]);

function duration(seconds) {
  const units = [["days", 86400], ["hours", 3600], ["min", 60]];
  const [unit, size] = units.find(([, each]) => seconds >= 3 * each) ?? (seconds >= 1 ? ["s", 1] : ["ms", 1e-3]);
  return `${figure(seconds / size)} ${unit}`;
}

const tip = html("div", { id: "tip", hidden: "" });

/* Shows what `describe(x, y)` says of the point under the pointer. */
function explain(element, describe) {
  const show = (event) => {
    const box = element.getBoundingClientRect();
    const words = describe(event.clientX - box.left, event.clientY - box.top);
    tip.hidden = !words;
    tip.textContent = words || "";
    tip.style.left = `${clamp(event.clientX + 14, 4, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
  };
  element.addEventListener("pointermove", show);
  element.addEventListener("pointerdown", show);
  element.addEventListener("pointerleave", (event) => { tip.hidden = event.pointerType === "mouse"; });
  return element;
}

/* Buttons where the options are few, and otherwise a menu. */
function choice(label, options, chosen, choose) {
  if (options.length < 2) return null;
  if (options.length > 6) {
    const menu = html("select", { "aria-label": label, onchange: () => choose(menu.selectedIndex) });
    menu.append(...options.map((option, index) => new Option(option, index, false, index === chosen)));
    return menu;
  }
  const press = (index) => {
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
    choose(index);
  };
  const buttons = options.map((option, index) =>
    html("button", { "aria-pressed": index === chosen, onclick: () => press(index) }, option));
  return buttons;
}

const panels = [];

/* An element that `draw(width)` fills, again whenever its width changes or `redraw` is called. */
function panel(draw, attributes = {}) {
  const element = html("div", attributes);
  let drawnAt = 0;
  element.redraw = () => {
    drawnAt = element.clientWidth;
    element.replaceChildren(...[draw(drawnAt)].flat(Infinity).filter(Boolean));
  };
  new ResizeObserver(() => element.isConnected && element.clientWidth !== drawnAt && requestAnimationFrame(element.redraw)).observe(element);
  panels.push(element);
  return element;
}

function section({ id, title, basis, controls, caption }, ...children) {
  const heading = [html("h2", {}, title), mark(basis), controls && html("div", { class: "controls" }, controls)];
  return html("section", { id }, html("div", { class: "heading" }, heading), html("p", {}, caption), children);
}
