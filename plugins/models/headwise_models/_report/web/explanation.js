// The state of an explanation's page, from which its panels are drawn.
startEach("explanation", (root, data) => {
  const one = (selector) => root.querySelector(selector), all = [...data.texts.keys()];
  const [wholeWords, reset, top] = [one(".hw-words"), one(".hw-reset"), one(".hw-top")];
  // `picked` is a piece of the answer. A layer alone shows its relevance, and with a head, that head's attention.
  const START = { picked: null, layer: null, head: null };

  // A unit is a piece, or with "whole words" a word. It goes by the number of its first piece.
  const firstOfWord = [];
  all.forEach((i) => (firstOfWord[data.words[i]] ??= i));
  const unitOf = (i) => (wholeWords.checked ? firstOfWord[data.words[i]] : i);

  const page = {
    root,
    data,
    state: START,
    units: () => (wholeWords.checked ? firstOfWord : all),
    position: (i) => data.starts[unitOf(i)],

    view() {
      if (page.state.picked === null) return data.views[0];
      const start = unitOf(page.state.picked), end = all.findLastIndex((i) => unitOf(i) === start) + 1;
      return data.views.findLast((view) => view.start === start && view.end === end);
    },

    // Gives each piece the sum over its unit, of numbers or of texts.
    grouped(values) {
      const sums = [];
      all.forEach((i) => (sums[unitOf(i)] = unitOf(i) === i ? values[i] : sums[unitOf(i)] + values[i]));
      return all.map((i) => sums[unitOf(i)]);
    },

    // The units that set a colour scale, as in Report.scale.
    scaling() {
      const { start } = page.view();
      return page.units().filter((i) => 0 < i && i < start && data.origins[i] !== "template");
    },
    scale: (values) => largest(page.scaling().map((i) => values[i])) || largest(values) || 1,

    show(change) {
      const { picked, layer, head } = (page.state = { ...page.state, ...change });
      const { lines } = page.view(), atStart = picked === null && layer === null;
      if (atStart && document.activeElement.closest(".hw-reset, .hw-strongest")) text.focus(); // they are about to go
      top.style.minHeight = `${top.offsetHeight}px`; // so that the text stays under the pointer
      root.querySelectorAll("[data-line]").forEach((line) => (line.textContent = lines[line.dataset.line]));
      for (const panel of [text, heads, layers]) panel?.draw();
      one(".hw-showing").textContent =
        layer === null ? "" : head === null ? `Relevance after layer ${layer}` : heads.caption();
      reset.hidden = atStart;
      one(".hw-tip").hidden = true;
    },

    pick(change) {
      page.show(change);
      if (change.layer !== null) text.reveal();
    },
  };
  const text = textPanel(page), hasLayers = data.views[0].layers.length > 0;
  const [heads, layers] = hasLayers ? [headsPanel(page), layersPanel(page)] : [];

  wholeWords.addEventListener("change", () => page.show({}));
  reset.addEventListener("click", () => page.show(START));
  (root.closest(".hw-alone") ?? root).addEventListener("keydown", ({ key }) => key === "Escape" && page.show(START));
  addEventListener("pageshow", () => page.show({})); // Back may restore the checkbox with no event of its own
  wholeWords.parentElement.hidden = one(".hw-keys").hidden = false;
  page.show(START);
});
