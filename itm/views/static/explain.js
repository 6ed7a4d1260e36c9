// The dialog, which shows one image. With a text, hovering over or focusing a word highlights its regions.

import { $, createElement, createPathLabel, fetchApi, getImageUrl, hasFeature, showError } from "./api.js";
import { createSearchLink, readState, removeStateKey } from "./navigation.js";

const CANVAS_SIZE = 900; // The longer side, in pixels.
const DEFAULT_HINT = "Point at a word, or reach it with Tab, to highlight its regions.";
const FIGURE_LABEL = $("show-figure").textContent;
let latestRequestId = 0;

const setHint = (text) => void ($("hint").textContent = text);

async function loadBitmap(url) {
  if (!url) return null;
  const bitmap = createElement("img", { src: url });
  return bitmap.decode().then(() => bitmap, () => null);
}

// Each pixel's brightness is the largest of the `weights` of the regions that cover it. With none, only the box is drawn.
function drawRegions(bitmap, explanation, weights) {
  const canvas = $("canvas");
  const context = canvas.getContext("2d");
  const [width, height] = explanation.size ?? (bitmap ? [bitmap.naturalWidth, bitmap.naturalHeight] : [1, 1]);
  const scale = CANVAS_SIZE / Math.max(width, height);
  [canvas.width, canvas.height] = [Math.ceil(width * scale), Math.ceil(height * scale)];

  function toRect(box) {
    const [x1, y1, x2, y2] = box.map((edge) => Math.round(edge * scale));
    return [x1, y1, x2 - x1, y2 - y1];
  }

  function fillRect(rect, brightness) {
    context.save();
    context.beginPath();
    context.rect(...rect);
    context.clip();
    context.fillStyle = "#eef1f5";
    context.fillRect(...rect);
    if (bitmap) context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    context.fillStyle = `rgb(51 56 69 / ${0.8 * (1 - brightness)})`;
    context.fillRect(...rect);
    context.restore();
  }

  const hasHighlight = weights && explanation.boxes;
  let outline = explanation.box && toRect(explanation.box);
  fillRect([0, 0, canvas.width, canvas.height], hasHighlight ? 0 : 1);
  if (hasHighlight) {
    const regions = explanation.boxes.map((box, index) => ({ rect: toRect(box), weight: weights[index] }));
    const best = regions.reverse().sort((a, b) => a.weight - b.weight).at(-1); // The first, in a tie.
    for (const { rect, weight } of regions) fillRect(rect, weight / (best.weight || 1));
    if (!explanation.whole_query) outline = best.rect;
  }
  if (!outline) return;
  for (const [strokeStyle, lineWidth] of [["#000", 14], ["#fff", 6]]) {
    Object.assign(context, { strokeStyle, lineWidth }).strokeRect(...outline); // White on black shows on any color.
  }
}

// Create buttons of which at most one is pressed.
function createToggleButtons(labels, onSelect, selectsOnHover = false) {
  const buttons = labels.map((label, index) => {
    const onclick = () => {
      for (const button of buttons) button.ariaPressed = String(button === buttons[index]);
      onSelect(index);
    };
    const hoverHandlers = selectsOnHover ? { onpointerenter: onclick, onfocus: onclick } : {};
    return createElement("button", { type: "button", ariaPressed: "false", onclick, ...hoverHandlers }, label);
  });
  return buttons;
}

// `view` is the explanation itself, or one of its members.
function showView(bitmap, explanation, view) {
  const words = view.whole_query ? [explanation.caption] : explanation.words;
  const regionsAttend = view.regions_ask ?? (explanation.from_members && explanation.members[0].regions_ask);
  const queryHint = explanation.box
    ? `“${explanation.caption}” is most likely in the outlined region.`
    : `No region clearly shows “${explanation.caption}”, so none is outlined.`;

  function highlightWord(index) {
    const weights = view.attention[index];
    const maxWeight = Math.max(...weights);
    const percentage = `${Math.round(100 * maxWeight)}%`;
    const region = explanation.boxes ? "the outlined region" : `region ${weights.indexOf(maxWeight)} (these features have no boxes)`;
    drawRegions(bitmap, { ...explanation, whole_query: view.whole_query }, weights);
    if (view.whole_query) setHint(`${queryHint} The brightest region contributes to the score.`);
    else if (regionsAttend) setHint(`“${words[index]}” gets ${percentage} of the attention of ${region}.`);
    else setHint(`“${words[index]}” has ${percentage} of its ${view.label} in ${region}.`);
  }

  $("words").replaceChildren(...createToggleButtons(words, highlightWord, true));
  $("unscored-note").hidden = view.counts;
  drawRegions(bitmap, explanation);
  setHint(view.whole_query ? queryHint : DEFAULT_HINT);
}

