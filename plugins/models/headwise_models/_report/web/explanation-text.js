// The coloured text, its legend, and the list of its strongest pieces.
function textPanel(page) {
  const { root, data } = page, one = (selector) => root.querySelector(selector);
  const pieces = [...root.querySelectorAll(".hw-piece")], box = one(".hw-text"), legend = one(".hw-reading .hw-legend");
  const outcome = one(".hw-outcome");
  const canPick = (i) => data.views.length > 1 && data.origins[i] === "answer";
  const LISTED = 6;
  let values = [], texts = [];

  function shownValues() {
    const { layer, head } = page.state, view = page.view();
    if (layer === null) return view.relevance;
    return head === null ? view.layers[layer] : (view.attention?.[layer]?.[head] ?? view.relevance);
  }

  // In a long text the evidence may be out of sight, so the strongest pieces are listed, and lead to their places.
  function strongest(title, origin, top) {
    const view = page.view(), before = page.state.picked === null ? pieces.length : view.start;
    const places = page.units().filter((i) => i < before && values[i] && data.origins[i] === origin);
    const buttons = strongestFirst(places, values).slice(0, origin === "prompt" ? LISTED : LISTED / 2).map((i) => {
      const button = element("button", { type: "button" }, isolated(texts[i].trim() || texts[i]), ` ${signed(values[i])}`);
      button.style.backgroundColor = tint(data, values[i] / top);
      button.addEventListener("click", () => pieces[i].focus({ focusVisible: true }));
      return button;
    });
    return element("div", { className: buttons.length ? "" : "hw-unseen" }, title, ...buttons);
  }

  function draw() {
    const view = page.view(), { layer, head, picked } = page.state;
    [values, texts] = [page.grouped(shownValues()), page.grouped(data.texts)];
    const top = page.scale(values);
    pieces.forEach((piece, i) => {
      const chosen = picked !== null && view.start <= i && i < view.end;
      piece.style.backgroundColor = tint(data, values[i] / top);
      piece.classList.toggle("hw-over", isBeyond(values[i], top));
      piece.classList.toggle("hw-chosen", chosen);
      piece.classList.toggle("hw-later", i >= view.seen);
      if (canPick(i)) Object.assign(piece, { role: "button", ariaPressed: chosen });
    });
    legend.classList.toggle("hw-weights", head !== null && Boolean(view.attention?.[layer]));
    setLegend(legend, top, largest(values));
    const origins = ["prompt", "answer"].filter((origin) => data.origins.includes(origin));
    const title = (origin) => (origins.includes("answer") ? `In the ${origin}:` : "Strongest:");
    one(".hw-strongest").replaceChildren(...origins.map((origin) => strongest(title(origin), origin, top)));
  }

  // Scrolls the strongest piece into sight. A prompt that must be scrolled hands what follows it to a box of its own.
  function reveal() {
    if (box.scrollHeight > box.clientHeight && box.contains(outcome)) box.after(element("div", { className: "hw-text" }, outcome));
    const [first] = strongestFirst(page.scaling().filter((i) => box.contains(pieces[i])), values);
    scrollWithin(box, pieces[first ?? 0]);
  }

  const describe = (target) => {
    const i = pieces.indexOf(target);
    return i < 0 ? null : ["“", isolated(texts[i]), `”  position ${page.position(i)}\n${signed(values[i])}`];
  };
  for (const area of [box, outcome]) addTips(root, area, describe);
  addKeys(pieces, {
    first: Math.max(0, data.origins.indexOf(data.views.length > 1 ? "answer" : "prompt")),
    neighbour(i, key) {
      const units = page.units();
      return units[units.findLastIndex((start) => start <= i) + stepOf(key)];
    },
    pick: (i) => canPick(i) && page.show({ picked: pieces[i].matches(".hw-chosen") ? null : i }),
    arrive: (i) => canPick(i) && page.state.picked !== null && page.show({ picked: i }),
  });
  return { draw, reveal, focus: () => one(".hw-piece[tabindex='0']").focus() };
}
