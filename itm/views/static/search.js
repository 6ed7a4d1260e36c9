// The search form, the upload and the results.

import { $, LIMITS, createPathLabel, fetchApi, getImageUrl, hasFeature, setStatus, showError, splitList, truncateText } from "./api.js";
import { createCaptionCard, createImageCard } from "./cards.js";
import { closeDialog, openDialog } from "./explain.js";
import { FILTER_KEYS, addFilters, createLink, createSearchLink, navigate, omitEmpty, readState, startNavigation } from "./navigation.js";

const PAGE_SIZE = 24;
const NEGATION = /(?:^|[\s,;]+)(?:(?:but|and|with)\s+)*(?:no|not|without)\s+/i;
const uploadsById = new Map(); // They last until the page is reloaded.
let latestRequestId = 0; // The response to any earlier request is ignored.
let latestUploadId = 0;
let formKey = null; // The key of the search that the form was last filled from.
let shownSearch = null; // The search whose results are on the page, with its status `message`.

function parseSearch(state) {
  const { why, top, ...query } = state;
  const text = query.text?.trim() ? query.text : null;
  const image = text && query.find !== "like" ? null : query.image ? { name: query.image } : uploadsById.get(query.upload);
  const findsSimilar = Boolean(image) && (query.find === "like" || !hasFeature("captions"));
  const findsCaptions = Boolean(image) && !findsSimilar;
  const name = image?.name ?? image?.file.name;
  const title = image ? `${findsSimilar ? "Images similar to" : "Captions for"} ${name}` : (text ?? "");
  const count = Math.min(LIMITS.results, Math.max(1, parseInt(top) || PAGE_SIZE));
  const negatives = findsCaptions ? [] : splitList(query.not);
  return { query, top, text, image, findsSimilar, findsCaptions, negatives, name, title, count, why, key: JSON.stringify(query) };
}

const isShown = (search) => shownSearch?.key === search.key && shownSearch.count === search.count;

function fillForm({ query, text, image, key }) {
  $("text").value = image ? "" : (text ?? "");
  $("refine-text").value = image ? (text ?? "") : "";
  for (const filterKey of FILTER_KEYS) $(filterKey).value = query[filterKey] ?? "";
  formKey = key;
}

// A result opens under the search that returned it, even while the URL requests a newer one.
function createDialogOpener({ query, top }) {
  const state = omitEmpty({ ...query, top });
  return (why) => {
    if (!isShown(parseSearch(readState()))) navigate(state, { replace: true, keepScroll: true });
    navigate({ ...state, why }, { keepScroll: true });
  };
}

// Models match "no dogs" with images of dogs.
function showNegationHint({ query, text }) {
  const [positive, ...negatives] = (text ?? "").trim().split(NEGATION);
  $("negation-hint").hidden = !negatives.length;
  if (!negatives.length) return;
  const getState = () => {
    const state = addFilters({ ...query, text: positive });
    return { ...state, not: [...splitList(state.not), ...negatives].join(", ") };
  };
  const negativeList = `“${negatives.join(", ")}”`;
  const action =
    positive || query.image || query.upload
      ? createLink(getState, {}, positive ? `Search for “${positive}” and demote ${negativeList}` : `Demote ${negativeList}`)
      : `Describe what the images should show, and type ${negativeList} under “Negative queries”.`;
  $("negation-hint").replaceChildren("The model does not understand “no”, “not” or “without”. ", action);
}

function showResults(search, hits) {
  const { image, findsSimilar, findsCaptions, query } = search;
  const focusedElement = document.activeElement;
  const imageUrl = image && getImageUrl(image, true);
  $("output").classList.toggle("captions", findsCaptions);
  $("query-panel").hidden = !image;
  $("query").hidden = !imageUrl;
  if (imageUrl) $("query").src = imageUrl;
  $("query-name").replaceChildren(...createPathLabel(search.name ?? ""));
  const createModeLink = (find, isCurrent, label) =>
    createSearchLink({ image: query.image, upload: query.upload, find }, { className: "button", ariaCurrent: isCurrent ? "page" : null }, label);
  $("modes").hidden = !hasFeature("captions");
  $("modes").replaceChildren(createModeLink(null, !findsSimilar, "Captions"), createModeLink("like", findsSimilar, "Similar images"));
  $("refine").hidden = !findsSimilar;
  $("results").replaceChildren(...hits.map((hit) => (findsCaptions ? createCaptionCard : createImageCard)(hit, createDialogOpener(search))));
  $("more").hidden = hits.length < search.count || search.count >= LIMITS.results;
  showNegationHint(search);
  // If the focused control was removed or hidden, move the focus to the start of the new results.
  if (!focusedElement.checkVisibility()) {
    const modeLink = $("modes").querySelector("[aria-current]");
    (modeLink.checkVisibility() ? modeLink : $("status")).focus({ preventScroll: true });
  }
}

function summarizeHits({ text, findsSimilar, negatives }, hits) {
  if (!hits.length) return findsSimilar ? "There is no other image." : "No matches.";
  const isTruncated = text && (hits[0].cut || truncateText(text) !== text);
  const noun = text ? "image" : "caption";
  let summary = `The best ${hits.length > 1 ? `${hits.length} ${noun}s, with the confidence of each` : noun}. Choose one to see why.`;
  if (findsSimilar && !text) summary = "The most similar images. Choose one to enlarge it.";
  else if (hits[0].confidence < LIMITS.matchThreshold) summary = "No match is confident. These are the nearest results.";
  return [
    isTruncated && "The text is too long for the model, so only the start was read.",
    summary,
    negatives.length && `Images that show “${negatives.join("” or “")}” are not removed: they get a low confidence and a label.`,
  ].filter(Boolean).join(" ");
}

