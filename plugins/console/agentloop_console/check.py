"""The `check` command: a short live trial of a provider, and a table that is safe to publish.

The table holds only our own words, numbers, and the names of the model and of error classes. A
provider's messages may quote an account, a host or a key, so those go to stderr alone.
"""

import platform
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import click

from agentloop import Agent, discovery, errors, hookimpl
from agentloop.client import Client
from agentloop.errors import ConfigurationError
from agentloop.provider import ModelRequest, Usage
from agentloop.summary import ConversationSummary
from agentloop.transcript import Charge
from agentloop_console import figures, trials
from agentloop_console.failures import error_message
from agentloop_console.inputs import load_env_files
from agentloop_console.options import open_client
from agentloop_console.terminal import as_json, is_interactive, note, one_line, reserved_stdout, say
from agentloop_console.trials import NotSeen, Trial, WrongAnswer

BAD_OUTCOMES = ("failed", "wrong answer")
_FATAL_ERRORS = (errors.AuthError, errors.InsufficientCredits, errors.ModelNotFound)


class Finding(NamedTuple):
    """A row of the table."""

    trial: str
    outcome: str
    detail: str = ""
    tokens: int = 0
    seconds: float = 0.0


class _OutOfCalls(errors.AgentLoopError):
    """A trial has made all the model calls that the user was told of."""


