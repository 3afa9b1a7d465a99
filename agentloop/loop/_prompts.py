"""How the user's messages get into a conversation. Each passes the `before_prompt` guards first."""

from typing import Any, cast

from agentloop.decisions import Deny
from agentloop.errors import Blocked, ConfigurationError
from agentloop.events import MessageRead
from agentloop.hooks import BeforePrompt, CheckOutput
from agentloop.loop._run import Run
from agentloop.record import Json
from agentloop.tools import saved_output_spec
from agentloop.transcript import BudgetStart, Identity, Message, Note

OUTPUT_NOTE = "output"


def admitted(verdict: Message | Deny) -> Message:
    """The message as the guards left it. Raises `Blocked` if they denied it."""
    if isinstance(verdict, Deny):
        raise Blocked.of("prompt", verdict.reason)
    return verdict


async def guard_given(run: Run) -> bool:
    """Guard what the caller put in the transcript, before the store sees it.

    A denied message is taken out, unless the model has answered it. Returns whether the transcript
    has a new prompt.
    """
    transcript = run.transcript
    new_prompts = transcript.take_in()
    queued = list(range(len(transcript.inbox)))
    for messages, places in (transcript.messages, new_prompts), (transcript.inbox, queued):
        for place in places:
            verdict = await run.runtime.decide(BeforePrompt(messages[place]))
            run.check_time()
            if isinstance(verdict, Deny) and all(each.role == "user" for each in messages[place:]):
                del messages[place]
            messages[place] = admitted(verdict)
    transcript.accepted = len(transcript.messages)
    return bool(new_prompts or (queued and not transcript.messages))


async def add_prompt(run: Run, prompt: Message) -> bool:
    """Add the run's prompt, unless an earlier try has added it. Say whether it is new."""
    if run.transcript.has_message(prompt.id):
        run.prompt, run.retried = None, prompt.id
        return False
    verdict = await run.runtime.decide(BeforePrompt(prompt))
    run.check_time()
    run.prompt = None
    prompt = admitted(verdict)
    for entry in run.transcript.closing_entries():
        run.record(entry)
    run.record(prompt)
    return True


def remember_output(run: Run, has_new_prompt: bool) -> None:
    """A prompt's answer stays typed when a run without `output_type` takes it up midway."""
    transcript, output = run.transcript, run.output
    saved: Any = transcript.notes.get(OUTPUT_NOTE)
    if output or has_new_prompt:
        wanted = output and {"schema": output.schema.json_schema, "wrapped": output.wrapped}
        if wanted != saved:
            run.record(Note(key=OUTPUT_NOTE, value=cast(Json | None, wanted)))
    elif saved and all(last.role == "user" or last.tool_calls for last in transcript.messages[-1:]):
        if CheckOutput.hook in run.runtime.hook_names:
            raise ConfigurationError(
                "This prompt was given an output_type, and a check_output hook expects its answer "
                "as one. Go on with the same output_type."
            )
        run.output = saved_output_spec(saved["schema"], saved["wrapped"])


def start_budget(run: Run) -> None:
    """Have a limit that is per run count from here."""
    if run.transcript.budget_start < len(run.transcript.charges):
        run.record(BudgetStart())


def read_inbox(run: Run) -> None:
    """Move the messages that were sent to the run into the conversation."""
    for message in list(run.transcript.inbox):
        run.record(message)
        run.emit(MessageRead(message))


def keep_unsent(run: Run) -> None:
    """Leave a failed run's prompt in its transcript, where the next run finds and guards it."""
    if run.prompt and run.stage == "open":
        run.transcript.add_user_message(run.prompt)
    elif run.prompt and run.stage == "held":  # what the store has must come first
        identified = run.prompt.id or run.runtime.new_id()
        run.transcript.inbox.append(Message.from_prompt(run.prompt, id=identified))
        run.transcript.identity = run.transcript.identity or identity_of(run)


def identity_of(run: Run) -> Identity:
    """What a transcript keeps of the run that begins it."""
    names = run.context.model_dump(include={"conversation_id", "agent_name", "parent_id"})
    return Identity(**names)
