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
  const reveal = (id) => {
    const target = document.getElementById(id);
    target?.closest("details.part")?.setAttribute("open", "");
    target?.scrollIntoView();
  };

  addEventListener("scroll", follow);
  addEventListener("hashchange", () => reveal(location.hash.slice(1)));
  addEventListener("click", ({ target }) => target.matches("a[href^='#']") && reveal(target.hash.slice(1)));
  addEventListener("beforeprint", () => parts.forEach((part) => part.setAttribute("open", "")));
  reveal(location.hash.slice(1));
  follow();

  // The page holds each image once, and its link works without the run's folder.
  for (const link of document.querySelectorAll("a[download$='.png']")) link.href = link.closest("figure").querySelector("img").src;
}
