// The label that follows the pointer, or the keyboard's focus.

// describe(target, event) gives its contents for anything inside `area`, or null.
function addTips(root, area, describe) {
  const tip = root.querySelector(".hw-tip");

  function show(event, x, y) {
    const contents = describe(event.target, event);
    tip.hidden = !contents;
    if (!contents) return;
    tip.replaceChildren(...contents);
    const box = root.getBoundingClientRect(); // a notebook's panels move the origin of fixed positions
    tip.style.left = `${Math.max(0, Math.min(x - box.left, box.width - tip.offsetWidth))}px`;
    tip.style.top = `${Math.min(y - box.top, box.height - tip.offsetHeight)}px`;
  }

  for (const node of area.querySelectorAll("[title]")) {
    node.dataset.title = node.title;
    node.removeAttribute("title");
  }
  area.addEventListener("mousemove", (event) => show(event, event.clientX + 12, event.clientY + 18));
  area.addEventListener("focusin", (event) => {
    const { left, bottom } = event.target.getBoundingClientRect();
    if (event.target.matches(":focus-visible")) show(event, left, bottom + 6);
  });
  for (const name of ["mouseleave", "focusout"]) area.addEventListener(name, () => (tip.hidden = true));
}
