// Shared by the page's views. Times are microseconds. Users' text only ever goes through textContent.

const byId = (id) => document.getElementById(id);
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const lowerMedian = (values) => Float64Array.from(values).sort()[(values.length - 1) >> 1] ?? 0;

const GUTTER = 76; // room for the labels left of every chart
const KNOWN_COLOURS = new Map([
  ["data", "#e8a13a"], ["forward", "#4d8fdc"], ["loss", "#8fbdf0"], ["graph", "#3a6fb0"],
  ["backward", "#7b66d2"], ["optimizer", "#3fa877"], ["outside any span", "#98a2b0"],
  ["paused", "#d9679b"], ["communicating", "#35b0bd"], ["waiting", "#c9d0d9"],
  // The causes of wall time.
  ["training", "#3fa877"], ["start-up", "#98a2b0"], ["time after the last step", "#c9d0d9"],
  ["evaluation", "#4d8fdc"], ["checkpoints", "#7b66d2"], ["compilation", "#35b0bd"],
  ["garbage collection", "#d9679b"], ["starting loaders", "#e8a13a"], ["time between steps", "#b5834f"],
  ["stalls", "#c2392f"], ["restarts", "#8c2f39"], ["repeated steps", "#e07b54"],
]);
const SPARE_COLOURS = ["#b5834f", "#8aa63c", "#c96a4a", "#5f9c9c", "#a67fb5", "#6f86a8"];

function colourOf(name) {
  const hash = [...name].reduce((value, char) => (value * 31 + char.codePointAt(0)) % 65521, 0);
  return KNOWN_COLOURS.get(name) ?? SPARE_COLOURS[hash % SPARE_COLOURS.length];
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function legendEntry(name, ...content) {
  return element("span", {}, element("i", { style: `background: ${colourOf(name)}` }), ...content);
}

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

function duration(time) {
  const [size, unit] = Math.abs(time) >= 1e6 ? [1e6, "s"] : Math.abs(time) >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return time ? `${Number((time / size).toPrecision(3))} ${unit}` : "0";
}

// A round distance that cuts `range` into at most `most` parts.
function tickDistance(range, most) {
  const power = 10 ** Math.floor(Math.log10(range / most));
  return [1, 2, 5, 10].map((factor) => factor * power).find((distance) => range / distance <= most);
}

// Sizes a canvas for the screen's density and clears it. Drawing is then in CSS pixels.
function pen(canvas, height, width = canvas.clientWidth) {
  canvas.style.height = `${height}px`;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
  context.textBaseline = "middle";
  return context;
}

function label(context, text, x, y, align, colour = themed("faint")) {
  context.textAlign = align;
  context.fillStyle = colour;
  context.fillText(text, x, y);
}

// `describe(x, y)` gives a tooltip, `click(x, y)` handles a click, and `zoom(from, to)` a drag.
function interact(canvas, { describe, click, zoom }) {
  const tip = byId("tip");
  let pressedAt = null;
  canvas.onpointerdown = (event) => (pressedAt = event.offsetX);
  canvas.onpointerup = ({ offsetX, offsetY }) => {
    if (pressedAt === null) return;
    if (Math.abs(offsetX - pressedAt) < 6) click(offsetX, offsetY);
    else zoom(Math.min(pressedAt, offsetX), Math.max(pressedAt, offsetX));
    pressedAt = null;
  };
  canvas.onpointerleave = () => {
    tip.hidden = true;
    pressedAt = null;
  };
  canvas.onpointermove = ({ offsetX, offsetY, clientX, clientY }) => {
    const dragging = pressedAt !== null && Math.abs(offsetX - pressedAt) >= 6;
    tip.textContent = dragging ? "Release to zoom" : describe(offsetX, offsetY) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
  };
}

const data = await unpack(byId("data").textContent);
// What each number of a step's `times` means, for one rank.
const uses = [...data.phases, "paused", "communicating", "waiting"];
const busy = (times) => sum(times.slice(0, -2));

// The page's timelines are numbered: the charts' steps, then the traces that only a finding leads to.
const timelineCount = data.steps.length + data.traceTitles.length;
const timelineTitle = (index) => data.traceTitles[index - data.steps.length] ?? `Step ${data.steps[index].number}`;

function traceLink(id) {
  const text = element("code", { textContent: id });
  if (!data.traceUrl) return text;
  const href = data.traceUrl.replaceAll("{trace_id}", encodeURIComponent(id));
  return element("a", { href, target: "_blank" }, text);
}
