// The map of layers. Each is a button around a canvas: a row over the tokens, or for an image a tile over its patches.
function layersPanel(page) {
  const { root, data } = page, one = (selector) => root.querySelector(selector), labels = one(".hw-labels");
  const MOST_COLUMNS = 200, UPRIGHT_LABEL = 12, POSITION_LABEL = 60; // the last two are widths
  const rows = (labels ? data.views[0].layers : data.imageLayers).map((_, layer) =>
    element("button", { type: "button", ariaLabel: `layer ${layer}` }, element("span", {}, layer), element("canvas")),
  );
  const isChosen = (layer) => layer === page.state.layer && page.state.head === null;
  let layers = [], columns = [], texts = [];

  // Where pieces must share a column, it shows the strongest.
  const pieceAt = (layer, column) => strongestFirst(columns[column], layers[layer])[0];

  // The texts if there is room for all, or else some positions.
  function drawLabels() {
    const units = page.units(), width = labels.clientWidth, upright = units.length * UPRIGHT_LABEL <= width;
    const length = Math.min(units.length, Math.floor(width / POSITION_LABEL)), names = page.grouped(data.texts);
    const spaced = Array.from({ length }, (_, k) => units[Math.floor((k * units.length) / length)]);
    labels.classList.toggle("hw-upright", upright);
    labels.replaceChildren(...(upright ? units.map((i) => names[i].trim()) : spaced.map((i) => data.starts[i])).map(isolated));
  }

  function drawTokens() {
    const units = page.units(), count = Math.min(units.length, MOST_COLUMNS);
    [layers, texts] = [page.view().layers.map(page.grouped), page.grouped(data.texts)];
    columns = Array.from({ length: count }, () => []);
    units.forEach((i, k) => columns[Math.floor((k * count) / units.length)].push(i));
    // As in Report.layer_scale.
    const scaling = page.scaling(), tops = layers.map((row) => largest(scaling.map((i) => row[i]))).filter(Boolean);
    const peak = largest(layers.flat()), top = tops.sort((a, b) => a - b)[tops.length >> 1] ?? (peak || 1);
    rows.forEach((row, layer) => {
      paintCells(data, row.lastChild, [columns.map((_, column) => layers[layer][pieceAt(layer, column)])], top, peak);
    });
    drawLabels();
    setLegend(one(".hw-map .hw-legend"), top, peak);
  }

  function draw() {
    if (labels) drawTokens();
    data.imageLayers.forEach(([map], layer) => paintCells(data, rows[layer].lastChild, map.rows, map.top));
    rows.forEach((row, layer) => row.classList.toggle("hw-chosen", (row.ariaPressed = isChosen(layer))));
  }

  one(".hw-rows").append(...rows);
  one(".hw-map").hidden = false;
  if (labels) onWidth(labels, drawLabels);
  addTips(root, one(".hw-rows"), (target, { offsetX }) => {
    const layer = rows.indexOf(target.parentElement), column = Math.floor((offsetX / target.clientWidth) * columns.length);
    if (!target.matches("canvas") || !columns[column]) return null;
    const i = pieceAt(layer, column);
    return [`layer ${layer}  “`, isolated(texts[i]), `”  position ${data.starts[i]}\n${signed(layers[layer][i])}`];
  });
  addKeys(rows, { pick: (layer) => page.pick({ layer: isChosen(layer) ? null : layer, head: null }) });
  return { draw };
}
