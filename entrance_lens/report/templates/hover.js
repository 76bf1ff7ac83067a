// Shows the data-tip of whatever is under the pointer, was tapped, or has the keyboard's focus.
{
  const tip = document.getElementById("tip");
  const show = (target, clientX, pageY) => {
    const words = target.dataset?.tip;
    tip.hidden = !words;
    if (!words) return;
    tip.textContent = words;
    tip.style.left = "0";
    tip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${pageY - tip.offsetHeight - 10}px`;
  };
  for (const kind of ["pointermove", "pointerdown"]) addEventListener(kind, (event) => show(event.target, event.clientX, event.pageY));
  addEventListener("focusin", ({ target }) => {
    const box = target.getBoundingClientRect();
    if (target.matches(":focus-visible")) show(target, box.left, box.top + scrollY);
  });
  addEventListener("resize", () => (tip.hidden = true));

  // A figure's cells are one stop for the Tab key.
  for (const image of document.querySelectorAll(".image:has(i)")) {
    const cells = [...image.querySelectorAll("i")];
    for (const cell of cells) Object.assign(cell, { role: "img", ariaLabel: cell.dataset.tip });
    withArrowKeys(image, cells, cells[0]);
  }
}
