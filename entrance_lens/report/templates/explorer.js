// The list of problems. The address has the chosen `problem`, the search as `find`, and the order as `sort`.
drawing.push(problemData.then((problems) => {
  const root = document.getElementById("explorer");
  const search = root.querySelector("input");
  const headers = [...root.querySelectorAll(".list thead th")];
  const lost = ({ coverage }) => (coverage.includes(null) ? null : coverage[0] - coverage[1]);
  const columns = { problem: (p) => p.problem, lost, base: (p) => p.coverage[0], RL: (p) => p.coverage[1] };
  const change = (changes) => address.change("problems", changes);
  const links = () => [...root.querySelectorAll(".list tbody a")];

  const sorting = () => {
    const [, minus, name] = /^(-?)(problem|lost|base|RL)$/.exec(address.view.sort) ?? [, "-", "lost"];
    return { name, sign: minus ? -1 : 1 };
  };

  const show = (problem) => {
    const [before, after] = problem.accuracy.map((value) => number(value));
    document.getElementById("problem").replaceChildren(
      make("h3", [make("a", [problem.problem], { href: `#problems&${new URLSearchParams({ problem: problem.problem })}` })]),
      ofAProblem.prompt(problem),
      aside(`pass@1 is ${before} in the base and ${after} after RL.`),
      ...ofAProblem.details(problem),
      ...ofAProblem.lostSolutions(problem),
      ...ofAProblem.examples(problem),
    );
  };

  // Words and numbers match in any order and with any separators. A number must match whole, as often as it is typed.
  const terms = (text) => text.toLowerCase().match(/\p{L}+|\d+/gu) ?? [];
  const has = (text, wanted) => {
    const left = terms(text);
    return wanted.every((term) => {
      const place = left.findIndex((word) => word === term || (isNaN(term) && word.startsWith(term)));
      return place >= 0 && (isNaN(term) || left.splice(place, 1));
    });
  };
  const matching = (wanted) => {
    const byName = problems.filter((p) => has(p.problem, wanted));
    return byName.length ? byName : problems.filter((p) => has(p.prompt, wanted));
  };

  const list = () => {
    const { name, sign } = sorting();
    const order = (a, b) => (name === "problem" ? a.localeCompare(b, "en", { numeric: true }) : (a ?? -1e9) - (b ?? -1e9));
    const found = matching(terms(search.value)).sort((a, b) => sign * order(columns[name](a), columns[name](b)));
    const rows = found.map((p) => {
      const link = make("a", [p.problem], { href: `#problems&${new URLSearchParams({ problem: p.problem })}` });
      const line = row([link, number(lost(p)), ...p.coverage.map((value) => number(value))]);
      line.onclick = (event) => {
        event.preventDefault();
        change({ problem: p.problem });
      };
      return line;
    });
    root.querySelector(".list tbody").replaceChildren(...rows);
    root.querySelector("[role=status]").textContent = found.length
      ? `${found.length} of ${problems.length} problems`
      : `None of these ${problems.length} problems has all of that in its name or prompt.`;
    for (const header of headers) header.ariaSort = header.textContent !== name ? null : sign > 0 ? "ascending" : "descending";
  };

  let listed, shown;
  address.watch(() => {
    const { find = "", sort, problem } = address.view;
    const chosen = problems.find((p) => p.problem === problem) ?? problems[0];
    if (search.value !== find) search.value = find;
    if (listed !== `${sort} ${find}`) list();
    if (shown !== chosen) show(chosen);
    listed = `${sort} ${find}`;
    shown = chosen;
    for (const link of links()) link.ariaCurrent = link.textContent === chosen.problem ? "true" : null;
  });

  for (const header of headers) {
    header.firstElementChild.onclick = () => {
      const { name, sign } = sorting();
      const descends = name === header.textContent ? sign > 0 : header.textContent !== "problem";
      change({ sort: `${descends ? "-" : ""}${header.textContent}` });
    };
  }
  search.oninput = () => change({ find: search.value });
  root.firstElementChild.onkeydown = (event) => {
    const found = links();
    if (event.key === "Enter" && event.target === search) {
      const asTyped = found.find((link) => terms(link.textContent).join() === terms(search.value).join());
      (asTyped ?? found[0])?.click();
    }
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const next = step && found[found.indexOf(event.target) + step];
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.click();
  };
}));
