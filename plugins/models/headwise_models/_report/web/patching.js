// The heat map of scores by token. A cell tells its value under the pointer, or when the arrow keys reach it.
startEach("patching", (root) => {
  const cells = [...root.querySelectorAll("td[data-row]")];
  addTips(root, root.querySelector(".hw-grid"), ({ dataset }) => (dataset.title ? [dataset.title] : null));
  cells.forEach((cell) => (cell.ariaLabel = cell.dataset.title));
  addKeys(cells, { neighbour: inRows(cells) });
});
