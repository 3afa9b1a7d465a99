import assert from "node:assert/strict";
import { beforeEach, test } from "node:test";
import { Chat } from "@ai-sdk/react";
import * as ai from "ai";
import * as shop from "./shop.mjs";

const { HERE, THERE, calling, effects, headers, newName, open, reached, script, until } = shop;

beforeEach(shop.forgetEffects);

/** A browser tab. `posts` holds what it sent, and `asked` the calls that it was told to run. */
function tab({ id = newName(), server = HERE, messages, outputs = {} } = {}) {
  const posts = [];
  const asked = [];
  const transport = new ai.DefaultChatTransport({
    api: `${server}/chat/ai-sdk`,
    headers,
    fetch(url, options) {
      if (options.method === "POST") posts.push(options);
      return fetch(url, options);
    },
  });
  const chat = new Chat({
    id,
    messages,
    transport,
    sendAutomaticallyWhen: (state) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(state) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(state),
    onToolCall({ toolCall: { toolName: tool, toolCallId } }) {
      asked.push(tool);
      if (tool in outputs) chat.addToolOutput({ tool, toolCallId, ...outputs[tool] });
    },
  });
  return Object.assign(chat, { posts, asked });
}

async function history(id, server = THERE) {
  const messages = await (await fetch(`${server}/chat/ai-sdk/${id}/messages`, { headers })).json();
  return messages.length ? ai.validateUIMessages({ messages }) : messages;
}

const reloaded = async (id, server, outputs) =>
  tab({ id, server, outputs, messages: await history(id, server) });
const stop = (id, server) =>
  fetch(`${server}/chat/ai-sdk/${id}/stop`, { method: "POST", headers });
const textOf = (message) => message.parts.map((p) => (p.type === "text" ? p.text : "")).join("");
const last = (chat) => chat.lastMessage ?? { parts: [] };
const said = (chat) => textOf(last(chat));
const tools = (chat) => last(chat).parts.filter(ai.isToolUIPart);
const states = (chat) => tools(chat).map((part) => `${ai.getToolName(part)} ${part.state}`);
const waiting = (chat) => tools(chat).filter((part) => part.state === "approval-requested");
const says = (chat, text) => until(() => said(chat) === text && chat.status === "ready");

async function assertSameAsHistory(chat) {
  assert.equal(chat.error, undefined);
  assert.deepEqual(shop.plain(chat.messages), await history(chat.id));
}

test("text, reasoning and sources", async () => {
  const [chat, gate] = [tab(), newName()];
  const cited = [{ cite: "https://example.com/a" }, "!", { cite: "javascript:alert(1)" }];
  const sent = chat.sendMessage({ text: script([{ think: "Hm." }, "Hel", { gate }, "lo", ...cited]) });
  await until(() => said(chat) === "Hel");
  open(gate);
  await sent;
  const kinds = chat.lastMessage.parts.map((part) => part.text ?? part.url ?? part.type);
  assert.deepEqual(kinds, ["step-start", "Hm.", "Hello!", "https://example.com/a"]);
  await assertSameAsHistory(chat);
});

test("a hosted tool", async () => {
  const chat = tab();
  await chat.sendMessage({ text: script([{ search: "https://example.com/b" }, "Found."]) });
  assert.deepEqual(states(chat), ["web_search output-available"]);
  assert.equal(chat.lastMessage.parts.at(-1).url, "https://example.com/b");
  await assertSameAsHistory(chat);
});

test("tool calls, their progress and their failure", async () => {
  const [chat, wait] = [tab(), newName()];
  const calls = [calling("pack", { item: "tea", wait }), calling("crash")];
  const sent = chat.sendMessage({ text: script(calls, ["Done."]) });
  await until(() => tools(chat)[0]?.preliminary);
  assert.deepEqual(tools(chat)[0].output, { packing: "tea" });
  open(wait);
  await sent;
  assert.deepEqual(tools(chat)[0].output, { packed: "tea" });
  assert.equal(tools(chat)[1].errorText, "The tool failed.");
  assert.deepEqual([effects(), chat.asked, chat.posts.length], [["pack tea for Ada"], [], 1]);
  await assertSameAsHistory(chat);
});

test("calls whose ids are blank or repeated", async () => {
  const chat = tab();
  const pack = (item, id) => ({ ...calling("pack", { item }), id });
  await chat.sendMessage({ text: script([pack("a", "x"), pack("b", "")], [pack("c", "x")], ["."]) });
  assert.deepEqual(tools(chat).map((part) => part.output.packed), ["a", "b", "c"]);
  await assertSameAsHistory(chat);
});

