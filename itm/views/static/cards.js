// The list items of the results. `openDialog` shows a result in the dialog.

import { createElement, createPathLabel, getImageUrl } from "./api.js";
import { createSearchLink } from "./navigation.js";

function createLabel(hit, title, ...children) {
  const scoreTitle = `Confidence. The score is ${hit.score.toFixed(3)}.`;
  return createElement(
    "span",
    { className: "label" },
    createElement("span", { className: "name", title }, ...children),
    createElement("span", { className: "score", title: scoreTitle }, `${Math.round(100 * hit.confidence)}%`),
  );
}

// An image that fails to load is replaced by a message.
function createThumbnail(name, alt = "") {
  const src = getImageUrl({ name });
  const onerror = ({ target }) => target.replaceWith(createElement("span", { className: "unavailable" }, "File unavailable"));
  return src && createElement("img", { loading: "lazy", src, alt, onerror });
}

// `box` is in the image's pixels, and the SVG is scaled like the image. A white line on a black one shows on any color.
function createOutline({ box: [x1, y1, x2, y2], size }) {
  const [svg, ...rects] = ["svg", "rect", "rect"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", `0 0 ${size.join(" ")}`);
  for (const rect of rects) {
    for (const [key, value] of Object.entries({ x: x1, y: y1, width: x2 - x1, height: y2 - y1 })) rect.setAttribute(key, value);
  }
  svg.ariaHidden = "true";
  svg.append(...rects);
  return svg;
}

export function createImageCard(hit, openDialog) {
  const thumbnail = createThumbnail(hit.image);
  const button = createElement("button", { type: "button", className: "card-button", onclick: () => openDialog(hit.image) });
  if (thumbnail) button.append(createElement("span", { className: "frame" }, thumbnail, ...(hit.box ? [createOutline(hit)] : [])));
  button.append(createLabel(hit, hit.image, ...createPathLabel(hit.image)));
  if (hit.unwanted?.length) button.append(createElement("span", { className: "negatives" }, `May show ${hit.unwanted.join(", ")}`));
  return createElement("li", {}, button, createSearchLink({ image: hit.image, find: "like" }, { className: "search-link" }, "Similar images"));
}

export function createCaptionCard(hit, openDialog) {
  const createImageLink = (name) =>
    createSearchLink({ image: name }, { className: "caption-image", title: `Written for ${name}` }, createThumbnail(name, name) ?? name);
  const searchLink = createSearchLink({ text: hit.caption }, { className: "search-link" }, "Find images");
  const onclick = () => openDialog(hit.caption);
  return createElement(
    "li",
    {},
    createElement("button", { type: "button", className: "card-button", onclick }, createLabel(hit, hit.caption, hit.caption)),
    createElement("span", { className: "caption-images" }, ...hit.describes.slice(0, 3).map(createImageLink), searchLink),
  );
}
