"""Watching and interrupting the compiled loop."""

import signal
import threading
import time

from bayes_pips.experiments.loop import EpisodicRun


def watch_episodes(monkeypatch):
    """A list that receives the length of each stretch played."""
    stretches, play_for = [], EpisodicRun._play_for

    def watched(run, episodes):
        stretches.append(episodes)
        play_for(run, episodes)

    monkeypatch.setattr(EpisodicRun, "_play_for", watched)
    return stretches


def press_ctrl_c(monkeypatch, after, when=lambda run: True):
    """Send this process one real SIGINT, once a run has played so many episodes. Stretches are kept short."""
    play_until, once = EpisodicRun.play_until, threading.Lock()

    def interrupted(run, episodes, advance):
        for goal in [*range(run.episodes + 10, episodes, 10), episodes]:
            play_until(run, goal, advance)
            if run.episodes >= after and when(run) and once.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            if once.locked():
                time.sleep(0.02)

    monkeypatch.setattr(EpisodicRun, "play_until", interrupted)
