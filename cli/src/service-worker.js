// Keeps the page for offline use. The network comes first, so that a new release shows at once.
// `whyoom site` knows this file by its first line.
const page = self.registration.scope;
const PATIENCE_MS = 3000;
const store = (response) => caches.open(page).then((cache) => cache.put(page, response));

self.addEventListener("install", (event) => {
  event.waitUntil(fetch(page).then(store).then(() => self.skipWaiting()));
});

self.addEventListener("activate", (event) => event.waitUntil(self.clients.claim()));

self.addEventListener("fetch", (event) => {
  const address = event.request.url.split(/[?#]/)[0];
  if (address !== page && address !== page + "index.html") return;
  const fresh = fetch(event.request).then((response) => {
    if (response.ok) event.waitUntil(store(response.clone()));
    return response;
  });
  const late = new Promise((resolve) => setTimeout(resolve, PATIENCE_MS));
  const first = Promise.race([fresh.catch(() => {}), late]);
  event.respondWith(first.then(async (response) => (response?.ok ? response : ((await caches.match(page)) ?? fresh))));
});
