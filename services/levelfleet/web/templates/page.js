"use strict";

// Changes only what differs, so that pictures, focus and selections stay.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || !(old instanceof Element)) {
    old.replaceWith(fresh.cloneNode(true));
    return;
  }
  for (const {name} of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const {name, value} of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  while (old.childNodes.length > fresh.childNodes.length) old.lastChild.remove();
  const ours = [...old.childNodes];
  fresh.childNodes.forEach((child, i) => ours[i] ? morph(ours[i], child) : old.append(child.cloneNode(true)));
}

async function refresh() {
  let seconds = 2;
  if (!document.hidden && !document.querySelector(".login")) {
    try {
      const response = await fetch(location.href);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      morph(document.querySelector("main"), page.querySelector("main"));
      seconds = Number(response.headers.get("Levelfleet-Refresh")) || seconds;
      document.getElementById("offline").hidden = true;
    } catch {
      document.getElementById("offline").hidden = false;
    }
  }
  setTimeout(refresh, 1000 * seconds);
}

const player = document.getElementById("player");
const video = player.querySelector("video");
let request = new AbortController();

async function watch(tile) {
  const note = player.querySelector("p");
  const {signal} = request = new AbortController();
  player.querySelector("b").textContent = tile.title;
  note.textContent = "Filming…";
  player.showModal();
  try {
    const response = await fetch(tile.dataset.video, {signal});
    if (!response.ok) throw new Error(await response.text());
    video.src = URL.createObjectURL(await response.blob());
    note.textContent = "";
  } catch (error) {
    if (!signal.aborted) note.textContent = error.message;
  }
}

player.addEventListener("close", () => {
  request.abort();
  URL.revokeObjectURL(video.src);
  video.removeAttribute("src");
  video.load();
});
document.addEventListener("click", event => {
  const tile = event.target.closest("[data-video]");
  if (tile) watch(tile);
  else if (event.target === player) player.close();
});
setTimeout(refresh, 2000);
