// The images that wait to go with the next message, as data URLs: chosen, pasted or dropped.

import { byId, html } from "./dom.js";

const tray = byId("attachments");
const chooser = byId("chooser");

let attached = [];

export function attachments() {
  return attached;
}

function thumbnail(url, index) {
  const label = `Remove image ${index + 1}`;
  const picture = html("img", { src: url, alt: "" });
  const button = html("button", { type: "button", "aria-label": label, title: label }, picture);
  button.addEventListener("click", () => {
    setAttachments(attached.toSpliced(index, 1));
    byId("draft").focus();
  });
  return button;
}

export function setAttachments(urls) {
  attached = urls;
  tray.replaceChildren(...urls.map(thumbnail));
  tray.hidden = urls.length === 0;
}

function dataUrlOf(file) {
  if (!chooser.accept.split(",").includes(file.type)) {
    throw new Error(`${file.name} is not a PNG, JPEG or WebP image.`);
  }
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(new Error(`${file.name} cannot be read.`)));
    reader.readAsDataURL(file);
  });
}

async function attachFiles(files, showError) {
  showError(null);
  for (const file of files) {
    try {
      const url = await dataUrlOf(file);
      setAttachments([...attached, url]);
    } catch (error) {
      showError(error);
    }
  }
  byId("draft").focus();
}

export function startAttachments(showError) {
  byId("attach").addEventListener("click", () => chooser.click());
  chooser.addEventListener("change", () => {
    attachFiles([...chooser.files], showError);
    chooser.value = "";
  });
  // An office program copies a picture of the text along with the text, which is what is meant.
  byId("draft").addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    if (files.length > 0 && !(types.includes("text/plain") && types.includes("text/html"))) {
      event.preventDefault();
      attachFiles([...files], showError);
    }
  });
  // Anywhere on the page, or the browser would leave it to show the file.
  addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) {
      event.preventDefault();
    }
  });
  addEventListener("drop", (event) => {
    if (event.dataTransfer.files.length > 0) {
      event.preventDefault();
      attachFiles([...event.dataTransfer.files], showError);
    }
  });
}
