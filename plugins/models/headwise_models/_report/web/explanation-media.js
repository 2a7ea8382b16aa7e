// Images under their maps, and the curves of sounds.
function mediaPanel(page) {
  const { root, data } = page, figures = [...root.querySelectorAll(".hw-medium")];
  let maps = [];

  // The area between zero and the values of one sign, in steps of a frame.
  function area(values, top, sign) {
    const steps = values.map((value, i) => `V${value * sign > 0 ? -value / top : 0}H${(i + 1) / values.length}`);
    return `M0 0${steps.join("")}V0Z`;
  }

  function draw() {
    const { layer, head } = page.state;
    maps = (head === null && data.imageLayers[layer]) || page.view().maps; // layers are known for the first image alone
    figures.forEach((figure, i) => {
      const { rows, top } = maps[i] ?? { rows: [], top: 1 }, canvas = figure.querySelector("canvas");
      if (canvas) paintCells(data, canvas, rows, top);
      figure.querySelectorAll("path").forEach((path, k) => path.setAttribute("d", area(rows[0], top, k ? -1 : 1)));
      setLegend(figure.querySelector(".hw-legend"), top, largest(rows.flat()));
    });
  }

  figures.forEach((figure, i) => {
    const [image, copy] = figure.querySelectorAll("img"), plot = figure.querySelector("canvas, svg");
    if (copy) copy.src = image.src;
    addTips(root, plot, (_, { clientX, clientY }) => {
      const { x, y, width, height } = plot.getBoundingClientRect(), rows = maps[i]?.rows ?? [];
      const row = Math.floor(((clientY - y) / height) * rows.length), share = (clientX - x) / width;
      const column = Math.floor(share * rows[row]?.length), value = rows[row]?.[column], { length, unit } = plot.dataset;
      const place = unit === "s" ? `${(share * length).toFixed(2)} s` : unit ? `frame ${column}` : `row ${row}, column ${column}`;
      return value === undefined ? null : [`${place}\n${signed(value)}`];
    });
  });
  return { draw };
}
