// Makes many items one stop of the Tab key. The arrows move among them, and a click, Enter or Space picks one.

// neighbour(i, key) gives the item that an arrow leads to. arrive(i) is told of such a move.
function addKeys(items, { neighbour, pick, arrive = () => {}, first = 0 }) {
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
