import pytest

from glueq.experiment.loop import Experiment

from support import train_in_process


@pytest.fixture
def interrupted(monkeypatch):
    """Trains with TERM arriving every so many rounds, and resumes each time, to the end."""
    between_rounds = Experiment._between_vector_steps

    def train(rounds, **settings):
        seen, stops = [], 0

        def counting(self, **options):
            seen.append(None)
            # The last network's evaluation begins again after each stop, so it would never end.
            if len(seen) % rounds == 0 and not self._is_past_last_checkpoint:
                self._stop.request("TERM")
            between_rounds(self, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Experiment, "_between_vector_steps", counting)
            while True:
                try:
                    run = train_in_process(**settings, run_dir="broken", resume="auto")
                except SystemExit:
                    stops += 1
                else:
                    assert stops > 1
                    return run

    return train
