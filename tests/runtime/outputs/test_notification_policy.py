"""Tests of the notification policy, with a fake clock."""

import json
import random
from itertools import pairwise

import pytest
from pydantic import TypeAdapter

from runtime.outputs import notification_policy as constants
from runtime.outputs.notification_policy import NotificationPolicy, PolicyState, StateChange

STATE_ADAPTER = TypeAdapter(PolicyState)


class PolicyDriver:
    """Polls a policy once per simulated second, and records what a target that is up would receive."""

    def __init__(self, repeat_s=600):
        self.time_s = 1000.0
        self.repeat_s = repeat_s
        self.is_target_up = True
        self.deliveries = []
        self.policy = NotificationPolicy(lambda: self.time_s)

    def set_state(self, state, subject="alarm/full"):
        self.policy.apply_change(subject, StateChange(state, f"{state} at {self.time_s:g}"))

    def advance_time(self, duration_s=1):
        """Return the reports that are delivered in the next `duration_s` seconds."""
        start_index = len(self.deliveries)
        for _ in range(duration_s):
            self.time_s += 1
            notification = self.policy.plan_notification(self.repeat_s)
            if notification and self.is_target_up:
                self.policy.confirm_delivery(notification)
                self.deliveries.append((self.time_s, notification))
        return [report for _, notification in self.deliveries[start_index:] for report in notification.reports]

    def advance_and_list_states(self, duration_s=1):
        return [report.change.state for report in self.advance_time(duration_s)]

    def restart_policy(self):
        state = STATE_ADAPTER.validate_python(json.loads(json.dumps(STATE_ADAPTER.dump_python(self.policy.state))))
        self.policy = NotificationPolicy(lambda: self.time_s, state)

    def reconcile_problems(self, problems):
        self.policy.reconcile_problems(problems, lambda subject: f"{subject} ended")


@pytest.mark.parametrize("final_state", ["acknowledged", "cleared", "inactive", "removed"])
def test_alarm_repeats_until_it_is_acknowledged_or_ends(final_state):
    driver = PolicyDriver(repeat_s=60)
    driver.set_state("raised")
    assert [report.is_reminder for report in driver.advance_time(130)] == [False, True, True]
    driver.set_state(final_state)
    assert driver.advance_and_list_states(300) == [final_state]


def test_reminders_share_one_message_and_can_be_disabled():
    for repeat_s, expected_report_counts in ((60, [1, 1, 2, 2]), (0, [1, 1])):
        driver = PolicyDriver(repeat_s)
        for subject in ("alarm/a", "alarm/b"):
            driver.set_state("raised", subject)
            driver.advance_time(20)
        driver.advance_time(100)
        assert [len(notification.reports) for _, notification in driver.deliveries] == expected_report_counts


def test_flapping_alarm_sends_few_messages_and_ends_with_its_final_state():
    driver = PolicyDriver(repeat_s=0)
    for _ in range(100):
        for state in ("raised", "cleared"):
            driver.set_state(state)
            driver.advance_time(3)
    assert [notification.reports[0].change.state for _, notification in driver.deliveries] == [
        "raised",
        "cleared",
        "raised",
    ]
    (report,) = driver.advance_time(30)
    assert (report.change.state, report.onset_count, report.is_late) == ("cleared", 98, False)


def test_alarm_that_flaps_between_polls_does_not_flood():
    driver = PolicyDriver(repeat_s=0)
    for _ in range(100):
        driver.set_state("raised")
        driver.set_state("cleared")
        driver.advance_time()
    driver.advance_time(30)
    reports = [notification.reports[0] for _, notification in driver.deliveries]
    assert [report.change.state for report in reports] == ["cleared", "raised", "cleared"]
    assert reports[0].missed_onset.state == "raised"


def test_long_outage_and_restart_end_in_one_late_message():
    driver = PolicyDriver(repeat_s=60)
    driver.is_target_up = False
    for number in range(50):
        for state in ("raised", "cleared"):
            driver.set_state(state)
            driver.advance_time(100)
        driver.policy.add_note("title", str(number))
    driver.set_state("raised", "alarm/other")
    driver.restart_policy()
    driver.is_target_up = True
    current, missed = driver.advance_time(30)
    ((_, notification),) = driver.deliveries
    assert (current.subject, missed.change.state, missed.onset_count) == ("alarm/other", "cleared", 50)
    assert missed.missed_onset.state == "raised"
    assert notification.is_late
    assert (notification.note_count, notification.notes[-1].text) == (50, "49")
    assert len(notification.notes) == constants.MAX_NOTES


