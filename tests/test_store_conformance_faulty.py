"""Each check of the stores' conformance suite fails a store that has the fault it looks for."""

import inspect
from functools import partial

import faulty_stores as faults
import pytest

from agentloop.testing import MODES
from agentloop.testing.conformance import DatabaseStoreConformance

PLANTED = [
    ("every_kind_of_entry_comes_back_in_order", faults.DropsNotes),
    ("ids_stay_text_and_apart", faults.IgnoresCase),
    ("an_append_stores_all_or_nothing", faults.WritesOneByOne),
    ("a_claim_holds_until_it_is_released", faults.TakesOverLiveClaims),
    ("a_released_claim_cannot_write", faults.HidesALostClaim),
    ("runs_that_race_take_turns", faults.SharesClaims),
    ("a_killed_process_loses_its_claim_and_no_entry", faults.NeverLapses),
    ("a_killed_process_loses_its_claim_and_no_entry", faults.WritesLater),
    ("a_frozen_process_keeps_its_claim_or_cannot_write", faults.SharesClaims),
    ("a_call_waits_for_its_decision_and_runs_once", faults.DropsPauses),
    ("a_call_waits_for_its_decision_and_runs_once", faults.DropsCharges),
    ("a_conversation_is_loaded_with_each_summary", faults.ReversesSummaries),
    ("a_live_run_can_be_followed", faults.RepeatsAnEntry),
    ("a_listing_describes_and_filters", faults.IgnoresCorrelation),
    ("a_listing_filters_by_the_beginning_of_the_id", faults.IgnoresThePrefix),
    ("after_a_handoff_a_listing_names_the_model_that_answers", faults.ListsTheFirstModel),
    ("pages_skip_nothing_while_conversations_are_deleted", faults.IgnoresBefore),
    ("a_mistyped_id_leaves_nothing_behind", faults.ContainsAll),
    ("a_refused_resume_leaves_the_listing_as_it_was", faults.ListsTheLastSummary),
    ("deleting_takes_the_sub_agents_too_or_nothing", faults.DeletesTheParentAlone),
    ("a_message_is_guarded_and_stored_when_send_returns", faults.HidesRefusals),
    ("with_no_live_run_nothing_is_sent_or_cancelled", faults.HidesRefusals),
    ("another_process_is_steered_and_cancelled", faults.SendsNothing),
    ("a_killed_run_is_interrupted_and_can_be_recovered", faults.HidesRefusals),
]


def test_every_check_has_a_planted_fault():
    checks = {name for name in dir(DatabaseStoreConformance) if name.startswith("test_")}
    assert checks == {f"test_{name}" for name, _ in PLANTED}


@pytest.mark.parametrize(("name", "faulty"), PLANTED)
def test_a_planted_fault_fails_its_check(tmp_path, name, faulty):
    check = getattr(DatabaseStoreConformance(), f"test_{name}")
    opener = partial(faulty, tmp_path / "agent.db")
    with opener() as store, opener() as other:
        fixtures = {"opener": opener, "store": store, "other": other, "mode": MODES[0]}
        with pytest.raises((AssertionError, pytest.fail.Exception)) as caught:
            check(**{each: fixtures[each] for each in inspect.signature(check).parameters})
    assert not str(caught.value).startswith("Timeout")  # which pytest-timeout raises
