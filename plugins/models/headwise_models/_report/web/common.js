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

function setLegend(legend, top) {
  const [low, high] = legend.querySelectorAll("output"), end = Number(top.toPrecision(3));
  [low.textContent, high.textContent] = legend.matches(".hw-weights") ? [0, end] : [`-${end}`, `+${end}`];
}
