// Conversations as files.

import { download } from "./dom.js";
import { messages } from "./request.js";

/** `messages` is what is shown, as the API takes it. `turns` has every version, and the reasoning. */
function asJson(conversation) {
  const { title, settings, path, turns } = conversation;
  const draft = { text: conversation.get("draft") ?? "", pictures: conversation.get("pictures") ?? [] };
  return { title, settings, messages: messages(settings.system, path), turns, draft };
}

/** What is shown, to be read. */
function asMarkdown(conversation) {
  const { title, settings, path } = conversation;
  const withPictures = (text, pictures = []) => [...pictures.map((url) => `![Picture](${url})`), text].join("\n\n");
  const sections = [
    ["System prompt", settings.system],
    ...path.flatMap(({ question, answer }) => [
      ["You", withPictures(question.text, question.pictures)],
      ["Reasoning", answer.reasoning],
      [answer.settings.model, answer.text],
    ]),
    ["Draft", withPictures(conversation.get("draft"), conversation.get("pictures"))],
  ];
  const written = sections.filter(([, text]) => text?.trim()).map(([heading, text]) => `## ${heading}\n\n${text}\n`);
  return [`# ${title}\n`, ...written].join("\n");
}

/** `format` is "md" or "json". */
export async function exportAs(format, name, conversations) {
  await Promise.all(conversations.map((each) => each.load()));
  const text =
    format === "json"
      ? JSON.stringify({ version: 1, conversations: conversations.map(asJson) }, null, 2)
      : conversations.map(asMarkdown).join("\n");
  const stem = name.match(/[\p{L}\p{N}]{1,20}/gu)?.slice(0, 6).join("-") ?? "chat";
  download(`${stem}.${format}`, new Blob([text]));
}
