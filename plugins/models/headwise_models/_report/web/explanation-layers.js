// The map of layers and tokens. Each row is a button around a canvas that is one pixel high.
function layersPanel(page) {
  const { root, data } = page, one = (selector) => root.querySelector(selector);
  const MOST_COLUMNS = 200, MOST_LABELS = 60, POSITIONS = 8;
  const rows = data.views[0].layers.map((_, layer) =>
    element("button", { type: "button", ariaLabel: `layer ${layer}` }, element("span", {}, layer), element("canvas")),
  );
  const isChosen = (layer) => layer === page.state.layer && page.state.head === null;
  let layers = [], columns = [], texts = [];

  // Where pieces must share a column, it shows the strongest.
  const pieceAt = (layer, column) => strongestFirst(columns[column], layers[layer])[0];

  function drawLabels(units) {
    const upright = units.length <= MOST_LABELS;
    const spaced = Array.from({ length: POSITIONS }, (_, k) => units[Math.floor((k * units.length) / POSITIONS)]);
    const labels = upright ? units.map((i) => texts[i].trim()) : spaced.map((i) => data.starts[i]);
    one(".hw-labels").classList.toggle("hw-upright", upright);
    one(".hw-labels").replaceChildren(...labels.map(isolated));
  }

  function draw() {
    const units = page.units(), count = Math.min(units.length, MOST_COLUMNS);
    [layers, texts] = [page.view().layers.map(page.grouped), page.grouped(data.texts)];
    columns = Array.from({ length: count }, () => []);
    units.forEach((i, k) => columns[Math.floor((k * count) / units.length)].push(i));
    // Late layers put the whole score on one token, so the middle row's scale serves for all.
    const scaling = page.scaling(), tops = layers.map((row) => largest(scaling.map((i) => row[i]))).filter(Boolean);
    const top = tops.sort((a, b) => a - b)[tops.length >> 1] ?? (largest(layers.flat()) || 1);
    rows.forEach((row, layer) => {
      const pen = Object.assign(row.lastChild, { width: count, height: 1 }).getContext("2d");
      columns.forEach((_, column) => {
        pen.fillStyle = tint(data, layers[layer][pieceAt(layer, column)] / top);
        pen.fillRect(column, 0, 1, 1);
      });
      row.classList.toggle("hw-chosen", isChosen(layer));
      row.ariaPressed = isChosen(layer);
    });
    drawLabels(units);
    setLegend(one(".hw-map .hw-legend"), top);
  }

  one(".hw-rows").append(...rows);
  one(".hw-map").hidden = false;
  addTips(root, one(".hw-rows"), (target, { offsetX }) => {
    const layer = rows.indexOf(target.parentElement), column = Math.floor((offsetX / target.clientWidth) * columns.length);
    if (!target.matches("canvas") || !columns[column]) return null;
    const i = pieceAt(layer, column);
    return [`layer ${layer}  “`, isolated(texts[i]), `”  position ${data.starts[i]}\n${signed(layers[layer][i])}`];
  });
  addKeys(rows, {
    neighbour: (layer, key) => layer + stepOf(key),
    pick: (layer) => page.pick({ layer: isChosen(layer) ? null : layer, head: null }),
  });
  return { draw };
}
