// The problem explorer. All text goes into the page as text nodes.
{
  const FULL_SHIFT = 3; // Nats at which a token's colour is strongest.
  const problems = JSON.parse(document.getElementById("problem-data").textContent);
  const root = document.getElementById("explorer");
  const search = root.querySelector("input");
  const lost = ({ coverage }) => (coverage.includes(null) ? null : coverage[0] - coverage[1]);
  const columns = [(p) => p.problem, lost, (p) => p.coverage[0], (p) => p.coverage[1]];
  let sorting = { column: 1, sign: -1 };
  const linkTo = (p) => `#${new URLSearchParams({ problem: p.problem })}`;
  const linked = () => problems.find((p) => p.problem === new URLSearchParams(location.hash.slice(1)).get("problem"));
  let chosen = problems[0];

  const make = (tag, children, properties) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };
  const number = (value, digits = 2) => (value === null ? "–" : value.toFixed(digits));
  const row = (cells, tag = "td") => make("tr", cells.map((cell) => make(tag, [cell])));

  const token = ([text, shift]) => {
    const span = make("span", [text]);
    const strength = 0.75 * Math.min(1, Math.abs(shift) / FULL_SHIFT) ** 0.7;
    span.style.background = `rgb(${shift > 0 ? "230 130 20" : "128 115 190"} / ${strength})`;
    span.dataset.tip = shift ? `${number(Math.abs(shift))} nats ${shift > 0 ? "less" : "more"} likely after RL` : "as likely after RL";
    return span;
  };

  const families = (rows) => {
    const head = row(["opening", "begun, base", "begun, RL", "finished, base", "finished, RL"], "th");
    const named = (name, feasible) => (feasible || !rows.some((other) => other[1]) ? name : `${name} (leads nowhere)`);
    const body = rows.map(([name, feasible, givenUp, ...values]) => {
      const label = make("span", [named(name, feasible), givenUp ? make("mark", ["given up"]) : ""]);
      return row([label, ...values.map((value) => number(value, 3))]);
    });
    return make("div", [make("table", [make("thead", [head]), make("tbody", body)])], { className: "scroll" });
  };

  const example = ({ checkpoint, verdict, start, cut, end }) => {
    const written = (part) => (typeof part === "string" ? [part] : part.map(token));
    const gap = cut ? make("em", [` … ${cut} are left out … `]) : "";
    return [
      make("div", [`${checkpoint === "rl" ? "RL" : "base"}: ${verdict}`], { className: "aside" }),
      make("pre", [...written(start), gap, ...written(end)], { className: "sample", tabIndex: 0 }),
    ];
  };

  const show = () => {
    const [before, after] = chosen.accuracy.map((value) => number(value));
    document.getElementById("problem").replaceChildren(
      make("h3", [make("a", [chosen.problem], { href: linkTo(chosen) })]),
      make("details", [make("summary", ["The prompt"]), make("pre", [chosen.prompt], { className: "sample" })]),
      make("p", [`pass@1 is ${before} in the base and ${after} after RL.`], { className: "aside" }),
      chosen.families.length ? families(chosen.families) : "",
      make("h4", ["Examples"]),
      ...chosen.examples.flatMap(example),
    );
  };

  // Words and numbers match in any order and with any separators. A number must match whole, as often as it is typed.
  const terms = (text) => text.toLowerCase().match(/\p{L}+|\d+/gu) ?? [];
  const has = (text, wanted) => {
    const left = terms(text);
    return wanted.every((term) => {
      const place = left.findIndex((own) => own === term || (isNaN(term) && own.startsWith(term)));
      return place >= 0 && (isNaN(term) || left.splice(place, 1));
    });
  };
  const matching = (wanted) => {
    const byName = problems.filter((p) => has(p.problem, wanted));
    return byName.length ? byName : problems.filter((p) => has(p.prompt, wanted));
  };

  const choose = (p) => {
    chosen = p;
    for (const link of root.querySelectorAll(".list tbody a")) link.ariaCurrent = link.hash === linkTo(p) ? "true" : null;
    show();
  };

  const list = () => {
    const key = columns[sorting.column];
    const order = (a, b) => (sorting.column ? (a ?? -1e9) - (b ?? -1e9) : a.localeCompare(b, "en", { numeric: true }));
    const found = matching(terms(search.value)).sort((a, b) => sorting.sign * order(key(a), key(b)));
    const rows = found.map((p) => {
      const link = make("a", [p.problem], { href: linkTo(p), ariaCurrent: p === chosen ? "true" : null });
      const line = row([link, ...columns.slice(1).map((column) => number(column(p)))]);
      line.onclick = (event) => {
        event.preventDefault();
        history.replaceState(null, "", linkTo(p));
        choose(p);
      };
      return line;
    });
    root.querySelector(".list tbody").replaceChildren(...rows);
    root.querySelector("[role=status]").textContent = found.length
      ? `${found.length} of ${problems.length} problems`
      : `None of these ${problems.length} problems has all of that in its name or prompt.`;
    root.querySelectorAll(".list thead th").forEach((cell, column) => {
      cell.ariaSort = column !== sorting.column ? null : sorting.sign > 0 ? "ascending" : "descending";
    });
  };

  const openLinked = () => {
    if (!linked()) return;
    choose(linked());
    root.closest("details").open = true;
    root.scrollIntoView();
  };

  root.querySelectorAll(".list thead button").forEach((button, column) => {
    button.onclick = () => {
      sorting = { column, sign: sorting.column === column ? -sorting.sign : column ? -1 : 1 };
      list();
    };
  });
  root.firstElementChild.onkeydown = (event) => {
    const links = [...root.querySelectorAll(".list tbody a")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const next = step && links[links.indexOf(event.target) + step];
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.click();
  };
  search.oninput = list;
  addEventListener("hashchange", openLinked);
  list();
  show();
  openLinked();
}
