// What is shown of one problem, in the list of problems and behind a cell of the map.
const problemData = unpack("problem-data");
const ofAProblem = (() => {
  const FULL_SHIFT = 3; // Nats at which a token's colour is strongest.
  const { samples: drawn } = document.getElementById("problem-data").dataset;

  const token = ([text, shift]) => {
    const span = make("span", [text]);
    span.style.background = colour(shift / FULL_SHIFT);
    span.dataset.tip = shift ? `${number(Math.abs(shift))} nats ${shift > 0 ? "less" : "more"} likely after RL` : "as likely after RL";
    return span;
  };

  // Its two ends are each a text, or a list of tokens with their shifts.
  const sample = (label, [start, cut, end]) => {
    const isText = typeof start === "string";
    const written = (part) => (isText ? [part] : part.map(token));
    const gap = cut ? leftOut(cut, isText ? "characters" : "tokens") : "";
    return [
      make("div", [label].flat(), { className: "aside" }),
      make("pre", [...written(start), gap, ...written(end)], { className: "sample", tabIndex: 0 }),
    ];
  };

  const prompt = (problem) => make("details", [make("summary", ["The prompt"]), make("pre", [problem.prompt], { className: "sample" })]);

  // What probes add. A row's first cell is its name, and its last is a mark for that name.
  const details = (problem) =>
    problem.details.flatMap(({ title, note, head, rows }) => {
      const lines = rows.map(([name, ...cells]) => {
        const mark = cells.pop();
        const shown = cells.map((cell) => (typeof cell === "string" ? cell : number(cell, Number.isInteger(cell) && cell > 1 ? 0 : 3)));
        return row([[String(name), mark ? make("mark", [mark]) : ""], ...shown]);
      });
      return [make("h4", [title]), make("div", [table(head, lines, "detail")], { className: "scroll" }), aside(note)];
    });

  const lostSolutions = ({ lost }) => {
    if (!lost) return [];
    const heading = make("h4", ["Solutions that RL lost"]);
    if (!lost.count) return [heading, aside(`None: RL's ${drawn} samples find all that the base's do.`)];
    const more = lost.count > lost.solutions.length ? ` The ${lost.solutions.length} commonest are shown.` : "";
    const told = `The base's ${drawn} samples find ${lost.count} that RL's do not. A rare one may be missed by chance.${more}`;
    const samples = lost.solutions.flatMap(({ name, times, text }) =>
      sample([name ? make("code", [name]) : "Solved", `, in ${times} of the base's samples. The shortest:`], text),
    );
    return [heading, aside(told), make("div", samples, { className: "lost" })];
  };

  const examples = (problem) => {
    const isColoured = problem.examples.some(({ text }) => typeof text[0] !== "string");
    const colours = isColoured ? " An orange token is less likely after RL, and a purple one more likely." : "";
    return [
      make("h4", ["Examples"]),
      aside(`Each checkpoint's first samples.${colours}`),
      ...problem.examples.flatMap(({ checkpoint, verdict, text }) => sample(`${checkpoint === "rl" ? "RL" : "base"}: ${verdict}`, text)),
    ];
  };

  return { drawn, sample, prompt, details, lostSolutions, examples };
})();
