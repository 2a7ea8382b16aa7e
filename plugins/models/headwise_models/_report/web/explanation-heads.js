// The table of heads, in which the strongest bear their rank.
function headsPanel(page) {
  const { root, data } = page, cells = [...root.querySelectorAll("td[data-row]")];
  const places = cells.map((cell) => ({ layer: +cell.dataset.row, head: +cell.dataset.column }));
  const isChosen = (i) => places[i].layer === page.state.layer && places[i].head === page.state.head;
  const name = (i) => `layer ${places[i].layer}, head ${places[i].head}`;
  let values = [], ranks = [];

  function draw() {
    values = places.map(({ layer, head }) => page.view().heads[layer][head]);
    strongestFirst(values.keys(), values).forEach((i, rank) => (ranks[i] = rank + 1));
    const top = largest(values) || 1;
    cells.forEach((cell, i) => {
      cell.style.backgroundColor = tint(data, values[i] / top);
      cell.classList.toggle("hw-chosen", isChosen(i));
      cell.textContent = values[i] && ranks[i] <= data.namedHeads ? ranks[i] : "";
      Object.assign(cell, { ariaLabel: `${name(i)}: ${signed(values[i])}`, ariaSelected: isChosen(i) });
    });
    setLegend(root.querySelector(".hw-side .hw-legend"), top);
  }

  // What the text shows of the chosen head.
  function caption() {
    const i = places.findIndex((_, i) => isChosen(i)), { attention, end, start } = page.view();
    const standing = `${name(i)} (${signed(values[i])}, rank ${ranks[i]})`;
    if (attention?.[places[i].layer]) return `Attention of ${standing}${end - start > 1 ? ", averaged" : ""}`;
    return `No attention weights for ${standing}`;
  }

  addTips(root, root.querySelector(".hw-heads"), (target) => {
    const i = cells.indexOf(target);
    return i < 0 ? null : [`${name(i)}\n${signed(values[i])}`];
  });
  addKeys(cells, {
    neighbour: inRows(cells),
    pick: (i) => page.pick(isChosen(i) ? { layer: null, head: null } : places[i]),
  });
  return { draw, caption };
}