function finishSearch(message, isError = false) {
  $("results").ariaBusy = "false";
  setStatus(message, isError);
  $("status").classList.toggle("notice", /^(No match|The text is too long|That image)/.test(message));
}

async function fetchHits({ text, image, findsSimilar, findsCaptions, negatives, count, query }) {
  if (negatives.length > LIMITS.repeats) {
    throw new Error(`“Negative queries” takes at most ${LIMITS.repeats} items, and has ${negatives.length}. Remove some.`);
  }
  setStatus(findsCaptions ? "Searching… The first search for captions also encodes them all." : "Searching…");
  $("results").ariaBusy = "true";
  const parameters = Object.entries(omitEmpty({ text: text && truncateText(text), top: count, in: query.in, exclude: query.exclude }));
  return (await fetchApi(findsSimilar ? "like" : "search", [...parameters, ...negatives.map((negative) => ["not", negative])], image)).json();
}

// Run `search`, and return whether its results are now on the page.
async function runSearch(search, requestId) {
  const isUploadMissing = search.query.upload && !search.image && (search.query.find === "like" || !search.text);
  const hasQuery = !isUploadMissing && (search.text || search.image);
  try {
    const hits = hasQuery ? await fetchHits(search) : [];
    if (requestId !== latestRequestId) return false;
    const idleMessage = isUploadMissing ? "That image is no longer on this page. Upload it again." : "";
    shownSearch = { ...search, message: hasQuery ? summarizeHits(search, hits) : idleMessage };
    showResults(search, hits);
    finishSearch(shownSearch.message);
    if (hasQuery) $("load-error")?.remove();
    return true;
  } catch (error) {
    if (requestId !== latestRequestId) return false;
    $("load-error")?.remove();
    if (shownSearch?.key !== search.key) {
      shownSearch = null; // Results stay only under the query that returned them.
      showResults(search, []);
    }
    finishSearch(error.message, true);
    return false;
  }
}

async function renderState(isRepeat) {
  const requestId = ++latestRequestId;
  const search = parseSearch(readState());
  const scrollPosition = history.state?.scroll ?? 0;
  const isDialogOpen = search.why && (search.text || search.image);
  const titleParts = [isDialogOpen && `Why ${search.why}`, search.title].filter(Boolean);
  document.title = [...titleParts.map((part) => part.slice(0, 80)), "itm search"].join(" · ");
  if (!isDialogOpen) closeDialog();
  if (search.key !== formKey) fillForm(search);
  if (!isRepeat && isShown(search)) finishSearch(shownSearch.message);
  else if (await runSearch(search, requestId)) scrollTo(0, scrollPosition);
  else return;
  if (isDialogOpen && search.findsCaptions) openDialog(search.image, truncateText(search.why));
  else if (isDialogOpen) openDialog({ name: search.why }, search.text && truncateText(search.text));
}

// The server decodes `file` first, so a file that is not an image leaves the results unchanged.
async function uploadImage(file) {
  if (!file) return;
  const [requestId, uploadId] = [latestRequestId, ++latestUploadId];
  const isLatest = () => requestId === latestRequestId && uploadId === latestUploadId;
  try {
    if (file.size > LIMITS.bytes) throw new Error(`The image exceeds the limit of ${LIMITS.bytes / 1e6} MB. Scale it down.`);
    if (!$("dialog").open) setStatus(`Reading ${file.name}…`);
    const preview = await (await fetchApi("preview", {}, { file })).blob();
    if (!isLatest()) return;
    const id = Math.random().toString(36).slice(2, 10);
    uploadsById.set(id, { file, url: URL.createObjectURL(preview) });
    navigate(addFilters({ upload: id, find: readState().find }));
  } catch (error) {
    if (isLatest()) showError(`${file.name}: ${error.message}`);
  }
}

// A text in the main field starts a new search. Without one, the other fields refine the search by the current image.
function submitForm(event) {
  event.preventDefault();
  // Keep one character more than is sent, which marks the text as truncated.
  const readText = (id) => ($(id).value.trim() ? truncateText($(id).value, 1) : "");
  const { image, findsSimilar, query } = parseSearch(readState());
  if (readText("text") && event.target.id === "search") return navigate(addFilters({ text: readText("text") }));
  if (!image) return showError("Type a few words that describe an image.");
  navigate(addFilters({ image: query.image, upload: query.upload, find: findsSimilar && "like", text: findsSimilar && readText("refine-text") }));
}

$("search").onsubmit = $("refine").onsubmit = submitForm;
for (const example of document.querySelectorAll("#examples button")) {
  example.onclick = () => navigate(addFilters({ text: example.textContent }));
}
$("more").onclick = async () => {
  const previousCount = $("results").children.length;
  await navigate({ ...shownSearch.query, top: previousCount + PAGE_SIZE }, { replace: true, keepScroll: true });
  $("results").children[previousCount]?.firstElementChild.focus({ preventScroll: true });
};
if ($("upload")) {
  $("upload").onchange = ({ target }) => {
    uploadImage(target.files[0]);
    target.value = ""; // So that the same file can be selected again.
  };
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") uploadImage(event.dataTransfer.files[0]);
    });
  }
}
startNavigation(renderState);
