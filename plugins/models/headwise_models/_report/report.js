// Makes each report on the page interactive. A user's text only ever goes into textContent, or onto the canvas.
document.querySelectorAll(".headwise:not([data-ready])").forEach((root) => {
  root.dataset.ready = "";
  const one = (selector) => root.querySelector(selector);
  const data = JSON.parse(one("script[type='application/json']").textContent);
  const pieces = [...root.querySelectorAll(".hw-piece")];
  const cells = [...root.querySelectorAll("td[data-head]")];
  const [textLegend, headLegend] = root.querySelectorAll(".hw-legend");
  const canvas = one("canvas");
  const ROW = 16, GUTTER = 22, LABELS = 90; // pixels of the layer map

  // View 0 is the whole; view i is the answer's piece i - 1. A layer alone shows its relevance; with a head, attention.
  const START = { view: 0, layer: null, head: null };
  let state = START;
  let columnWidth = 0;

  const view = () => data.views[state.view];
  const largest = (values) => values.reduce((top, value) => Math.max(top, Math.abs(value)), 0) || 1;
  const signed = (value) => (value < 0 ? "" : "+") + value.toFixed(4);

  function colour(strength) {
    const end = data.colours[strength >= 0 ? 0 : 1];
    return `rgb(${end.map((channel) => Math.round(255 + (channel - 255) * Math.abs(strength)))})`;
  }

  // With "whole words", every piece stands for the sum over its word.
  function grouped(values) {
    if (!one(".hw-words").checked) return values;
    const sums = [];
    data.words.forEach((word, i) => (sums[word] = word in sums ? sums[word] + values[i] : values[i]));
    return data.words.map((word) => sums[word]);
  }

  function textValues() {
    if (state.layer === null) return grouped(view().relevance);
    return grouped(state.head === null ? view().layers[state.layer] : view().attention[state.layer][state.head]);
  }

  function describe(piece, value) {
    return `"${grouped(data.texts)[piece]}"  position ${data.starts[piece]}\n${signed(value)}`;
  }

  function paint(elements, values, legend) {
    const top = largest(values);
    elements.forEach((element, i) => (element.style.background = colour(values[i] / top)));
    const [low, high] = legend.querySelectorAll("output"), end = Number(top.toPrecision(3));
    [low.textContent, high.textContent] = legend.matches(".hw-weights") ? [0, end] : [`-${end}`, `+${end}`];
  }

  // In a long text the evidence may be out of sight, so the strongest pieces are listed, and lead to their places.
  function listStrongest(values) {
    const texts = grouped(data.texts), top = largest(values), byWord = one(".hw-words").checked;
    const places = [...values.keys()].filter((i) => values[i] && !(byWord && data.words[i] === data.words[i - 1]));
    const buttons = places.sort((a, b) => Math.abs(values[b]) - Math.abs(values[a])).slice(0, 6).map((i) => {
      const button = document.createElement("button");
      button.textContent = `${texts[i]}  ${signed(values[i])}`;
      button.style.background = colour(values[i] / top);
      button.addEventListener("click", () => {
        pieces[i].scrollIntoView({ block: "nearest" });
        pieces[i].animate({ outline: ["3px solid black", "3px solid transparent"] }, 1500);
      });
      return button;
    });
    one(".hw-strongest").replaceChildren("Strongest:", ...buttons);
  }

  function drawLayers() {
    const layers = view().layers.map(grouped), count = pieces.length;
    const room = Math.max(canvas.parentElement.clientWidth, 200); // a folded notebook cell has no width
    columnWidth = Math.min(44, (room - GUTTER) / count);
    const labelled = columnWidth >= 11, scale = window.devicePixelRatio;
    const width = GUTTER + columnWidth * count, height = layers.length * ROW + (labelled ? LABELS : 20);
    Object.assign(canvas, { width: width * scale, height: height * scale });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    const pen = canvas.getContext("2d");
    pen.scale(scale, scale);
    Object.assign(pen, { font: "10px system-ui, sans-serif", textAlign: "right", textBaseline: "middle" });
    layers.forEach((row, layer) => {
      const top = largest(row);
      // Where pieces share a pixel, the strongest is drawn last.
      for (const i of [...row.keys()].sort((a, b) => Math.abs(row[a]) - Math.abs(row[b]))) {
        pen.fillStyle = colour(row[i] / top);
        const size = Math.max(columnWidth, 2);
        pen.fillRect(Math.min(GUTTER + i * columnWidth, width - size), layer * ROW, size, ROW - 1);
      }
      pen.fillStyle = "#5c5c5c";
      pen.fillText(layer, GUTTER - 5, (layer + 0.5) * ROW);
    });
    if (state.layer !== null && state.head === null) {
      pen.strokeRect(GUTTER, state.layer * ROW, width - GUTTER - 1, ROW - 1);
    }
    const every = labelled ? 1 : Math.ceil(60 / columnWidth);
    for (let i = 0; i < count; i += every) {
      pen.save();
      pen.translate(GUTTER + (i + 0.5) * columnWidth, layers.length * ROW + 6);
      if (labelled) pen.rotate(-Math.PI / 2);
      else pen.textAlign = "center";
      pen.fillText(labelled ? data.texts[i] : data.starts[i], 0, 0, LABELS - 8);
      pen.restore();
    }
  }

  function show(change) {
    state = { ...state, ...change };
    if (state.head !== null && !view().attention) state = { ...START, view: state.view };
    const { layer, head } = state, chosen = state.view ? data.promptPieces + state.view - 1 : null;
    one(".hw-summary").textContent = view().summary;
    one(".hw-account").textContent = view().account;
    one(".hw-showing").textContent =
      layer === null ? "" : head === null ? `Relevance after layer ${layer}` : `Attention of layer ${layer}, head ${head}`;
    one(".hw-reset").hidden = layer === null && chosen === null;
    one(".hw-tip").hidden = true;
    textLegend.classList.toggle("hw-weights", head !== null);
    listStrongest(textValues());
    paint(pieces, textValues(), textLegend);
    paint(cells, cells.map((cell) => view().heads[cell.dataset.layer][cell.dataset.head]), headLegend);
    pieces.forEach((piece, i) => {
      piece.classList.toggle("hw-chosen", i === chosen);
      piece.classList.toggle("hw-later", i >= view().seen);
    });
    for (const cell of cells) {
      cell.classList.toggle("hw-chosen", +cell.dataset.layer === layer && +cell.dataset.head === head);
      cell.classList.toggle("hw-clickable", Boolean(view().attention?.[cell.dataset.layer]));
    }
    drawLayers();
  }

  function onHover(element, text) {
    const tip = one(".hw-tip");
    element.removeAttribute("title");
    element.addEventListener("mousemove", (event) => {
      tip.textContent = text(event);
      tip.hidden = !tip.textContent;
      const box = root.getBoundingClientRect(); // a notebook's panels move the origin of fixed positions
      tip.style.left = `${Math.min(event.clientX - box.left + 12, box.width - tip.offsetWidth)}px`;
      tip.style.top = `${Math.min(event.clientY - box.top + 18, box.height - tip.offsetHeight)}px`;
    });
    element.addEventListener("mouseleave", () => (tip.hidden = true));
  }

  // The layer and the piece under the pointer, if it is over the layer map.
  function under({ offsetX, offsetY }) {
    const layer = Math.floor(offsetY / ROW), piece = Math.floor((offsetX - GUTTER) / columnWidth);
    return view().layers[layer]?.[piece] === undefined ? null : { layer, piece };
  }

  pieces.forEach((piece, i) => {
    onHover(piece, () => describe(i, textValues()[i]));
    if (piece.getAttribute("role") !== "button") return;
    const own = i - data.promptPieces + 1;
    piece.addEventListener("click", () => show({ view: state.view === own ? 0 : own }));
    piece.addEventListener("keydown", ({ key }) => {
      const next = { Enter: piece, ArrowLeft: pieces[i - 1], ArrowRight: pieces[i + 1] }[key];
      if (key === "Escape") show(START);
      if (next?.getAttribute("role") !== "button") return;
      next.focus();
      next.click();
    });
  });
  for (const cell of cells) {
    const layer = +cell.dataset.layer, head = +cell.dataset.head;
    onHover(cell, () => `layer ${layer}, head ${head}\n${signed(view().heads[layer][head])}`);
    cell.addEventListener("click", () => {
      if (cell.matches(".hw-chosen")) show({ layer: null, head: null });
      else if (cell.matches(".hw-clickable")) show({ layer, head });
    });
  }
  onHover(canvas, (event) => {
    const at = under(event);
    return at ? `layer ${at.layer}  ${describe(at.piece, grouped(view().layers[at.layer])[at.piece])}` : "";
  });
  canvas.addEventListener("click", (event) => {
    const at = under(event);
    if (at) show({ layer: at.layer === state.layer && state.head === null ? null : at.layer, head: null });
  });
  one(".hw-words").addEventListener("change", () => show({}));
  one(".hw-reset").addEventListener("click", () => show(START));

  one(".hw-layers").hidden = false;
  new ResizeObserver(() => requestAnimationFrame(drawLayers)).observe(root);
  show(START);
  if (data.views.length > 1) one(".hw-text").scrollTop = one(".hw-text").scrollHeight; // the answer is at the end
});
