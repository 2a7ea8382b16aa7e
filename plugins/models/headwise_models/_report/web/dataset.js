// The rows of a dataset: filtered, ordered, and drawn a few at a time.
startEach("dataset", (root, data) => {
  const one = (selector) => root.querySelector(selector), AT_ONCE = 50;
  const [wrong, order, find, list, more] = ["wrong", "order", "find", "list", "more"].map((name) => one(`.hw-${name}`));
  const ORIGINS = { p: "prompt", t: "template", a: "answer" };
  const filters = [...root.querySelectorAll("[data-filter]")];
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

  // What Find looks through: the user's own text, the label, the prediction and any columns. Case and spacing do not count.
  const folded = (text) => text.normalize("NFKC").toLowerCase().replace(/\s+/g, " ").trim();
  const searched = new Map(data.rows.map((row) => {
    const text = row.texts.map((piece, i) => (row.origins[i] === "t" ? " " : i === row.second ? ` ${piece}` : piece)).join("");
    return [row, [text, row.label ?? "", row.prediction ?? "", ...row.fields.map(([, value]) => value)].map(folded).join("\n")];
  }));

  // A button's filter names values that a row must have, or have among its words.
  function fits(row) {
    const wanted = Object.entries(pressed ? JSON.parse(pressed.dataset.filter) : {});
    if (!wanted.every(([key, value]) => [row[key]].flat().includes(value)) || (wrong.checked && row.right !== false)) return false;
    return searched.get(row).includes(folded(find.value));
  }

  function addRows(count = AT_ONCE) {
    const cards = chosen.slice(list.children.length, list.children.length + count).map(card);
    list.append(...cards);
    more.hidden = list.children.length === chosen.length;
    return cards;
  }

  function draw(count) {
    chosen = data.rows.filter(fits).sort((a, b) => order.value * ((a.confidence ?? 0) - (b.confidence ?? 0)));
    const among = data.shown < data.explained ? `the ${data.shown} rows in this page` : `${data.shown} rows`;
    const why = pressed ? [": ", isolated(pressed.firstChild.textContent.trim())] : wrong.checked ? [": only mistakes"] : [];
    one(".hw-showing").replaceChildren(`${chosen.length} of ${among}`, ...why);
    one(".hw-reset").hidden = !(pressed || wrong.checked || find.value);
    list.replaceChildren();
    addRows(count);
  }

  // The view is kept in the browser's history, so that Back and Reload return to it. The browser restores the scrolling.
  function view() {
    const open = [...list.querySelectorAll("details")].map((details) => details.open);
    return { filter: filters.indexOf(pressed), wrong: wrong.checked, order: order.value, find: find.value, open };
  }
  const remember = () => history.replaceState(view(), "");

  function restore() {
    const state = history.state ?? { filter: -1, wrong: !wrong.parentElement.hidden, order: "0", find: "", open: [] };
    [pressed, wrong.checked, order.value, find.value] = [filters[state.filter] ?? null, state.wrong, state.order, state.find];
    draw(Math.max(state.open.length, AT_ONCE));
    list.querySelectorAll("details").forEach((details, i) => (details.open = Boolean(state.open[i])));
  }

  function choose(button) {
    remember();
    history.pushState(null, "");
    [pressed, wrong.checked, find.value] = [button, false, ""];
    draw();
    remember();
    one(".hw-showing").focus({ preventScroll: true });
    one(".hw-bar").scrollIntoView();
  }

  // The page opens on the mistakes, but a search is meant for all rows, unless the user has ticked the box.
  let isTickOurs = !history.state;
  wrong.addEventListener("input", () => (isTickOurs = false));
  find.addEventListener("input", () => (wrong.checked &&= !isTickOurs));

  for (const button of filters) button.addEventListener("click", () => choose(button));
  for (const control of [wrong, order, find]) control.addEventListener("input", () => (draw(), remember()));
  one(".hw-reset").addEventListener("click", () => choose(null));
  more.addEventListener("click", () => (addRows()[0].querySelector("summary").focus(), remember()));
  list.addEventListener("toggle", remember, true);
  addEventListener("popstate", restore);
  restore();
});
