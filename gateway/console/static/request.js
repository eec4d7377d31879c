// From turns and settings to a chat request.

export const NUMBERS = ["temperature", "top_p", "top_k", "repetition_penalty", "max_tokens"];
export const UNUSED_WHEN_GREEDY = ["temperature", "top_p", "top_k"];

function content({ text, pictures }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, { type: "text", text }] : text;
}

/** A message with no answer goes too: the gateway joins it to the next, for a template whose roles must alternate. */
export function messages(system, turns) {
  const said = turns.flatMap(({ question, answer }) => [
    { role: "user", content: content(question) },
    ...(answer?.text ? [{ role: "assistant", content: answer.text }] : []),
  ]);
  return system?.trim() ? [{ role: "system", content: system }, ...said] : said;
}

/** A setting left empty is left out, so that the server's default applies. */
export function buildRequest(settings, history, question) {
  const request = { model: settings.model, messages: messages(settings.system, [...history, { question }]), stream: true };
  for (const name of NUMBERS) {
    if (settings[name] && !(settings.greedy && UNUSED_WHEN_GREEDY.includes(name))) request[name] = Number(settings[name]);
  }
  if (settings.greedy) request.temperature = 0;
  return request;
}
