// The sidecar's read API, and the state that the address bar holds.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function api(path, query = {}, method = 'GET') {
  const token = sessionStorage.getItem('token');
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(`v1/${path}?${new URLSearchParams(query)}`, { method, headers });
  const answer = await response.json();
  if (!response.ok) throw new Refusal(response.status, answer.error);
  return answer;
}

export const place = () => Object.fromEntries(new URLSearchParams(location.search));

/** The current address with some parameters changed; an empty value removes one. */
export function address(changes) {
  const kept = Object.entries({ ...place(), ...changes }).filter(([, value]) => value);
  return `?${new URLSearchParams(kept)}`;
}
