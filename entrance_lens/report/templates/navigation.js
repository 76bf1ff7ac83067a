// A bar of the page's sections that follows the reader. A link into a folded part unfolds it.
{
  const nav = document.querySelector("nav");
  const parts = [...document.querySelectorAll("#answer, h2[id], details.part")];
  const links = parts.map((part) => {
    const title = part.id === "answer" ? "Answer" : (part.querySelector("h2") ?? part).textContent;
    return Object.assign(document.createElement("a"), { href: `#${part.id}`, textContent: title });
  });
  nav.append(...links);
  nav.hidden = links.length < 2;

  const follow = () => {
    const line = nav.offsetHeight + 60;
    const current = links[Math.max(0, parts.findLastIndex((part) => part.getBoundingClientRect().top <= line))];
    if (!current || current.ariaCurrent) return;
    for (const link of links) link.ariaCurrent = link === current ? "location" : null;
    nav.scrollLeft = current.offsetLeft - nav.offsetWidth / 3;
  };
  const reveal = () => {
    const target = document.getElementById(address.place);
    target?.closest("details.part")?.setAttribute("open", "");
    target?.scrollIntoView();
  };

  addEventListener("scroll", follow);
  addEventListener("hashchange", reveal);
  addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    if (!link || event.defaultPrevented || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    address.go(link.hash);
    reveal();
  });
  addEventListener("beforeprint", () => parts.forEach((part) => part.setAttribute("open", "")));
  Promise.all(drawing).then(() => {
    reveal();
    follow();
    document.body.dataset.ready = "";
  });

  for (const button of document.querySelectorAll("button.enlarge")) {
    button.onclick = () => (button.ariaPressed = button.closest("figure").classList.toggle("enlarged"));
  }

  // The page holds each image once, and its link works without the run's folder.
  for (const link of document.querySelectorAll("a[download$='.png']")) link.href = link.closest("figure").querySelector("img").src;
}
