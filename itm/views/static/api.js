// DOM helpers and API requests. An image reference is {name} for a stored image, or {file, url} for an upload.

export const $ = (id) => document.getElementById(id);
export const hasFeature = (feature) => feature in document.body.dataset;
export const LIMITS = JSON.parse(document.body.dataset.limits);

let storeVersion = ""; // From the latest response. It is part of each image URL, so an overwritten image is reloaded.

export const truncateText = (text, extraLength = 0) => [...text].slice(0, LIMITS.characters + extraLength).join("");
export const splitList = (text = "") => text.split(",").map((item) => item.trim()).filter(Boolean);

// Names and captions are inserted only as text nodes, here or through textContent.
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// The directory and the file name are separate elements, so that only the directory is truncated.
export function createPathLabel(path, suffix = "") {
  const start = path.lastIndexOf("/") + 1;
  return [
    createElement("span", { className: "directory" }, path.slice(0, start)),
    createElement("span", { className: "file-name" }, path.slice(start) + suffix),
  ];
}

export function setStatus(text, isError = false) {
  $("status").textContent = text;
  $("status").classList.toggle("error", isError);
}

// The dialog has its own error element, which no hint overwrites.
export function showError(text) {
  if ($("dialog").open) return void ($("dialog-error").textContent = text);
  setStatus(text, true);
  $("status").scrollIntoView({ block: "nearest" });
}

export function getImageUrl(image, large = false) {
  if (image.file) return image.url;
  return hasFeature("images") ? `photo?${new URLSearchParams({ name: image.name, large, v: storeVersion })}` : null;
}

export async function fetchApi(route, parameters, image) {
  const query = new URLSearchParams(parameters);
  if (image?.name !== undefined) query.set("image", image.name);
  const response = await fetch(`api/${route}?${query}`, image?.file ? { method: "POST", body: image.file } : {}).catch(() => {
    throw new Error("The server does not respond. Is `itm serve` still running?");
  });
  storeVersion = response.headers.get("Store-Version") ?? storeVersion;
  if (response.headers.has("Store-Summary")) $("store-summary").textContent = response.headers.get("Store-Summary");
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error ?? `The server failed with status ${response.status}.`);
}
