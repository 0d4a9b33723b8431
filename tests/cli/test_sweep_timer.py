"""The estimate of a sweep's remaining time."""

from convformer.cli import sweep_timer


def test_sweep_timer_estimates_remaining_time(monkeypatch):
    clock, messages = [0], []
    monkeypatch.setattr(sweep_timer.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(sweep_timer.log, "info", lambda text, *args: messages.append(text % args))
    timer = sweep_timer.SweepTimer(job_count=7, device_count=2)
    timer.start_job("a")
    timer.start_job("failing")
    clock[0] = 60
    timer.finish_job("failing", succeeded=False)
    timer.start_job("b")
    clock[0] = 600
    timer.finish_job("a", succeeded=True)
    # Five jobs of 600 s, less the 540 s that "b" has run, on two devices: 1,230 s.
    assert messages == ["Sweep: about 20:30 left (jobs: 5)"]