test("a failed attempt's text is taken back", async () => {
  const [chat, gate] = [tab(), newName()];
  const attempt = [{ think: "No." }, "Wrong", calling("crash"), { gate }, { fail: "briefly" }];
  const sent = chat.sendMessage({ text: script([{ once: newName(), then: attempt }, "Right"]) });
  await until(() => said(chat) === "Wrong");
  open(gate);
  await sent;
  assert.deepEqual(chat.lastMessage.parts.map((part) => part.text), [undefined, "Right"]);
  await assertSameAsHistory(chat);
});

test("attachments", async () => {
  const chat = tab();
  const url = `data:image/png;base64,${shop.PNG}`;
  const files = [{ type: "file", mediaType: "image/png", filename: "dot.png", url }];
  await chat.sendMessage({ text: "recite", files });
  assert.equal(said(chat), "Shop. | image | recite");
  await assertSameAsHistory(chat);
});

test("an approval shows the guard's arguments, and holds the other calls", async () => {
  const chat = tab();
  const calls = [calling("refund", { cents: 5000 }), calling("pack", { item: "tea" })];
  await chat.sendMessage({ text: script(["One moment.", ...calls], ["Done."]) });
  assert.deepEqual([waiting(chat)[0].input, effects()], [{ cents: 1000 }, []]);
  await assertSameAsHistory(chat);
  await chat.addToolApprovalResponse({ id: waiting(chat)[0].approval.id, approved: true });
  await says(chat, "One moment.Done.");
  assert.deepEqual(effects().sort(), ["pack tea for Ada", "refund 1000"]);
  assert.equal(chat.posts.length, 2);
  await assertSameAsHistory(chat);
});

test("a denial, from a reloaded tab on another server", async () => {
  const first = tab();
  const replies = [[calling("pack", { item: "a" })], [calling("refund", { cents: 5 })]];
  await first.sendMessage({ text: script(...replies, [{ recite: true }]) });
  const chat = await reloaded(first.id, THERE);
  const { id } = waiting(chat)[0].approval;
  await chat.addToolApprovalResponse({ id, approved: false, reason: "Too little." });
  await until(() => said(chat).endsWith("denied: Too little.") && chat.status === "ready");
  assert.deepEqual(states(chat), ["pack output-available", "refund output-denied"]);
  assert.deepEqual(effects(), ["pack a for Ada"]);
  await assertSameAsHistory(chat);
});

test("a browser's tools, beside an approval and behind one", async () => {
  const outputs = {
    locate: { output: { city: "Oslo" } },
    paste: { state: "output-error", errorText: "It is empty." },
  };
  const chat = tab({ outputs });
  await chat.sendMessage({ text: script([calling("locate"), calling("paste")], [{ recite: 1 }]) });
  await until(() => chat.posts.length === 2 && chat.status === "ready");
  assert.deepEqual(chat.asked, ["locate"]);
  await chat.addToolApprovalResponse({ id: waiting(chat)[0].approval.id, approved: true });
  await until(() => said(chat) && chat.status === "ready");
  assert.match(said(chat), /^Shop\. \| \{"city": ?"Oslo"\} \| It is empty\.$/);
  assert.deepEqual([chat.asked, chat.posts.length], [["locate", "paste"], 4]);
  await assertSameAsHistory(chat);
});

test("a reloaded tab is asked to run a call that still waits", async () => {
  const first = tab();
  await first.sendMessage({ text: script([calling("locate")], [{ recite: true }]) });
  const chat = await reloaded(first.id, THERE, { locate: { output: "Oslo" } });
  await chat.resumeStream();
  await says(chat, "Shop. | Oslo");
  await assertSameAsHistory(chat);
});

test("a sub-agent's words, calls and approval", async () => {
  const chat = tab();
  const task = script(["Looking.", calling("refund", { cents: 7 })], ["Paid."]);
  await chat.sendMessage({ text: script([calling("clerk", { task })], ["Done."]) });
  const parentCallId = tools(chat)[0].toolCallId;
  assert.deepEqual(waiting(chat)[0].toolMetadata, { agent: "clerk", parentCallId });
  await assertSameAsHistory(chat);
  await chat.addToolApprovalResponse({ id: waiting(chat)[0].approval.id, approved: true });
  await says(chat, "Done.");
  const words = chat.lastMessage.parts.filter((part) => part.type === "data-sub-agent");
  assert.deepEqual(words.map((part) => part.data.text), ["Looking.", "Paid."]);
  assert.deepEqual(effects(), ["refund 7"]);
  await assertSameAsHistory(chat);
});