function showExplanation(bitmap, explanation) {
  const heads = explanation.from_members ? [] : explanation.members;
  const labels = [explanation.whole_query ? "Best region" : "Word similarity", ...heads.map(({ model }) => `The ${model} head`)];
  $("views").replaceChildren(...createToggleButtons(labels, (index) => showView(bitmap, explanation, [explanation, ...heads][index])));
  $("views").firstChild.click();
  $("views").hidden = !heads.length;
  const createRow = ([term, value]) =>
    createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, term),
      createElement("td", {}, `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(3)}`),
    );
  const terms = Object.entries(explanation.terms);
  $("terms").tBodies[0].replaceChildren(...terms.map(createRow));
  $("terms").hidden = !terms.length;
  $("truncation-note").hidden = !explanation.cut;
}

// The button shows the progress, so the hint remains that of the current word.
function setFigurePending(isPending) {
  $("show-figure").ariaDisabled = String(isPending);
  $("show-figure").textContent = isPending ? "Drawing…" : FIGURE_LABEL;
}

function setFigureEnlarged(isEnlarged) {
  $("enlarge").ariaPressed = String(isEnlarged);
  $("figure").classList.toggle("enlarged", isEnlarged);
  if (isEnlarged) $("figure").scrollIntoView({ block: "start" });
}

async function showFigure(image, caption, requestId) {
  if ($("show-figure").ariaDisabled === "true") return;
  setFigurePending(true);
  $("dialog-error").textContent = "";
  try {
    const blob = await (await fetchApi("picture", { caption }, image)).blob();
    if (requestId !== latestRequestId) return;
    URL.revokeObjectURL($("save").href);
    $("save").href = $("figure-image").src = URL.createObjectURL(blob);
    await $("figure-image").decode();
    if (requestId !== latestRequestId) return;
    $("figure").hidden = false;
    if (!$("words").matches(":hover, :focus-within")) $("figure").scrollIntoView({ block: "start" });
  } catch (error) {
    if (requestId === latestRequestId) showError(error.message);
  } finally {
    if (requestId === latestRequestId) setFigurePending(false);
  }
}

// Link to the related searches, except the current one.
function showSearchLinks(image, caption) {
  const { text, image: imageName, find } = readState();
  const links = [
    caption && [{ text: caption }, "find-images", "Find images for this text"],
    image.name && [{ image: image.name, find: "like" }, "like", "Similar images"],
    image.name && hasFeature("captions") && [{ image: image.name }, "describe", "Find captions for this image"],
  ].filter((link) => link && !(link[0].text === text && link[0].image === imageName && link[0].find === find));
  $("related-searches").replaceChildren(...links.map(([query, id, label]) => createSearchLink(query, { id, className: "button" }, label)));
}

// Without a `caption` there is nothing to explain, and only the image is shown.
export async function openDialog(image, caption) {
  const requestId = ++latestRequestId;
  const name = image.name ?? image.file.name;
  $("dialog-title").replaceChildren(...createPathLabel(name));
  for (const id of ["words", "dialog-error"]) $(id).replaceChildren();
  for (const id of ["canvas", "figure", "truncation-note", "unscored-note", "views", "terms"]) $(id).hidden = true;
  showSearchLinks(image, caption);
  $("dialog").classList.toggle("image-only", !caption);
  $("show-figure").hidden = !caption;
  $("show-figure").onclick = () => showFigure(image, caption, requestId);
  setFigurePending(false);
  setFigureEnlarged(false);
  setHint(caption ? "Computing the explanation…" : "");
  if (!$("dialog").open) $("dialog").showModal();
  try {
    const explanation = caption ? await (await fetchApi("explain", { caption }, image)).json() : {};
    const bitmap = await loadBitmap(getImageUrl(image, true)); // After the explanation, so both are of one store version.
    if (requestId !== latestRequestId) return;
    $("canvas").hidden = !bitmap && !explanation.boxes;
    if (!caption) return bitmap ? drawRegions(bitmap, explanation) : setHint("This image's file cannot be shown.");
    $("dialog-title").replaceChildren(...createPathLabel(name, ` scores ${explanation.score.toFixed(3)}`));
    showExplanation(bitmap, explanation);
  } catch (error) {
    if (requestId !== latestRequestId) return;
    setHint("");
    showError(error.message);
  }
}

export function closeDialog() {
  latestRequestId++;
  $("dialog").close();
}

// The first click of a double click can change the layout. The second must not activate what is then under the pointer.
const getLayoutKey = () => `${$("dialog").open} ${$("figure").hidden}`;
let firstClickLayoutKey;
for (const type of ["mousedown", "click"]) {
  const ignoreSecondClick = (event) => {
    if (type === "mousedown" && event.detail <= 1) firstClickLayoutKey = getLayoutKey();
    if (event.detail <= 1 || firstClickLayoutKey === getLayoutKey()) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener(type, ignoreSecondClick, true);
}
// A focused control must scroll clear of the sticky header, whose height depends on the title and the error.
new ResizeObserver(() => $("dialog").style.setProperty("--header-height", `${$("dialog-header").offsetHeight}px`)).observe($("dialog-header"));
$("enlarge").onclick = $("figure-image").onclick = () => setFigureEnlarged($("enlarge").ariaPressed !== "true");
$("close").onclick = () => $("dialog").close();
$("dialog").onclose = () => $("dialog").open || removeStateKey("why");
