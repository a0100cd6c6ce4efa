// An image cache with limits on concurrent requests and on the total number of pixels.
const MAX_CONCURRENT_REQUESTS = 6;
const MAX_CACHED_PIXELS = 120e6;

/**
 * Create a cache that evicts its oldest images first, but never one that is in view.
 * @param {() => void} onLoad Called after each request, whether it succeeded or failed.
 */
export function createImageCache(onLoad) {
  const entries = new Map(); // by URL: { image, headers } or { error }
  const pendingUrls = new Set();
  let pixelCount = 0;

  async function loadImage(url, visibleUrls) {
    pendingUrls.add(url);
    try {
      const response = await fetch(url);
      const entry = response.ok
        ? { image: await createImageBitmap(await response.blob()), headers: response.headers }
        : await response.json();
      entries.set(url, entry);
      pixelCount += entry.image ? entry.image.width * entry.image.height : 0;
    } catch {
      entries.set(url, { error: "The server is not responding." });
      setTimeout(() => entries.delete(url), 3000);
    }
    for (const [cachedUrl, { image }] of entries) {
      if (pixelCount < MAX_CACHED_PIXELS) break;
      if (!image || visibleUrls.includes(cachedUrl)) continue;
      pixelCount -= image.width * image.height;
      entries.delete(cachedUrl);
      image.close();
    }
    pendingUrls.delete(url);
    onLoad();
  }

  return {
    /** Return the entry for `url`, or undefined if it has not loaded. */
    get: (url) => entries.get(url),
    /** Start loading `urls`, up to the request limit, and return whether all have an entry. */
    requestImages(urls) {
      const missingUrls = urls.filter((url) => !entries.has(url));
      for (const url of missingUrls)
        if (pendingUrls.size < MAX_CONCURRENT_REQUESTS && !pendingUrls.has(url))
          loadImage(url, urls);
      return !missingUrls.length;
    },
  };
}