class _Meter:
    """Holds a trial to its calls and their allowance, and keeps the summaries of its runs."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens, self.calls_left = max_tokens, 0
        self.summaries: list[ConversationSummary] = []

    @hookimpl
    def prepare_request(self, request: ModelRequest) -> ModelRequest:
        if self.calls_left == 0:
            raise _OutOfCalls("The model had not finished after the trial's last model call.")
        self.calls_left -= 1
        # The loop would double it for a reply that was cut off.
        return request.model_copy(update={"max_tokens": self._max_tokens})

    @hookimpl
    def on_conversation_end(self, summary: ConversationSummary) -> None:
        self.summaries.append(summary)


def check(
    *,
    model: tuple[str, ...],
    only: tuple[str, ...],
    hosted: tuple[str, ...],
    env_file: tuple[str, ...],
    yes: bool,
    json: bool,
    **limits: Any,
) -> None:
    """Say what the trials may cost, run them, and print what came of them."""
    load_env_files(env_file)
    meter, names = _Meter(limits["max_tokens"]), model or [None]
    with reserved_stdout() as out, ExitStack() as stack:
        agents = [Agent(client=open_client(stack, name), hooks=[meter], **limits) for name in names]
        plans = [
            (agent, _plan(name, agents[place - 1] if len(agents) > 1 else None, only, hosted))
            for place, (name, agent) in enumerate(zip(names, agents, strict=True))
        ]
        for agent, plan in plans:
            note(_cost_warning(agent.client, plan, limits["max_tokens"]), fg="yellow")
        _confirm(yes)
        results = [(agent.client, list(_run_all(plan, agent, meter))) for agent, plan in plans]
        charges = [figures.estimated(figures.charge_of(each)) for each in meter.summaries]
        note(f"The check used {figures.spent_line(figures.total_of(charges))}.\n")
        say(as_json(_as_record(results)) if json else _as_markdown(results), file=out)
    if any(each.outcome in BAD_OUTCOMES for _, findings in results for each in findings):
        raise SystemExit(1)


def _plan(
    model: str | None, previous: Agent | None, only: Sequence[str], hosted: Sequence[str]
) -> list[Trial]:
    """The trials of one model. Of several, each also goes on from the `previous` one."""
    moved = Trial("switch-model", partial(trials.resumed_from, previous), 5)
    known = [*trials.TRIALS, moved, Trial("wrong-key", partial(trials.wrong_key, model))]
    if unknown := set(only) - {each.name for each in known}:
        names = ", ".join(each.name for each in known)
        raise ConfigurationError(f"There is no trial {min(unknown)!r}. They are: {names}.")
    if previous is None:
        if moved.name in only:
            raise ConfigurationError(f"The trial {moved.name} needs --model twice.")
        known.remove(moved)
    plan = [each for each in known if each.name in only or not only]
    for name in dict.fromkeys(hosted):
        tool = discovery.load("hosted_tools", name)()
        plan.append(Trial(tool.kind, partial(trials.hosted, tool), 3, 30_000, has_fees=True))
    return plan


def _cost_warning(client: Client, plan: list[Trial], max_tokens: int) -> str:
    """The worst case: each reply uses its whole allowance, and is sent back with later requests."""
    bounds = [
        Usage(input_tokens=trial.prompt_tokens + earlier * max_tokens, output_tokens=max_tokens)
        for trial in plan
        for earlier in range(trial.calls)
    ]
    charges = [Charge(provider=client.name, model=client.model, usage=each) for each in bounds]
    totals = figures.total_of(list(map(figures.estimated, charges)))
    price = "Its price is not known here."
    if totals.usd is not None:
        price = f"At list prices that is at most about {figures.dollars(totals.usd)}."
    if any(trial.has_fees for trial in plan):
        price += " Hosted tools have fees of their own, and may read more."
    return (
        f"This makes up to {figures.pluralize(len(bounds), 'call')} to "
        f"{one_line(f'{client.name}:{client.model}')}, apart from retries, with up to "
        f"{totals.usage.total_input_tokens:,} tokens in and {totals.usage.output_tokens:,} out. "
        f"{price}"
    )


def _confirm(yes: bool) -> None:
    if not (yes or is_interactive()):
        raise ConfigurationError("Nothing was sent. To accept that cost, give --yes.")
    if not yes:
        click.confirm("Go on, at your own cost?", abort=True, err=True)


def _run_all(plan: list[Trial], agent: Agent, meter: _Meter) -> Iterator[Finding]:
    """If the very first trial cannot reach the model, the others are not tried."""
    for number, trial in enumerate(plan):
        finding, error = _run(trial, agent, meter)
        style = {"fg": "red"} if finding.outcome in BAD_OUTCOMES else {}
        note(f"{trial.name}: {finding.outcome}", **style)
        if error and not isinstance(error, WrongAnswer | NotSeen):
            note(f"  {error_message(error)}")
        yield finding
        is_unreachable = isinstance(error, errors.ProviderError) and error.request_sent is False
        if number == 0 and (is_unreachable or isinstance(error, _FATAL_ERRORS)):
            yield from (Finding(each.name, "skipped") for each in plan[1:])
            return


def _run(trial: Trial, agent: Agent, meter: _Meter) -> tuple[Finding, Exception | None]:
    began, earlier_runs, error = time.monotonic(), len(meter.summaries), None
    meter.calls_left = trial.calls
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            trial.run(agent)
        except Exception as caught:  # a plugin's own fault is a finding too
            error = caught
    summaries = meter.summaries[earlier_runs:]
    outcome, detail = _judge(error)
    retries = sum(each.provider_retries for each in summaries)
    remarks = [
        detail,
        figures.pluralize(retries, "retry", "retries") if retries else "",
        "an option was left out" if any(w.category is errors.OptionIgnored for w in warned) else "",
    ]
    tokens, seconds = sum(each.spent.tokens for each in summaries), time.monotonic() - began
    detail = "; ".join(filter(None, remarks))
    return Finding(trial.name, outcome, detail, tokens, round(seconds, 1)), error


def _judge(error: Exception | None) -> tuple[str, str]:
    match error:
        case None:
            return "ok", ""
        case WrongAnswer():
            return "wrong answer", str(error)
        case NotSeen():
            return "not seen", str(error)
        case _OutOfCalls():
            return "wrong answer", "the model kept going past the trial's calls"
        case errors.OutputInvalid():
            return "wrong answer", "the output does not fit its schema"
        case ConfigurationError():
            return "unsupported", "refused before it was sent"
        case errors.ContextLengthExceeded():
            return "unsupported", "the context window is too small"
        case errors.ProviderError(status_code=code, phase=phase):
            facts = [
                type(error).__name__,
                f"HTTP {code}" if code else None,
                phase and f"phase {phase}",
            ]
            return "failed", ", ".join(filter(None, facts))
        case errors.LoopBudgetExceeded(status=status):
            return "failed", str(status)
    return "failed", type(error).__name__


def public_name(client: Client) -> str:
    """The model's name, without the folder, account or organisation that it may hold."""
    model = client.model.replace("\\", "/")
    if model.startswith("ft:"):
        model = ":".join(model.split(":")[:2])
    elif model.startswith(("arn:", ".", "~")) or model.count("/") > 1 or model.endswith(".gguf"):
        model = model.rpartition("/")[2]
    return one_line(f"{client.name}:{model}")


Results = list[tuple[Client, list[Finding]]]


def _versions() -> str:
    system = f"{platform.system()} {platform.machine()}"
    return f"agentloop {version('agentloop-core')}, Python {platform.python_version()}, {system}"


def _as_record(results: Results) -> dict[str, Any]:
    models = [
        {"model": public_name(client), "trials": [each._asdict() for each in findings]}
        for client, findings in results
    ]
    return {"versions": _versions(), "models": models}


def _as_markdown(results: Results) -> str:
    lines = [_versions()]
    for client, findings in results:
        rows: list[tuple[str, ...]] = [("Trial", "Outcome", "Tokens", "Seconds", "Detail")]
        rows += [(f.trial, f.outcome, f"{f.tokens:,}", f"{f.seconds}", f.detail) for f in findings]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, tuple("-" * width for width in widths))
        lines += ["", f"`{public_name(client).replace('`', '')}`", ""]
        lines += [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    return "\n".join(lines)
