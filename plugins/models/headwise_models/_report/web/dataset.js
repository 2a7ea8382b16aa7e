// The rows of a dataset: filtered, ordered, and drawn a few at a time.
startEach("dataset", (root, data) => {
  const one = (selector) => root.querySelector(selector), AT_ONCE = 50;
  const [wrong, order, find, list, more] = ["wrong", "order", "find", "list", "more"].map((name) => one(`.hw-${name}`));
  const ORIGINS = { p: "prompt", t: "template", a: "answer" };
  let pressed = null, chosen = [];

  function textOf(row) {
    const box = element("div", { className: "hw-text" });
    row.texts.forEach((text, i) => {
      const className = `hw-piece hw-${ORIGINS[row.origins[i]]}${row.marked.includes(i) ? " hw-at" : ""}`;
      const piece = element("span", { className, title: signed(row.relevance[i]) }, text);
      piece.style.backgroundColor = tint(data, row.relevance[i] / row.top);
      if (i === row.second) box.append(element("br"));
      box.append(row.origins[i] === "t" ? element("bdi", { dir: "ltr" }, piece) : piece);
    });
    return box;
  }

  function card(row) {
    const label = row.label === undefined ? [] : row.right ? [" Right."] : [" Wrong: its label is “", isolated(row.label), "”."];
    const lines = [...row.more.filter(Boolean).map((line) => [line]), ...row.fields.map(([name, text]) => [isolated(name), ": ", isolated(text)])];
    const details = element("details", {}, element("summary", {}, `Row ${row.row}. ${row.lead}`, element("b", {}, ...label)));
    details.append(...lines.map((line) => element("p", { className: "hw-note" }, ...line)));
    return element("article", { className: row.right === false ? "hw-mistake" : "" }, details, textOf(row));
  }

  // A button's filter names values that a row must have, or have among its words.
  function fits(row) {
    const wanted = Object.entries(pressed ? JSON.parse(pressed.dataset.filter) : {});
    if (!wanted.every(([key, value]) => [row[key]].flat().includes(value)) || (wrong.checked && row.right !== false)) return false;
    return !find.value || row.texts.join("").toLowerCase().includes(find.value.toLowerCase());
  }

  function addRows() {
    const cards = chosen.slice(list.children.length, list.children.length + AT_ONCE).map(card);
    list.append(...cards);
    more.hidden = list.children.length === chosen.length;
    return cards;
  }

  function draw() {
    chosen = data.rows.filter(fits).sort((a, b) => order.value * ((a.sureness ?? 0) - (b.sureness ?? 0)));
    const why = pressed ? [": ", isolated(pressed.firstChild.textContent.trim())] : [];
    one(".hw-showing").replaceChildren(`${chosen.length} of ${data.rows.length} rows`, ...why);
    one(".hw-reset").hidden = !(pressed || wrong.checked || find.value);
    list.replaceChildren();
    addRows();
  }

  function choose(button) {
    [pressed, wrong.checked, find.value] = [button, false, ""];
    draw();
    one(".hw-showing").focus({ preventScroll: true });
    one(".hw-bar").scrollIntoView();
  }

  for (const button of root.querySelectorAll("[data-filter]")) button.addEventListener("click", () => choose(button));
  for (const control of [wrong, order, find]) control.addEventListener("input", draw);
  one(".hw-reset").addEventListener("click", () => choose(null));
  more.addEventListener("click", () => addRows()[0].querySelector("summary").focus());
  addEventListener("pageshow", draw); // Back may restore the controls with no event of their own
  wrong.checked = !wrong.parentElement.hidden;
  draw();
});
