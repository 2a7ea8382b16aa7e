// A circuit's page. Picking a box singles out its edges and scores, and for a head shows where it looks.
startEach("circuit", (root, data) => {
  const one = (selector) => root.querySelector(selector), all = (selector) => [...root.querySelectorAll(selector)];
  const [boxes, links, pieces, rows] = [".hw-box", ".hw-link", ".hw-piece", ".hw-list tr"].map(all);
  const heading = one(".hw-looking h3"), plainHeading = heading?.textContent, panel = one(".hw-picked");
  const shown = Object.values(data.attention)[0]?.length ?? 0; // only the last tokens of a long prompt have weights
  const firstQuery = pieces.length - shown, NARROW = 480;
  let picked = null, query = pieces.length - 1;

  const weights = () => data.attention[picked?.dataset.name]?.[query - firstQuery];
  const touches = ({ dataset }) => !picked || dataset.name.replace(/<.>$/, "").split("->").includes(picked.dataset.name);
  const named = ({ dataset }) => (dataset.meaning ? `${dataset.name} (${dataset.meaning})` : dataset.name);
  const share = (weight) => `${(100 * weight).toFixed(0)}%`;

  // The diagram has fewer columns where all would be too small to read.
  function layOut(width) {
    const layout = width < NARROW ? data.narrow : data.wide;
    one(".hw-diagram").setAttribute("viewBox", layout.viewBox);
    one(".hw-links").style.clipPath = layout.clip;
    boxes.forEach((box) => box.setAttribute("transform", layout.boxes[box.dataset.name]));
    links.forEach((link) => link.setAttribute("d", layout.links[link.dataset.name]));
  }

  function drawAttention() {
    const seen = weights();
    pieces.forEach((piece, i) => {
      piece.style.backgroundColor = seen ? tint(data, seen[i]) : "";
      piece.classList.toggle("hw-query", Boolean(seen) && i === query);
    });
    if (!seen) return heading?.replaceChildren(plainHeading);
    const [best] = strongestFirst(seen.keys(), seen), word = (i) => isolated(`“${pieces[i].textContent.trim()}”`);
    heading.replaceChildren(`From `, word(query), `, ${picked.dataset.name} looks at `, word(best), ` (${share(seen[best])})`);
    return pieces[best];
  }

  function pick(box) {
    picked = box === picked ? null : box;
    boxes.forEach((each) => each.setAttribute("aria-pressed", each === picked));
    links.forEach((link) => link.classList.toggle("hw-aside", !touches(link)));
    rows.forEach((row) => (row.hidden = !touches(row)));
    const count = `${rows.filter(touches).length} of ${rows.length}`;
    one(".hw-scores h3").textContent = picked ? `Scores of ${named(picked)} only: ${count}` : "Scores";
    one(".hw-reset").hidden = !picked;
    panel.classList.toggle("hw-open", Boolean(picked));
    one(".hw-list").scrollTop = 0;
    const best = drawAttention();
    if (best) scrollWithin(best.parentElement, best);
    root.style.setProperty("--picked", `${panel.offsetHeight}px`);
    picked?.scrollIntoView({ block: "nearest" });
    if (picked && one(".hw-list").getBoundingClientRect().top > innerHeight - 60) one(".hw-list").scrollIntoView({ block: "nearest" });
  }

  function lookFrom(i) {
    query = firstQuery + i;
    drawAttention();
  }

  onWidth(one(".hw-drawing"), layOut);
  addKeys(boxes, { neighbour: inRows(boxes), pick: (i) => pick(boxes[i]) });
  addKeys(pieces.slice(firstQuery), { pick: lookFrom, arrive: lookFrom, first: shown - 1 });
  addKeys(all("circle"));
  one(".hw-reset").addEventListener("click", () => (picked.focus(), pick(null)));
  root.addEventListener("keydown", (event) => event.key === "Escape" && pick(null));
  addTips(root, root, (target) => {
    const part = target.closest("svg [data-name]"), place = pieces.indexOf(target), seen = weights();
    if (part) return [named(part), part.dataset.score ? `\n${signed(Number(part.dataset.score))}` : ""];
    if (target.matches("circle")) return [target.getAttribute("aria-label")];
    return seen && place >= 0 ? [`position ${place}\n${share(seen[place])}`] : null;
  });
});
