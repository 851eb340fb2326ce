"""`Checkpoints` against a dict: every listed step loads, and is what was saved under its number."""

import tempfile
import threading
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import archiver
from archiver.checkpoints import Best, Every, Latest
from tests.checkpoints.lines import at_line, ctrl_c, listed, state_of, value_of

STEPS, LOSSES = st.integers(0, 6), st.integers(0, 3)


class Run(RuleBasedStateMachine):
    @initialize(
        latest=st.integers(1, 3),
        format=st.sampled_from(["directory", "zip"]),
        incremental=st.booleans(),
    )
    def begin(self, latest, **options):
        self.folder, self.latest, self.options = tempfile.TemporaryDirectory(), latest, options
        self.saved = {}  # Each step's value and loss, in the order of the commits.
        self.value = 0
        self.checkpoints = self.open()

    def open(self):
        keep = [Latest(self.latest), Best(1, "loss"), Every(5)]
        return archiver.Checkpoints(self.folder.name, keep, durable=False, **self.options)

    def new_value(self):
        self.value += 1
        return self.value

    def note(self, step, value, loss):
        self.saved.pop(step, None)
        self.saved[step] = value, loss

    def retain(self):
        kept = {*list(self.saved)[-self.latest :], self.best(), 0, 5}
        self.saved = {step: each for step, each in self.saved.items() if step in kept}

    def best(self):
        return min(self.saved, key=lambda step: self.saved[step][1], default=None)

    def call_save(self, step, value, loss, background):
        state = state_of(value)
        self.checkpoints.save(step, state, metrics={"loss": loss}, background=background)
        state["a"][:] = -1  # Training goes on.

    @rule(step=STEPS, loss=LOSSES, background=st.booleans())
    def save(self, step, loss, background):
        self.call_save(step, self.new_value(), loss, background)
        self.note(step, self.value, loss)
        self.retain()

    @rule(step=STEPS, background=st.booleans())
    def fail_to_save(self, step, background):
        with pytest.raises(archiver.UnpicklableError):
            self.checkpoints.save(step, [state_of(0), threading.Lock()], background=background)

    @rule(steps=st.sets(STEPS, min_size=2, max_size=3), loss=LOSSES, background=st.booleans())
    def save_from_threads(self, steps, loss, background):
        order = []

        class Turn:
            """It is walked during its save's turn, and so learns the order."""

            def __init__(self, step):
                self.step = step

            def __reduce__(self):
                order.append(self.step)
                return complex, (0.0, 0.0)

        def save(step):
            state = state_of(values[step]) | {"turn": Turn(step)}
            self.checkpoints.save(step, state, metrics={"loss": loss}, background=background)

        values = {step: self.new_value() for step in sorted(steps)}
        threads = [threading.Thread(target=save, args=[step]) for step in values]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(order) == sorted(steps)
        for step in order:
            self.note(step, values[step], loss)
            self.retain()

    @rule(step=STEPS, loss=LOSSES, background=st.booleans(), line=st.integers(1, 2500))
    def interrupt_a_save(self, step, loss, background, line):
        value = self.new_value()
        with suppress(KeyboardInterrupt):
            at_line(line, ctrl_c, lambda: self.call_save(step, value, loss, background))
        if listed(self.checkpoints).get(step) == value:
            self.note(step, value, loss)
        self.prune()

    @rule()
    def prune(self):
        self.checkpoints.prune()
        self.retain()

    @rule()
    def restart(self):
        self.checkpoints.close()
        self.checkpoints = self.open()

    @rule()  # As an invariant, this would end each background save before the next rule.
    def check(self):
        values = {step: value for step, (value, _) in self.saved.items()}
        assert listed(self.checkpoints) == values
        assert self.checkpoints.best("loss") == self.best()
        found = self.checkpoints.restore()
        assert ([(found[0], value_of(found[1]))] if found else []) == list(values.items())[-1:]

    def teardown(self):
        if hasattr(self, "folder"):
            with self.folder, self.checkpoints:
                self.check()


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=12, stateful_step_count=15)
