import pytest

from runner import Counter, Schedule


def walk(counter):
    while not counter.finished:
        yield counter
        counter.advance()


def test_a_step_budget_that_ends_mid_epoch():
    counter = Counter(3, steps=7)
    seen = [
        (c.epoch, c.step_in_epoch, c.is_first_step_of_epoch, c.is_last_step_of_epoch)
        for c in walk(counter)
    ]
    whole = [(0, True, False), (1, False, False), (2, False, True)]
    assert seen == [(epoch, *row) for epoch in (0, 1) for row in whole] + [(2, 0, True, True)]
    assert (counter.step, counter.epoch, counter.total_epochs, counter.fraction) == (7, 2, 3, 1)


@pytest.mark.parametrize("budget", [{"epochs": 2}, {"steps": 6}])
def test_first_and_last_flags(budget):
    flags = ("is_first_step", "is_last_step", "is_first_epoch", "is_last_epoch")
    true_at = {
        flag: [c.step for c in walk(Counter(3, **budget)) if getattr(c, flag)] for flag in flags
    }
    assert list(true_at.values()) == [[0], [5], [0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("step", range(11))
def test_jumping_to_a_step_equals_walking_there(step):
    walked, jumped = Counter(4, steps=10), Counter(4, steps=10)
    for _ in range(step):
        walked.advance()
    jumped.start_at(step=step)
    assert vars(jumped) == vars(walked)
    assert jumped.fraction == step / 10
    assert jumped.next_step == step + 1


def test_start_at_an_epoch_and_reset():
    counter = Counter(4, epochs=5)
    counter.start_at(epoch=2)
    assert (counter.step, counter.every_n_epochs(2), counter.every_n_steps(3)) == (8, True, False)
    counter.reset()
    assert vars(counter) == vars(Counter(4, epochs=5))
    with pytest.raises(ValueError, match="outside the budget"):
        counter.start_at(epoch=6)


@pytest.mark.parametrize(
    ("schedule", "due"),
    [
        (Schedule(40, "step"), [40, 80]),
        (Schedule(20, "step", start=50), [50, 70, 90]),
        (Schedule(1, "epoch"), [30, 60, 90]),
        (Schedule(2, "epoch", start=1), [30, 90]),
        (Schedule(2.5, "minute"), [25, 50, 75, 100]),
        (Schedule(3, "minute", start=0.45), [5, 35, 65, 95]),
        (Schedule(1, "never"), []),
    ],
)
def test_when_a_schedule_is_due(schedule, due):
    counter, found = Counter(30, steps=100), []
    for step in range(1, 101):
        counter.advance()
        counter.minutes_before_step, counter.minutes = counter.minutes, step / 10
        found += [step] * schedule.is_due(counter)
    assert found == due


@pytest.mark.parametrize("wrong", [(0, "step"), (1.5, "epoch"), (1, "steps"), (1, "step", -1)])
def test_impossible_schedules(wrong):
    with pytest.raises(ValueError):
        Schedule(*wrong)
