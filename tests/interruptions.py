"""Watching and interrupting the compiled loop."""

import signal
import threading
import time

from bayes_pips.experiments.loop import EpisodicRun


def before_each_stretch(monkeypatch, action):
    """Call `action(run, episodes)` before a run plays so many more."""
    play_through = EpisodicRun._play_through

    def watched(run, stops):
        action(run, stops[-1] - run.episodes)
        play_through(run, stops)

    monkeypatch.setattr(EpisodicRun, "_play_through", watched)


def watch_episodes(monkeypatch):
    """A list that receives the length of each stretch played."""
    stretches = []
    before_each_stretch(monkeypatch, lambda run, episodes: stretches.append(episodes))
    return stretches


def in_short_stretches(monkeypatch):
    monkeypatch.setattr("bayes_pips.experiments.loop.next_stretch", lambda *_: 10)
    monkeypatch.setattr("bayes_pips.experiments.runs.Setup.first_stretch", 10)


def press_ctrl_c(monkeypatch, after, when=lambda run: True):
    """Send this process one real SIGINT, once a run has played so many episodes."""
    once = threading.Lock()

    def interrupt(run, _):
        if run.episodes >= after and when(run) and once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if once.locked():
            time.sleep(0.02)

    in_short_stretches(monkeypatch)
    before_each_stretch(monkeypatch, interrupt)
