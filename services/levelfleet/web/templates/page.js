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

function show(html) {
  const page = new DOMParser().parseFromString(html, "text/html");
  for (const part of ["header", "main"]) morph(document.querySelector(part), page.querySelector(part));
  setOffline(Boolean(document.getElementById("stopped")));
}

// Links and tiles would lead to the browser's error page, from which there is no way back.
function setOffline(isOffline) {
  if (!isOffline && document.body.classList.contains("offline")) {
    for (const image of document.images) if (!image.naturalWidth) image.replaceWith(image.cloneNode());
  }
  document.body.classList.toggle("offline", isOffline);
  document.getElementById("offline").hidden = !isOffline || Boolean(document.getElementById("stopped"));
}

// A cluster that stops sends the last page through this, also to a tab that is hidden.
let socket = null;
let lastPages = 0;

function listen() {
  if (socket?.readyState <= WebSocket.OPEN || document.querySelector(".login")) return;
  socket = new WebSocket(location.href.replace(/^http/, "ws").split("#")[0]);
  socket.onmessage = event => {
    lastPages++;
    show(event.data);
  };
}

async function refresh() {
  let seconds = 2;
  const isWanted = !document.hidden || socket?.readyState !== WebSocket.OPEN;
  if (isWanted && !document.querySelector(".login")) {
    try {
      const before = lastPages;
      const response = await fetch(location.href);
      const html = await response.text();
      if (!response.headers.has("Levelfleet-Refresh")) throw new Error("another server has the port");
      if (lastPages === before) show(html);
      seconds = Number(response.headers.get("Levelfleet-Refresh"));
      if (!document.getElementById("stopped")) listen();
    } catch {
      setOffline(true);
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
listen();
setTimeout(refresh, 2000);
