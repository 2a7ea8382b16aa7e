// Makes many items one stop of the Tab key. The arrows move among them, and a click, Enter or Space picks one.

// neighbour(i, key) gives the item that an arrow leads to. arrive(i) is told of such a move.
function addKeys(items, { neighbour = (i, key) => i + stepOf(key), pick = () => {}, arrive = () => {}, first = 0 } = {}) {
  let current = first;
  items.forEach((item, i) => {
    item.tabIndex = i === current ? 0 : -1;
    item.addEventListener("click", () => pick(i));
    item.addEventListener("focus", () => {
      items[current].tabIndex = -1;
      items[(current = i)].tabIndex = 0;
    });
    item.addEventListener("keydown", (event) => {
      const { key } = event, picks = key === "Enter" || key === " ";
      if (event.altKey || event.ctrlKey || event.metaKey || !(picks || /^(Arrow|Home|End)/.test(key))) return;
      event.preventDefault();
      event.stopPropagation();
      if (picks) return pick(i);
      const next = { Home: 0, End: items.length - 1 }[key] ?? neighbour(i, key);
      if (!items[next]) return;
      arrive(next);
      items[next].focus();
    });
  });
}

const stepOf = (key) => (key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1);

// The neighbours of items that lie in rows: the next one in the row, or the nearest of the next row.
const inRows = (items) => (i, key) => {
  const places = items.map((item) => item.getBoundingClientRect()), step = stepOf(key);
  const across = (j) => places[j].x - places[i].x, down = (j) => Math.round((places[j].y - places[i].y) / 6);
  const isAhead = /Left|Right/.test(key) ? (j) => !down(j) && across(j) * step > 0 : (j) => down(j) * step > 0;
  const far = (j) => 1e5 * Math.abs(down(j)) + Math.abs(across(j));
  return [...places.keys()].filter(isAhead).sort((a, b) => far(a) - far(b))[0];
};
