// The state of an explanation's page, from which its panels are drawn.
startEach("explanation", (root, data) => {
  const one = (selector) => root.querySelector(selector), all = [...data.texts.keys()];
  const [wholeWords, reset, reading, showing] = ["words", "reset", "reading", "showing"].map((name) => one(`.hw-${name}`));
  const HINT = "Click an underlined part of the answer to see its own evidence.";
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
      const { picked, layer } = (page.state = { ...page.state, ...change }), atStart = picked === null && layer === null;
      if (atStart && document.activeElement.closest(".hw-reset, .hw-strongest")) text?.focus(); // they are about to go
      fill(root, linesOf(page.view(), wholeWords?.checked));
      for (const panel of [text, media, heads, layers]) panel?.draw();
      showing.textContent = caption();
      reset?.classList.toggle("hw-unseen", atStart);
      one(".hw-tip").hidden = true;
    },

    // The page moves only if nothing of the result could be seen.
    pick(change) {
      page.show(change);
      if (change.head !== null && page.view().attention) text.reveal();
      const { top, bottom } = one(".hw-reading :is(.hw-text, .hw-media)").getBoundingClientRect();
      if (change.layer !== null && (bottom < 40 || top > innerHeight)) reading.scrollIntoView({ block: "nearest" });
    },
  };

  function caption() {
    const { picked, layer, head } = page.state;
    if (layer !== null) return head === null ? `Relevance after layer ${layer}` : heads.caption();
    return data.views.length > 1 && picked === null ? HINT : "";
  }

  const linesOf = (view, inWords) => ({ ...view.lines, ...(inWords && view.wordLines) });
  const fill = (node, lines) => node.querySelectorAll("[data-line]").forEach((line) => (line.textContent = lines[line.dataset.line]));

  // Under each part whose words change lie unseen copies with all that it can say. So it keeps one height at any width.
  function reserveRoom() {
    const variants = data.views.flatMap((view) => [linesOf(view, false), linesOf(view, true)]);
    for (const part of root.querySelectorAll(".hw-steady > div")) {
      const copies = new Map();
      for (const lines of variants) {
        const copy = Object.assign(part.cloneNode(true), { className: "hw-unseen" });
        fill(copy, lines);
        copy.querySelectorAll("[data-line]").forEach((line) => delete line.dataset.line);
        copies.set(copy.textContent, copy);
      }
      if (copies.size > 1) part.after(...copies.values());
    }
    const longest = "No attention weights for layer 000, head 000 (+000.0000, rank 0000)";
    showing.after(...[longest, HINT].map((words) => element("p", { className: "hw-unseen" }, words)));
  }

  const text = all.length ? textPanel(page) : null, media = mediaPanel(page);
  const heads = one(".hw-heads") && headsPanel(page), layers = one(".hw-map") && layersPanel(page);

  wholeWords?.addEventListener("change", () => page.show({}));
  reset?.addEventListener("click", () => page.show(START));
  (root.closest(".hw-alone") ?? root).addEventListener("keydown", ({ key }) => key === "Escape" && page.show(START));
  addEventListener("pageshow", () => page.show({})); // Back may restore the checkbox with no event of its own
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => page.show({})); // for the canvases
  for (const control of root.querySelectorAll(".hw-bar label, .hw-keys")) control.hidden = false;
  reserveRoom();
  page.show(START);
  onWidth(root, () => {
    if (page.state.picked === null) text?.reveal();
    root.style.setProperty("--reading", `${reading.offsetHeight}px`);
  });
});
