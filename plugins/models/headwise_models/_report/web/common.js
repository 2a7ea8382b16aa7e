// What every page needs. A user's text only ever becomes a text node.

// Calls start(root, data) for each page of this kind that has not been started.
function startEach(kind, start) {
  for (const root of document.querySelectorAll(`.hw-${kind}:not([data-ready])`)) {
    root.dataset.ready = "";
    start(root, JSON.parse(root.querySelector("script[type='application/json']").textContent));
  }
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A user's text among ours, which it cannot reorder.
const isolated = (text) => element("bdi", {}, text);
const signed = (value) => (value < 0 ? "" : "+") + value.toFixed(4);
const largest = (values) => values.reduce((top, value) => Math.max(top, Math.abs(value)), 0);
const strongestFirst = (places, values) => [...places].sort((a, b) => Math.abs(values[b]) - Math.abs(values[a]));

function tint({ colours, opacity }, strength) {
  return `rgba(${colours[strength >= 0 ? 0 : 1]},${opacity * Math.min(Math.abs(strength), 1)})`;
}

// Draws rows of values as cells. One beyond `top` gets a bar, which is tallest for the largest.
function paintCells(data, canvas, rows, top, peak = largest(rows.flat())) {
  const TALL = 12, size = { width: rows[0]?.length ?? 0, height: TALL * rows.length };
  const pen = Object.assign(canvas, size).getContext("2d"), ink = getComputedStyle(canvas).color;
  rows.forEach((row, y) => row.forEach((value, x) => {
    pen.fillStyle = tint(data, value / top);
    pen.fillRect(x, TALL * y, 1, TALL);
    if (!isBeyond(value, top)) return;
    pen.fillStyle = ink;
    pen.fillRect(x, TALL * (y + 1), 1, -2 - Math.round((7 * (Math.abs(value) - top)) / Math.max(peak - top, top)));
  }));
}

const isBeyond = (value, top) => Math.abs(value) > 1.001 * top; // values are rounded
const brief = (value) => (value < 0.01 || value >= 1e5 ? value.toExponential(1) : `${Number(value.toPrecision(3))}`);

// `peak` is the largest value, which may lie beyond the scale's end, `top`.
function setLegend(legend, top, peak = top) {
  const [low, high] = legend.querySelectorAll("output"), beyond = legend.querySelector(".hw-beyond"), end = brief(top);
  [low.textContent, high.textContent] = legend.matches(".hw-weights") ? [0, end] : [`-${end}`, `+${end}`];
  beyond?.classList.toggle("hw-unseen", !isBeyond(peak, top));
  beyond?.lastChild.replaceChildren(brief(peak));
}

// Calls back now, and whenever the width of `node` has changed.
function onWidth(node, callback) {
  let width = node.clientWidth;
  new ResizeObserver(() => width !== node.clientWidth && requestAnimationFrame(() => callback((width = node.clientWidth)))).observe(node);
  callback(width);
}

// Brings `node` to the middle of a box that scrolls, unless it is in sight there. The page itself stays.
function scrollWithin(box, node) {
  const place = node.getBoundingClientRect(), frame = box.getBoundingClientRect();
  if (place.top < frame.top || place.bottom > frame.bottom) box.scrollTop += place.top - frame.top - (frame.height - place.height) / 2;
}
