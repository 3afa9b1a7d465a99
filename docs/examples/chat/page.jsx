import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
} from "ai";
import { createRoot } from "react-dom/client";

const API = "/chat/ai-sdk";

// The chat's id is in the address, so a reload finds the same chat.
if (!location.hash) history.replaceState(null, "", `#${crypto.randomUUID()}`);
const id = encodeURIComponent(location.hash.slice(1));

// A refusal's body is {"error": "..."}, which the transport would show as raw JSON.
async function request(...args) {
  const response = await fetch(...args);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error ?? `The server answered with ${response.status}.`);
}

const transport = new DefaultChatTransport({
  api: API,
  fetch: request,
  // The server has the history. It reads the last message, and any decisions in the one before.
  prepareSendMessagesRequest: ({ id, messages, trigger, messageId }) => ({
    body: { id, messages: messages.slice(-2), trigger, messageId },
  }),
});

function Chat({ stored }) {
  const chat = useChat({
    id,
    transport,
    messages: stored,
    resume: true,
    sendAutomaticallyWhen: (state) =>
      lastAssistantMessageIsCompleteWithApprovalResponses(state) ||
      lastAssistantMessageIsCompleteWithToolCalls(state),
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      if (toolName === "time_zone") {
        const output = Intl.DateTimeFormat().resolvedOptions().timeZone;
        chat.addToolOutput({ tool: toolName, toolCallId, output });
      }
    },
  });
  const isBusy = chat.status === "submitted" || chat.status === "streaming";
  const regenerate = () => chat.regenerate({ messageId: chat.messages.at(-1).id });
  // chat.stop() would only close the connection, and the run would go on.
  const stop = () => fetch(`${API}/${id}/stop`, { method: "POST" });

  function send(event) {
    event.preventDefault();
    chat.sendMessage({ text: new FormData(event.target).get("text") });
    event.target.reset();
  }

  return (
    <>
      <main>
        {chat.messages.map((message) => (
          <article key={message.id} className={message.role}>
            {message.parts.map((part, index) => (
              <Part key={index} part={part} decide={chat.addToolApprovalResponse} />
            ))}
          </article>
        ))}
        {chat.error && <p role="alert">{chat.error.message}</p>}
      </main>
      <form onSubmit={send}>
        <input name="text" aria-label="Message" placeholder="Message" autoComplete="off" required />
        <button className="primary">Send</button>
        {isBusy && <button type="button" onClick={stop}>Stop</button>}
        {!isBusy && chat.messages.length > 0 && (
          <button type="button" onClick={regenerate}>Regenerate</button>
        )}
      </form>
    </>
  );
}

function Part({ part, decide }) {
  if (part.type === "text" || part.type === "reasoning") {
    return <p className={part.type}>{part.text}</p>;
  }
  if (part.type === "source-url") return <a href={part.url}>{part.title ?? part.url}</a>;
  if (!isToolUIPart(part)) return null;
  const answer = (approved) => () => decide({ id: part.approval.id, approved });
  const output = typeof part.output === "string" ? part.output : JSON.stringify(part.output);
  return (
    <div className="tool">
      <code><b>{getToolName(part)}</b> {JSON.stringify(part.input)}</code>
      {part.state === "approval-requested" ? (
        <div>
          <button className="primary" onClick={answer(true)}>Approve</button>
          <button onClick={answer(false)}>Deny</button>
        </div>
      ) : (
        <samp>{part.state === "output-denied" ? "Denied." : (part.errorText ?? output ?? "…")}</samp>
      )}
    </div>
  );
}

const root = createRoot(document.getElementById("chat"));
request(`${API}/${id}/messages`)
  .then((response) => response.json())
  .then((stored) => root.render(<Chat stored={stored} />))
  .catch((error) => root.render(<p role="alert">{error.message}</p>));
