// The URL contains the full state of the page, so that Back, reloading and bookmarks work.
//
//   text=WORDS | image=NAME | upload=ID    the query; with an image, find=like searches images and may have a text too
//   not=WORDS, WORDS                       the negative queries
//   in=GLOB, exclude=GLOB                  the name filters
//   top=N                                  the result count
//   why=NAME_OR_CAPTION                    the result that is open in the dialog

import { $, createElement, truncateText } from "./api.js";

export const FILTER_KEYS = ["not", "in", "exclude"];
let render;

export const readState = () => Object.fromEntries(new URLSearchParams(location.search));
const toHref = (state) => `?${new URLSearchParams(state)}`;
export const omitEmpty = (state) => Object.fromEntries(Object.entries(state).filter(([, value]) => value));

// Every new search takes the current values of the filter fields, whether or not they have been submitted.
export function addFilters(query) {
  const filters = FILTER_KEYS.map((key) => [key, truncateText($(key).value).trim()]);
  return omitEmpty({ ...query, ...Object.fromEntries(filters) });
}

// The browser would restore the scroll position before the results have loaded.
function saveScrollPosition() {
  if (!document.querySelector("[aria-busy=true]")) history.replaceState({ ...history.state, scroll: scrollY }, "");
}

export function navigate(state, { replace = false, keepScroll = false } = {}) {
  saveScrollPosition();
  const entry = { scroll: keepScroll ? scrollY : 0, pushed: !replace };
  const isRepeat = toHref(state) === toHref(readState());
  history[replace || isRepeat ? "replaceState" : "pushState"](entry, "", toHref(state));
  return render(isRepeat);
}

// Remove `key` from the URL. If a pushed history entry added it, go back instead.
export function removeStateKey(key) {
  const { [key]: value, ...rest } = readState();
  if (value === undefined) return;
  if (history.state?.pushed) history.back();
  else navigate(rest, { replace: true, keepScroll: true });
}

// Create a link to `getState()`. Its href is updated before each use, so that it also opens correctly in a new tab.
export function createLink(getState, properties, ...children) {
  const updateHref = () => void (link.href = toHref(getState()));
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    navigate(getState());
  };
  const link = createElement("a", { onclick, onpointerdown: updateHref, onfocus: updateHref, ...properties }, ...children);
  updateHref();
  return link;
}

export const createSearchLink = (query, ...rest) => createLink(() => addFilters(query), ...rest);

// `renderState(isRepeat)` renders the state of the URL. `isRepeat` is true if the user repeated the search.
export function startNavigation(renderState) {
  render = renderState;
  history.scrollRestoration = "manual";
  let timer;
  addEventListener("scroll", () => {
    clearTimeout(timer);
    timer = setTimeout(saveScrollPosition, 150);
  });
  addEventListener("beforeunload", saveScrollPosition);
  addEventListener("popstate", () => render(false));
  render(false);
}