for (const [where, server] of Object.entries({ "the same server": HERE, another: THERE })) {
  test(`stop, on ${where}`, async () => {
    const chat = tab();
    const sent = chat.sendMessage({ text: script(["So far", { gate: newName() }]) });
    await until(() => said(chat) === "So far");
    assert.equal((await stop(chat.id, server)).status, 204);
    await sent;
    await assertSameAsHistory(chat);
    await chat.sendMessage({ text: "recite" });
    assert.equal(said(chat), "Shop. | So far | recite");
  });

  test(`a reload in mid-answer, on ${where}`, async () => {
    const [first, gate] = [tab(), newName()];
    const replies = [["A. ", calling("pack", { item: "a" })], ["B, ", { gate }, "C."]];
    first.sendMessage({ text: script(...replies) });
    await until(() => said(first) === "A. B, ");
    await first.stop();
    const chat = await reloaded(first.id, server);
    const resumed = chat.resumeStream();
    await until(() => chat.status === "streaming");
    await until(() => said(chat) === (server === HERE ? "A. B, " : "A. "));
    open(gate);
    await resumed;
    assert.deepEqual([said(chat), effects()], ["A. B, C.", ["pack a for Ada"]]);
    await assertSameAsHistory(chat);
  });

  test(`a second message steers the run, from ${where}`, async () => {
    const [first, wait] = [tab(), newName()];
    const sent = first.sendMessage({ text: script([calling("pack", { item: "a", wait })], ["No"]) });
    await reached(wait);
    await until(() => tools(first).length);
    const chat = server === HERE ? first : await reloaded(first.id, server);
    const steered = chat.sendMessage({ text: "Make it two." });
    while ((await history(chat.id)).length < 3);
    const third = await reloaded(chat.id, server);
    const late = await reloaded(chat.id, server);
    const resumed = third.resumeStream();
    open(wait);
    await Promise.all([sent, steered, resumed]);
    await late.resumeStream();
    await assertSameAsHistory(late);
    assert.deepEqual(chat.messages.map(textOf).slice(1), ["", "Make it two.", "Re: Make it two."]);
    await assertSameAsHistory(server === HERE ? chat : third);
  });
}

test("an answer that ends between the history and the stream is not missed", async () => {
  const [first, gate] = [tab(), newName()];
  const sent = first.sendMessage({ text: script([{ gate }, "Late."]) });
  await reached(gate);
  const chat = await reloaded(first.id, THERE);
  open(gate);
  await sent;
  await chat.resumeStream();
  assert.equal(said(chat), "Late.");
});

test("regenerate and edit", async () => {
  const chat = tab();
  await chat.sendMessage({ text: "one" });
  await chat.sendMessage({ text: script([{ once: newName(), then: ["Poor. "] }, "Good."]) });
  await chat.regenerate();
  assert.equal(said(chat), "Good.");
  await assertSameAsHistory(chat);
  await chat.sendMessage({ text: "three" });
  await chat.sendMessage({ text: "recite", messageId: chat.messages[2].id });
  assert.equal(said(chat), "Shop. | one | Re:  | one | recite");
  await assertSameAsHistory(chat);
  await chat.regenerate({ messageId: chat.messages[1].id });
  assert.deepEqual(chat.messages.map(textOf), ["one", "Re: one"]);
  await chat.sendMessage({ text: "uno", messageId: chat.messages[0].id });
  assert.deepEqual(chat.messages.map(textOf), ["uno", "Re: uno"]);
  await assertSameAsHistory(chat);
});

test("after an error, regenerate goes on without running a tool again", async () => {
  const chat = tab();
  const flaky = [{ once: newName(), then: ["Half", { fail: "for good" }] }, "Done."];
  await chat.sendMessage({ text: script([calling("pack", { item: "a" })], flaky) });
  assert.deepEqual([chat.error.message, said(chat)], ["The model could not answer.", ""]);
  await chat.regenerate();
  assert.deepEqual([said(chat), effects()], ["Done.", ["pack a for Ada"]]);
  await assertSameAsHistory(chat);
});

test("each request that is sent again has no further effect", async () => {
  const chat = tab();
  async function repeatAll() {
    const before = [await history(chat.id), effects()];
    const again = (post) => [HERE, THERE].map((server) => fetch(`${server}/chat/ai-sdk`, post));
    for (const response of await Promise.all(chat.posts.flatMap(again))) await response.text();
    assert.deepEqual([await history(chat.id), effects()], before);
  }
  await chat.sendMessage({ text: script([calling("refund", { cents: 5 })], ["Done."]) });
  await chat.addToolApprovalResponse({ id: waiting(chat)[0].approval.id, approved: true });
  await says(chat, "Done.");
  await chat.sendMessage({ text: "later" });
  await repeatAll();
  const text = script([calling("pack", { item: "a" })], ["Packed."]);
  await chat.sendMessage({ text, messageId: chat.messages[0].id });
  await repeatAll();
  await chat.regenerate({ messageId: chat.lastMessage.id });
  await repeatAll();
  assert.deepEqual(effects(), ["refund 5", "pack a for Ada", "pack a for Ada"]);
});