def test_unknown_is_reported_only_if_it_lasts():
    driver = PolicyDriver()
    for duration_s, expected_states in ((59, []), (61, ["unknown", "known"])):
        driver.set_state("unknown", "evaluation/full")
        states = driver.advance_and_list_states(duration_s)
        driver.set_state("known", "evaluation/full")
        assert states + driver.advance_and_list_states(100) == expected_states


def test_notes_are_rate_limited_and_none_is_lost_during_a_delivery():
    driver = PolicyDriver()
    driver.policy.add_note("title", "first")
    notification = driver.policy.plan_notification(0)
    driver.policy.add_note("title", "second")
    driver.policy.confirm_delivery(notification)
    driver.advance_time(constants.NOTE_INTERVAL_S - 1)
    assert not driver.deliveries
    driver.advance_time()
    assert [note.text for note in driver.deliveries[0][1].notes] == ["second"]


def test_final_plan_includes_held_recovery():
    driver = PolicyDriver()
    for state in ("raised", "cleared", "raised", "cleared"):
        driver.set_state(state)
        driver.advance_time()
    assert driver.policy.plan_notification(0) is None
    assert driver.policy.plan_notification(0, is_final=True).reports[0].change.state == "cleared"


def test_snapshot_adds_renames_and_ends_problems():
    driver = PolicyDriver(repeat_s=60)
    change = StateChange("raised", "from the snapshot", raised_unix_s=5.0)
    driver.reconcile_problems({"alarm/full": change})
    assert driver.advance_and_list_states(10) == ["raised"]
    driver.reconcile_problems({"alarm/crowded": change})
    assert [(report.subject, report.is_reminder) for report in driver.advance_time(60)] == [("alarm/crowded", True)]
    driver.reconcile_problems({})
    assert [report.change.text for report in driver.advance_time(200)] == ["alarm/crowded ended"]
    driver.time_s += constants.FLAP_WINDOW_S
    driver.reconcile_problems({})
    assert driver.policy.state == PolicyState()


def test_lagging_snapshot_does_not_undo_an_event():
    driver = PolicyDriver()
    driver.set_state("raised")
    driver.reconcile_problems({})
    assert driver.advance_and_list_states() == ["raised"]
    driver.set_state("cleared")
    driver.reconcile_problems({"alarm/full": StateChange("raised", "outdated")})
    assert driver.advance_and_list_states(3) == ["cleared"]


def test_clock_that_is_set_back_during_a_restart_does_not_suspend_reminders():
    driver = PolicyDriver(repeat_s=60)
    driver.time_s = 1.8e9
    driver.set_state("raised")
    driver.advance_time()
    driver.time_s = 0
    driver.restart_policy()
    assert driver.advance_and_list_states(60) == ["raised"]


@pytest.mark.parametrize("seed", range(12))
def test_random_history_never_hides_an_alarm_floods_or_ends_in_a_wrong_state(seed):
    generator = random.Random(seed)
    driver = PolicyDriver(repeat_s=0)
    true_states = dict.fromkeys(("alarm/a", "alarm/b"), "cleared")
    believed_states, unreported_subjects = dict(true_states), set()
    delivery_times_s = {subject: [] for subject in true_states}
    change_probability = generator.choice((0.002, 0.02, 0.4))

    def change_states():
        for subject, state in true_states.items():
            if generator.random() < change_probability:
                is_acknowledged = state == "raised" and generator.random() < 0.2
                new_state = "raised" if state == "cleared" else "acknowledged" if is_acknowledged else "cleared"
                true_states[subject] = new_state
                driver.set_state(new_state, subject)
                if new_state == "raised" and believed_states[subject] == "cleared":
                    unreported_subjects.add(subject)

    for step_index in range(5000):
        is_active = step_index < 4000
        driver.time_s += 1
        if generator.random() < 0.005 or not is_active:
            driver.is_target_up = not driver.is_target_up or not is_active
        if generator.random() < 0.002:
            driver.restart_policy()
        if is_active:
            change_states()
        notification = driver.policy.plan_notification(0)
        if not driver.is_target_up:
            continue
        for report in notification.reports if notification else ():
            if believed_states[report.subject] == "cleared":
                delivery_times_s[report.subject].append(driver.time_s)
            believed_states[report.subject] = report.change.state
            unreported_subjects.discard(report.subject)
        assert not unreported_subjects
        assert all(believed_states[subject] == state for subject, state in true_states.items() if state != "cleared")
        if notification:
            if is_active:
                change_states()  # This happens while the message is being sent.
            driver.policy.confirm_delivery(notification)

    assert believed_states == true_states
    for times_s in delivery_times_s.values():
        gaps_s = [later_s - earlier_s for earlier_s, later_s in pairwise(times_s)]
        assert all(sum(gaps_s[index : index + 8]) > constants.FLAP_WINDOW_S for index in range(len(gaps_s) - 7))
