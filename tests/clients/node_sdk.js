import assert from "node:assert/strict";
import OpenAI from "openai";
import { zodFunction, zodResponseFormat, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const client = new OpenAI({ maxRetries: 0 });
const model = process.env.MODEL;
const question = "What is the capital of France? Answer in one sentence.";
const chat = { model, temperature: 0, max_tokens: 80, messages: [{ role: "user", content: question }] };
const ask = { model, temperature: 0, max_output_tokens: 80, input: question };
const Place = z.object({ city: z.enum(["Paris", "Rome"]), is_capital: z.boolean() });

const text = (await client.chat.completions.create(chat)).choices[0].message.content;
assert.match(text, /Paris/);
assert.equal(await client.chat.completions.stream(chat).finalContent(), text);

const parsed = await client.chat.completions.parse({ ...chat, response_format: zodResponseFormat(Place, "place") });
Place.parse(parsed.choices[0].message.parsed);

const tools = [zodFunction({ name: "look_up", parameters: Place })];
const called = await client.chat.completions
  .stream({ ...chat, tools, tool_choice: "required", parallel_tool_calls: false })
  .finalChatCompletion();
Place.parse(called.choices[0].message.tool_calls[0].function.parsed_arguments);

const response = await client.responses.create(ask);
assert.equal(response.output_text, text);
assert.equal((await client.responses.retrieve(response.id)).output_text, text);
let streamed = "";
const stream = client.responses.stream(ask).on("response.output_text.delta", (event) => (streamed += event.delta));
assert.equal((await stream.finalResponse()).status, "completed");
assert.equal(streamed, text);
Place.parse((await client.responses.parse({ ...ask, text: { format: zodTextFormat(Place, "place") } })).output_parsed);

// Unless it is told otherwise, the SDK asks for base64 and decodes it.
const embed = async (options) =>
  (await client.embeddings.create({ model: process.env.EMBEDDER, input: "Cats purr.", ...options })).data[0].embedding;
assert.deepEqual([...(await embed({}))], await embed({ encoding_format: "float" }));

// Cutting a string inside an emoji leaves half a surrogate pair.
await client.chat.completions.create({ ...chat, max_tokens: 1, messages: [{ role: "user", content: "🦙".slice(0, 1) }] });

await assert.rejects(client.chat.completions.create({ ...chat, model: "gpt-4" }), OpenAI.NotFoundError);
await assert.rejects(
  client.responses.create({ ...ask, input: " word".repeat(3000) }),
  (error) => error instanceof OpenAI.BadRequestError && error.code === "context_length_exceeded",
);
console.log(text);
