// The map, and what lies behind the chosen cell. The address has the `outcome`, `branch`, `layers` and `positions`,
// then the `carrier`, which is a problem, and the chosen `token` as its sample's row and its step.
drawing.push(Promise.all([unpack("trail-data"), problemData]).then(([trail, problems]) => {
  const ALL = "all";
  const BRANCHES = { all: "", attention: " (attention)", mlp: " (MLP)" };
  const BEFORE = 12; // Tokens around one that is quoted.
  const AFTER = 2;
  const AT_THE_PROMPT = " RL changed how these layers read it, and that shows in which samples follow.";
  const root = document.getElementById("follow");
  const grid = document.getElementById("grid");
  const behind = document.getElementById("behind");
  const change = (changes) => address.change("map", changes);
  const percent = (chance) => `${Math.round(100 * chance)}%`;
  const quoted = (token) => make("code", [token.replaceAll("\n", "↵").trim() || (token ? "␣" : "end of text")]);
  const excludesZero = ([, low, high]) => low !== null && (low > 0 || high < 0);
  const size = (entry) => Math.abs(entry.interval[0] ?? 0);

  // What the address asks for. Whatever it lacks, or the run does not have, is the largest of its kind.
  const chosen = () => {
    const view = address.view;
    const map = trail.maps.find(({ key }) => key === view.outcome) ?? trail.maps.find(({ figure }) => figure === root.dataset.lead) ?? trail.maps[0];
    const branch = Object.hasOwn(BRANCHES, view.branch) ? view.branch : ALL;
    const entries = map.grids[branch];
    const cells = Object.keys(entries).filter((key) => !key.split(" ").includes(ALL));
    const largest = cells.reduce((a, b) => (size(entries[b]) > size(entries[a]) ? b : a));
    const asked = `${view.layers} ${view.positions}`;
    const key = asked in entries ? asked : largest;
    const [layers, positions] = key.split(" ");
    const [sampleRow, step] = (view.token ?? "").split("_").map(Number);
    const token = Number.isInteger(step) && sampleRow in trail.samples ? { sampleRow, step } : null;
    const scale = size(entries[largest]) || 1;
    const digits = Math.min(6, Math.max(2, 2 - Math.floor(Math.log10(scale))));
    const cell = entries[key];
    const problem = token ? trail.samples[sampleRow].problem : (cell.carriers.find(([name]) => name === view.carrier) ?? cell.carriers[0])?.[0];
    return { map, branch, entries, key, layers, positions, cell, scale, digits, problem, token };
  };

  const interval = ([estimate, low, high], digits) =>
    make("span", [`${signed(estimate, digits)} ${low === null ? "(no interval)" : `[${signed(low, digits)}, ${signed(high, digits)}]`}`], { className: "number" });

  const layersName = ({ map, branch }, layers) => `${map.rows.find(({ key }) => key === layers)?.name ?? "all layers"}${BRANCHES[branch]}`;
  const nameOf = (view, layers, positions) =>
    `${layersName(view, layers)}, ${view.map.columns.find(({ key }) => key === positions)?.name ?? "all positions"}`;

  // The map.

  const chooseCell = (layers, positions) => {
    const { map, branch } = chosen();
    address.change("map", { outcome: map.key, branch, layers, positions, carrier: "", token: "" }, "pushState");
    const { top } = behind.getBoundingClientRect();
    if (top < 0 || top > innerHeight - 200) behind.scrollIntoView();
  };

  const drawGrid = (view) => {
    const { map, entries, scale, digits } = view;
    const button = (text, layers, positions) => make("button", [text], { onclick: () => chooseCell(layers, positions) });
    const cell = (layers, positions) => {
      const entry = entries[`${layers} ${positions}`];
      if (!entry) return make("td");
      const [estimate, , , count] = entry.interval;
      const rounded = estimate?.toFixed(scale >= 100 ? 0 : digits - 1);
      const element = button(Number(rounded) ? rounded.replace(/^(-?)0\./, "$1.") : "", layers, positions);
      element.ariaLabel = element.dataset.tip = `${nameOf(view, layers, positions)}: ${interval(entry.interval, digits).textContent}, n = ${count}`;
      element.dataset.key = `${layers} ${positions}`;
      element.className = excludesZero(entry.interval) ? "clear" : "";
      element.style.background = colour(estimate / scale);
      return make("td", [element]);
    };
    const line = (label, layers, className = "") =>
      make("tr", [make("th", [label], { scope: "row" }), ...map.columns.map(({ key }) => cell(layers, key)), cell(layers, ALL)], { className });
    const heads = map.columns.map(({ key, name, meaning, isEntrance }) => {
      const label = button(name.replace(/^the /, ""), ALL, key);
      label.dataset.tip = meaning;
      return make("th", [label], { scope: "col", className: isEntrance ? "entrance" : "" });
    });
    const rows = map.rows.filter(({ key }) => `${key} ${ALL}` in entries);
    const lines = rows.map(({ key, name }) => line(button(key === "outside" ? "embed, readout" : name, key, ALL), key));
    grid.replaceChildren(
      make("thead", [make("tr", [make("th"), ...heads, make("th", ["sum"], { scope: "col" })])]),
      make("tbody", [line("sum", ALL, "sums"), ...lines]),
    );
    document.getElementById("total").replaceChildren(
      `Base minus RL in ${map.name}: `, interval(map.total, 3), ". ", make("span", [map.doubt], { className: "caveat" }),
    );
    document.getElementById("as-a-figure").href = `#${map.figure}`;
  };

  // Tokens.

  // Each token's score in the chosen layers. Only the leading samples have one for each site, and the others' is of all.
  const scoresIn = ({ scores, bySite }, { layers, branch }) => {
    if (!bySite || (layers === ALL && branch === ALL)) return scores;
    const blocks = layers === "outside" ? [-1] : layers.split("-").map(Number);
    const isInside = ([block, part]) => (layers === ALL || blocks.includes(block)) && [ALL, part].includes(branch);
    const inside = bySite.scores.filter((_, site) => isInside(trail.sites[site]));
    return scores.map((_, index) => bySite.scale * inside.reduce((sum, ofSite) => sum + ofSite[index], 0));
  };
  const layersOf = (sample, view) => (sample.bySite ? layersName(view, view.layers) : "all layers");

  const tokensOf = (sample, view) => {
    const { map, positions } = view;
    const scores = scoresIn(sample, view);
    let step = sample.firstStep - 1;
    return sample.tokens.map((text, index) => {
      step += 1 + sample.skipped[index];
      const position = trail.positions[sample.positions[index]];
      const part = scores[index] * sample.credits[map.key];
      return { text, index, step, position, part, isInside: [ALL, position].includes(positions), choices: sample.choices?.[index] };
    });
  };

  const choicesBox = (token, sample, view) => {
    const told = ` has ${signed(token.part, view.digits)} of this problem's gap, in ${layersOf(sample, view)}.`;
    const parts = [make("span", [quoted(token.text), told])];
    if (token.choices?.length) {
      token.choices.forEach(([written, likeliest], place) => {
        const listed = likeliest.some(([text]) => text === token.text) ? likeliest : [...likeliest, [token.text, written]];
        const choices = listed.map(([text, chance]) => make("span", [quoted(text), ` ${percent(chance)} `], { className: "choice" }));
        parts.push(make("b", [place ? "RL" : "base"]), make("span", choices));
      });
    } else if (token.step < 0) parts[0].append(" It is given, and not chosen.");
    else if (token.choices) parts[0].append(" Both checkpoints are all but sure to write it.");
    else parts[0].append(` The ${token.choices === null ? "page" : "run"} has not kept the choices here.`);
    return make("span", parts, { className: "choices" });
  };

  // 2 where both checkpoints' chances show what the list says of the token, 0 where they show the opposite, and else 1.
  const bearsOut = ({ choices }, { inRl }) => {
    if (!choices?.length) return 1;
    const [[inTheBase], [afterRl]] = choices;
    return !inRl || inRl === (afterRl > inTheBase ? "more" : "less") ? 2 : 0;
  };

  // One place where the token has a large part in the direction of its mean, and which is typical of it.
  const occurrences = (view, listed) => {
    const best = new Map();
    for (const [sampleRow, sample] of Object.entries(trail.samples)) {
      const tokens = tokensOf(sample, { ...view, layers: ALL, branch: ALL });
      for (const token of tokens) {
        const entry = listed.find((one) => one.token === token.text && one.position === token.position);
        const along = entry && token.part * Math.sign(entry.interval[0]);
        if (!(along > 0) || !bearsOut(token, entry)) continue;
        const merit = [bearsOut(token, entry), along];
        const rival = best.get(entry)?.merit ?? [0, 0];
        if ((merit[0] - rival[0] || merit[1] - rival[1]) > 0) best.set(entry, { merit, sampleRow, token, tokens });
      }
    }
    return best;
  };

  const recurring = (view) => {
    const { map, layers, positions, digits } = view;
    if (!map.tokens) return [];
    const heading = make("h4", ["Tokens that recur over problems"]);
    const inColumn = map.tokens.filter(({ position }) => position === positions);
    const listed = positions === ALL ? map.tokens.toSorted((a, b) => excludesZero(b.interval) - excludesZero(a.interval) || size(b) - size(a)).slice(0, 6) : inColumn;
    if (!listed.length) return [heading, aside("No token has a part here in several problems.")];
    const examples = occurrences(view, listed);
    const rows = listed.map((entry) => {
      const example = examples.get(entry);
      const label = [quoted(entry.token)];
      if (positions === ALL) label.push(make("small", [map.columns.find(({ key }) => key === entry.position)?.name ?? ""]));
      const part = [make(excludesZero(entry.interval) ? "b" : "span", [interval(entry.interval, digits)]), make("small", [`same sign in ${entry.agreeing} of ${entry.interval[3]} problems`])];
      const direction = entry.position === "prompt" || !entry.inRl ? "" : `RL makes it ${entry.inRl} likely, on the whole.`;
      if (!example) return row([label, part, direction]);
      const { sampleRow, token, tokens } = example;
      const between = (from, to) => tokens.slice(Math.max(0, token.index + from), token.index + to).map(({ text }) => text).join("");
      const quotation = [`…${between(-BEFORE, 0)}`, make("b", [token.text]), `${between(1, 1 + AFTER)}…`];
      const chances = token.choices?.length ? `Its chance there: base ${percent(token.choices[0][0])}, RL ${percent(token.choices[1][0])}.` : "";
      const link = make("button", quotation, { id: `at-${sampleRow}_${token.step}` });
      link.onclick = () => {
        change({ outcome: map.key, layers, positions, token: `${sampleRow}_${token.step}` });
        document.getElementById("samples").scrollIntoView({ block: "nearest" });
      };
      return row([label, part, [direction, make("small", [link]), make("small", [chances])]]);
    });
    const summed = layers === ALL && view.branch === ALL ? "" : " This list is over all layers, and so the same for every block.";
    const note = aside(`They were picked for their size, so they lean high, and they need not add up to the cell. Rivals at one choice can offset each other, so read them together.${summed}`);
    return [heading, Object.assign(table(["token", "its part, in all layers", "what changed, and an example"], rows), { id: "recurring" }), note];
  };

  const trace = (view, sampleRow, partOfCell, scale) => {
    const sample = trail.samples[sampleRow];
    const tokens = tokensOf(sample, view);
    const inside = tokens.filter(({ isInside }) => isInside);
    const along = (token) => token.part * Math.sign(partOfCell ?? view.cell.interval[0]);
    const box = make("pre", [make("span", [sample.start], { className: "prompt" })], { className: "sample trace", id: `trace-${sampleRow}`, tabIndex: 0 });
    box.ariaLabel = "A sample. The left and right arrow keys move between its coloured tokens.";
    let current;
    const point = (token) => {
      box.querySelector(".choices")?.remove();
      current?.span.removeAttribute("aria-current");
      current = token;
      token.span.ariaCurrent = "true";
      token.span.after(choicesBox(token, sample, view));
    };
    const choose = (token) => {
      point(token);
      const changes = { outcome: view.map.key, layers: view.layers, positions: view.positions, token: `${sampleRow}_${token.step}` };
      history.replaceState(null, "", address.link("map", changes)); // Nothing else changes, so nothing is drawn again.
    };
    for (const token of tokens) {
      if (sample.skipped[token.index]) box.append(leftOut(sample.skipped[token.index], "tokens"));
      token.span = make("span", [token.text || "∎"], { className: token.step < 0 ? "prompt" : "", onclick: () => choose(token) });
      token.span.classList.toggle("inside", token.isInside);
      if (token.isInside) token.span.style.background = colour(token.part / scale);
      box.append(token.span);
    }
    box.onkeydown = (event) => {
      const later = inside.find(({ index }) => index > current.index);
      const next = { ArrowRight: later, ArrowLeft: inside.findLast(({ index }) => index < current.index) }[event.key];
      if (!next) return;
      event.preventDefault();
      choose(next);
      next.span.scrollIntoView({ block: "nearest" });
    };
    const asked = view.token?.sampleRow === sampleRow && tokens.find(({ step }) => step === view.token.step);
    const first = asked || inside.toSorted((a, b) => along(b) - along(a))[0];
    if (first) point(first);
    const credit = sample.credits[view.map.key];
    const did = credit > 0 ? "more" : "less";
    const likely = partOfCell * credit > 0 ? "less" : "more";
    const itsPart = partOfCell === undefined ? "" : ` RL's weights here make it ${likely} likely, so its part is ${signed(partOfCell, view.digits)}.`;
    const told = `${sample.verdict}, drawn from weights ${percent(sample.t)} of the way from RL to the base. It adds ${did} to this outcome than is usual for its problem.`;
    return [make("div", [`Sample ${sample.sample}: ${told}${itsPart} The colours are of ${layersOf(sample, view)}.`], { className: "aside" }), box];
  };

  // Problems.

  const samples = (view) => {
    const parts = new Map(view.cell.carriers.find(([name]) => name === view.problem)?.[2]);
    const rows = new Set([...(view.token && !parts.has(view.token.sampleRow) ? [view.token.sampleRow] : []), ...parts.keys()]);
    const held = [...rows].filter((sampleRow) => sampleRow in trail.samples);
    const inside = held.flatMap((sampleRow) => tokensOf(trail.samples[sampleRow], view)).filter(({ isInside }) => isInside);
    const scale = inside.reduce((largest, { part }) => Math.max(largest, Math.abs(part)), 0) || 1;
    const call = `open_run(folder).map("${view.map.key}").trace(${JSON.stringify(view.problem)})`;
    const note = held.length
      ? aside("One sample's credit is noisy: trust what recurs. The colours are each token's part, on one scale. Choose a token for what each checkpoint would write there.")
      : aside("The page has no room for these samples. The run folder has them: ", make("code", [call]));
    return [make("div", [note, ...held.flatMap((sampleRow) => trace(view, sampleRow, parts.get(sampleRow), scale))], { id: "samples" })];
  };

  const swap = ({ problem, cell }) => {
    const heading = make("h4", ["Before and after the real swap"]);
    if (!trail.swap) return [heading, aside("This run has kept no samples of a swap. One is made where a gap is established, if there are enough problems to judge it.")];
    const { blocks, isPaired, problems: pairs } = trail.swap;
    const judged = [problem, ...cell.carriers.map(([name]) => name), ...Object.keys(pairs)].find((name) => Object.hasOwn(pairs, name));
    const { correct, changed, isNew, samples: [before, after] } = pairs[judged];
    const other = judged === problem ? "" : `This problem helped to choose the blocks, so it was not swapped. Here is ${judged} instead. `;
    const pairing = isPaired ? `On the same random numbers, ${changed} of ${ofAProblem.drawn} samples change` : "RL's own samples were drawn elsewhere, so the two are not paired";
    const told = `${other}The run gave RL the base's ${blocks} at all positions, whichever cell is chosen here. ${pairing}. `
      + `${correct[0]} were correct before, and ${correct[1]} after. ${correct[0] || correct[1] ? "The pair whose result changed most" : "One pair"}:`;
    const pair = [
      ...ofAProblem.sample(`RL: ${before.verdict}`, before.text),
      ...ofAProblem.sample(`RL with the base's ${blocks}: ${after.verdict}${isNew ? ", with a solution that RL's samples lack" : ""}`, after.text),
    ];
    return [heading, aside(told), make("div", pair, { id: "swap" })];
  };

  const carriers = (view) => {
    const { map, layers, positions, cell, problem, digits } = view;
    const heading = make("h4", ["Problems that carry it"]);
    if (!problem) return [heading, aside("No problem has samples with a part here.")];
    const buttons = cell.carriers.map(([name, part], place) => {
      const onclick = () => change({ outcome: map.key, layers, positions, carrier: name, token: "" });
      return make("button", [`${name}: `, make("b", [signed(part, digits - 1)])], { onclick, ariaPressed: name === problem, id: `carrier-${place}` });
    });
    const listed = problems.find((one) => one.problem === problem);
    const link = make("a", [problem], listed ? { href: `#problems&${new URLSearchParams({ problem })}` } : {});
    const title = make("h4", [map.tokens ? "Samples of " : "Problem ", link]);
    const lost = listed ? ofAProblem.lostSolutions(listed) : [];
    const exact = listed ? [ofAProblem.prompt(listed), ...ofAProblem.details(listed), ...lost, ...ofAProblem.examples(listed)] : [];
    const text = map.tokens ? [...samples(view), ...lost, ...swap(view)] : exact;
    return [heading, make("div", buttons, { id: "carriers" }), title, ...text];
  };

  const drawBehind = (view) => {
    const { map, layers, positions, cell, digits } = view;
    const name = nameOf(view, layers, positions);
    const doubt = excludesZero(cell.interval) ? "" : " The interval includes zero, so what follows may be noise.";
    const focused = behind.contains(document.activeElement) && document.activeElement.id;
    behind.replaceChildren(
      make("h3", [name[0].toUpperCase() + name.slice(1)]),
      aside(map.columns.find(({ key }) => key === positions)?.meaning ?? "", positions === "prompt" ? AT_THE_PROMPT : ""),
      make("p", [
        `Its part of the gap in ${map.name} is `, interval(cell.interval, digits),
        `, with that sign in ${cell.agreeing} of ${cell.interval[3]} problems.`, make("span", [doubt], { className: "caveat" }),
      ], { id: "part" }),
      ...recurring(view),
      ...carriers(view),
    );
    if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
    for (const token of behind.querySelectorAll(".trace [aria-current]")) token.parentElement.scrollTop = token.offsetTop - 100;
  };

  let drawnGrid, drawnBehind;
  address.watch(() => {
    const view = chosen();
    const ofGrid = `${view.map.key} ${view.branch}`;
    const ofBehind = JSON.stringify([ofGrid, view.key, view.problem, view.token]);
    if (drawnGrid !== ofGrid) drawGrid(view);
    if (drawnBehind !== ofBehind) drawBehind(view);
    drawnGrid = ofGrid;
    drawnBehind = ofBehind;
    root.querySelector("[name=outcome]").value = view.map.key;
    root.querySelector("[name=branch]").value = view.branch;
    const cells = [...grid.querySelectorAll("td button")];
    for (const cell of cells) cell.ariaPressed = cell.dataset.key === view.key;
    withArrowKeys(grid, [...grid.querySelectorAll("button")], cells.find((cell) => cell.dataset.key === view.key));
  });
  for (const select of root.querySelectorAll("select")) select.onchange = () => change({ [select.name]: select.value, carrier: "", token: "" });

  // A cell of a map's figure leads here too. Its tip begins with its row and column.
  const followFigure = ({ target, type, key }) => {
    const map = target.matches(".image i") && trail.maps.find(({ figure }) => figure === target.closest("figure").dataset.name);
    if (!map || (type === "keydown" && key !== "Enter")) return;
    const layers = map.rows.find(({ name }) => target.dataset.tip.startsWith(`${name}, `));
    const positions = map.columns.find(({ name }) => target.dataset.tip.includes(`, ${name}: `));
    address.change("map", { outcome: map.key, branch: ALL, layers: layers?.key, positions: positions?.key, carrier: "", token: "" }, "pushState");
    behind.scrollIntoView();
  };
  for (const kind of ["click", "keydown"]) addEventListener(kind, followFigure);
}));
