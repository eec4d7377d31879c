// Calls to the gateway. Paths are relative to the page, so the console works behind a proxy's prefix.

import { stored } from "./dom.js";

const CHAT = "v1/chat/completions";
const savedKey = stored("sessionStorage", "key");
const keyListeners = [];
let key = savedKey.get();

export const hasKey = () => Boolean(key);
export const onKeyChange = (listener) => keyListeners.push(listener);
export const url = (path) => new URL(path, location.origin + location.pathname).href;

export function setKey(value) {
  key = value;
  savedKey.set(value);
  for (const listener of keyListeners) listener();
}

export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

async function call(path, options, bearer = key) {
  const headers = { ...options.headers, ...(bearer && { authorization: `Bearer ${bearer}` }) };
  const response = await fetch(url(path), { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError("The server can't be reached. Check that it is running.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error page is not JSON
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(message, response.status, body?.error?.code);
}

const post = (path, body, signal) =>
  call(path, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body), signal });

export const get = (path, bearer = key) => call(path, { signal: AbortSignal.timeout(10_000) }, bearer);

export const getStatus = async (bearer = key) => (await get("status", bearer)).json();

/** Whether a request's prompt leaves room for an answer. If the server can't say, it is taken to. */
export async function fitsContext({ model, messages }, signal) {
  try {
    const { count, max_model_len: context } = await (await post("tokenize", { model, messages }, signal)).json();
    return count < context;
  } catch (error) {
    return error.code !== "context_length_exceeded";
  }
}

/** The chunks of a streamed answer. It throws unless the stream reaches its proper end. */
export async function* chat(request, signal) {
  const options = { include_usage: true, continuous_usage_stats: true };
  const response = await post(CHAT, { ...request, stream_options: options }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection was lost before the answer ended.");
    const lines = (rest + value).split(/[\r\n]/);
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, undefined, chunk.error.code);
      yield chunk;
    }
  }
}

/** The request as a command for a POSIX shell. The key is left to a variable. */
export function asCurl(request) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  // JSON leaves these control characters bare, and a terminal would act on them when they are pasted.
  const json = JSON.stringify(request).replace(/[\x7f-\x9f]/g, (each) => `\\u00${each.charCodeAt(0).toString(16)}`);
  const headers = ["-H 'Content-Type: application/json'", ...(key ? ['-H "Authorization: Bearer $BATON_API_KEY"'] : [])];
  return [`curl -N ${quote(url(CHAT))}`, ...headers, `-d ${quote(json)}`].join(" \\\n  ");
}
