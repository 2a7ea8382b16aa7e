// A circuit's page. Picking a box singles out its edges, and for a head shows where it looks.
startEach("circuit", (root, data) => {
  const all = (selector) => [...root.querySelectorAll(selector)];
  const [boxes, links, pieces, rows] = [".hw-box", ".hw-link", ".hw-piece", ".hw-list tr"].map(all);
  const heading = root.querySelector(".hw-looking h3"), plainHeading = heading?.textContent;
  const shown = Object.values(data.attention)[0]?.length ?? 0; // only the last tokens of a long prompt have weights
  const firstAsking = pieces.length - shown;
  let picked = null, asking = pieces.length - 1;

  const weights = () => (Object.hasOwn(data.attention, picked) ? data.attention[picked][asking - firstAsking] : null);
  const touches = ({ dataset }) => picked === null || dataset.name.replace(/<.>$/, "").split("->").includes(picked);

  function draw() {
    const seen = weights();
    boxes.forEach((box) => box.setAttribute("aria-pressed", box.dataset.name === picked));
    links.forEach((link) => link.classList.toggle("hw-aside", !touches(link)));
    rows.forEach((row) => (row.hidden = links.length > 0 && !touches(row)));
    pieces.forEach((piece, i) => {
      piece.style.backgroundColor = seen ? tint(data, seen[i]) : "";
      piece.classList.toggle("hw-asking", Boolean(seen) && i === asking);
    });
    if (!seen) return heading?.replaceChildren(plainHeading);
    const [best] = strongestFirst(seen.keys(), seen), word = (i) => isolated(`“${pieces[i].textContent.trim()}”`);
    heading.replaceChildren(`From `, word(asking), `, ${picked} looks at `, word(best), ` (${share(seen[best])})`);
  }

  const share = (weight) => `${(100 * weight).toFixed(0)}%`;

  // Up and down go to the nearest box of the next row.
  function neighbour(i, key) {
    if (key === "ArrowLeft" || key === "ArrowRight") return i + stepOf(key);
    const places = boxes.map((box) => box.getBBox()), { x, y } = places[i];
    const far = (j) => 1000 * Math.abs(places[j].y - y) + Math.abs(places[j].x - x);
    return [...places.keys()].filter((j) => (places[j].y - y) * stepOf(key) > 5).sort((a, b) => far(a) - far(b))[0];
  }

  function pick(name) {
    picked = name === picked ? null : name;
    draw();
  }

  function ask(i) {
    asking = firstAsking + i;
    draw();
  }

  addKeys(boxes, { neighbour, pick: (i) => pick(boxes[i].dataset.name) });
  addKeys(pieces.slice(firstAsking), { neighbour: (i, key) => i + stepOf(key), pick: ask, arrive: ask, first: shown - 1 });
  addKeys(all("circle"), { neighbour: (i, key) => i + stepOf(key), pick() {} });
  root.addEventListener("keydown", (event) => event.key === "Escape" && pick(null));
  addTips(root, root, (target) => {
    const part = target.closest("svg [data-score]"), place = pieces.indexOf(target), seen = weights();
    if (part) return [`${part.dataset.name}\n${signed(Number(part.dataset.score))}`];
    if (target.matches("circle")) return [target.getAttribute("aria-label")];
    return seen && place >= 0 ? [`position ${place}\n${share(seen[place])}`] : null;
  });
});
