// Requests to the plugin's routes. URLs are relative, so they work under any `--path_prefix`.

export function buildUrl(route, parameters = {}) {
  return `${route}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== ""))}`;
}

/** Return a route's JSON. Throws an Error whose message is meant for the user. */
export async function fetchJson(route, parameters) {
  let response;
  try {
    response = await fetch(buildUrl(route, parameters));
  } catch (cause) {
    throw new Error("TensorBoard does not answer. The page will keep trying.", { cause });
  }
  if (response.ok) {
    return response.json();
  }
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJson ? (await response.json()).error : `TensorBoard answered with status ${response.status}.`);
}

/** Return a function like `fetchJson`, which returns the same object again while its arguments are unchanged. */
export function createCachedFetch(route) {
  let latest = {};
  return async (parameters, revision) => {
    const key = JSON.stringify([parameters, revision]);
    if (latest.key === key) {
      return latest.value;
    }
    const value = await fetchJson(route, parameters);
    latest = { key, value };
    return value;
  };
}
