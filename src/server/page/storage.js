// What outlives a reload, until the tab is closed. The page works on if the browser refuses.

// A proxy may serve several servers from one origin.
const STORAGE_PREFIX = `nybble ${location.pathname} `;

export function recall(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_PREFIX + name)) ?? fallback;
  } catch {
    return fallback;
  }
}

// Returns whether the browser took it. If not, no older value is left in its place.
export function tryToRemember(name, value) {
  try {
    sessionStorage.removeItem(STORAGE_PREFIX + name);
    sessionStorage.setItem(STORAGE_PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function remember(name, value) {
  if (!tryToRemember(name, value)) {
    console.warn(`The ${name} will not outlive a reload.`);
  }
}
