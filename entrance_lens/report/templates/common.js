// What the page's scripts share. All text goes into the page as text nodes.
const make = (tag, children = [], properties = {}) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};
const aside = (...children) => make("p", children, { className: "aside" });
const row = (cells, tag = "td") => make("tr", cells.map((cell) => make(tag, [cell].flat())));
const table = (head, rows, className = "") => make("table", [make("thead", [row(head, "th")]), make("tbody", rows)], { className });
const number = (value, digits = 2) => (value === null ? "–" : value.toFixed(digits));
const signed = (value, digits) => (value === null ? "–" : `${value < 0 ? "" : "+"}${value.toFixed(digits)}`);
const leftOut = (count, unit) => make("em", [` … ${count.toLocaleString("en")} ${unit} are left out … `]);

// Orange above zero and purple below, strongest at 1 and -1.
const colour = (share) => `rgb(${share > 0 ? "230 130 20" : "128 115 190"} / ${0.85 * Math.min(1, Math.abs(share)) ** 0.7})`;

const unpack = (id) => {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
};

// The parts that are drawn once their data is unpacked. The page scrolls to its address after them.
const drawing = [];

// The whole view is in the address, as #place&key=value&key=value. The place is the id to scroll to.
const address = {
  listeners: [],
  read(hash = location.hash) {
    const entries = [...new URLSearchParams(hash.slice(1))];
    const view = Object.fromEntries(entries.filter(([, value]) => value));
    return { view, place: entries[0]?.[1] === "" ? entries[0][0] : view.problem ? "problems" : "" };
  },
  get view() {
    return this.read().view;
  },
  get place() {
    return this.read().place;
  },
  // With these changes to the view. An empty one removes its key.
  link(place, changes = {}) {
    const query = new URLSearchParams(Object.entries({ ...this.view, ...changes }).filter(([, value]) => value));
    return `#${[place, query.toString()].filter(Boolean).join("&")}`;
  },
  change(place, changes, method = "replaceState") {
    history[method](null, "", this.link(place, changes));
    for (const listener of this.listeners) listener();
  },
  go(hash) {
    const { place, view } = this.read(hash);
    this.change(place, view, "pushState");
  },
  watch(listener) {
    this.listeners.push(listener);
    addEventListener("hashchange", listener);
    listener();
  },
};

// Makes a grid of cells one stop for the Tab key. An arrow key moves to the nearest cell in its direction.
const withArrowKeys = (grid, cells, first) => {
  const centre = (cell) => {
    const box = cell.getBoundingClientRect();
    return [box.left + box.width / 2, box.top + box.height / 2];
  };
  const stopAt = (current) => cells.forEach((cell) => (cell.tabIndex = cell === current ? 0 : -1));
  stopAt(first);
  grid.onkeydown = (event) => {
    const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!step || !cells.includes(event.target)) return;
    event.preventDefault();
    const [fromX, fromY] = centre(event.target);
    const distance = (cell) => {
      const [x, y] = centre(cell);
      const ahead = (x - fromX) * step[0] + (y - fromY) * step[1];
      const sideways = Math.abs((x - fromX) * step[1] + (y - fromY) * step[0]);
      return ahead > 2 && sideways < 4 ? ahead : Infinity;
    };
    const distances = cells.map(distance);
    const least = Math.min(...distances);
    if (least === Infinity) return;
    const next = cells[distances.indexOf(least)];
    stopAt(next);
    next.focus();
  };
};
