"use strict";
const PAGE = 48;
const data = JSON.parse(document.getElementById("data").textContent);
const [search, disagree, order, count, gallery, more] =
  ["search", "disagree", "order", "count", "gallery", "more"].map((id) => document.getElementById(id));
const ORDERS = {
  photos: (referent) => (data.images[referent.image].photo ? 0 : 1),
  gap: (referent) => Math.min(...referent.cider) - Math.max(...referent.cider),
  worst: (referent) => referent.cider.reduce((sum, value) => sum + value),
};
const longNames = data.systems.some((name) => name.length > 13); // each then gets a line of its own
let found = [];

// Text from the data only ever becomes a text node.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

function picture(referent) {
  const { size: [width, height], photo, boxes } = data.images[referent.image];
  const rectangle = ([x, y, width, height], kind) => shape("rect", { x, y, width, height, class: kind });
  const svg = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The object, in a red box" });
  svg.append(
    photo
      ? shape("image", { href: photo, width, height, preserveAspectRatio: "none" })
      : rectangle([0, 0, width, height], "ground"),
    ...boxes.map((box) => rectangle(box, "other")),
    rectangle(referent.box, "target"),
  );
  return svg;
}

function card(referent) {
  const said = data.systems.flatMap((name, index) => [
    element("span", "name", name),
    element("span", "expression", referent.said[index]),
    Object.assign(element("span", "cider", referent.cider[index].toFixed(2)), { title: "CIDEr" }),
  ]);
  return element(
    "article",
    "card",
    picture(referent),
    element("p", "about", [`ref_id ${referent.id}`, referent.category].filter(Boolean).join(", ")),
    element("ul", "references", ...referent.references.map((text) => element("li", "", text))),
    element("div", longNames ? "said long" : "said", ...said),
  );
}

function showMore() {
  const shown = gallery.childElementCount;
  gallery.append(...found.slice(shown, shown + PAGE).map(card));
  more.hidden = gallery.childElementCount === found.length;
}

function update() {
  const query = search.value.trim().toLowerCase().replace(/\s+/g, " ");
  const matches = (referent) =>
    referent.id === query ||
    [referent.category, ...referent.references, ...referent.said].some((text) => text.toLowerCase().includes(query));
  const key = ORDERS[order.value];
  found = data.referents.filter((referent) => matches(referent) && (referent.disagree || !disagree.checked));
  found.sort((first, second) => key(first) - key(second));
  count.textContent = `${found.length.toLocaleString("en")} of ${data.referents.length.toLocaleString("en")}`;
  gallery.replaceChildren();
  showMore();
}

for (const control of [search, disagree, order]) control.addEventListener("input", update);
more.addEventListener("click", showMore);
update();
