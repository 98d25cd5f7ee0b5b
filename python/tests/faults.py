"""Kills and freezes ranks at random moments of training with swaps, and checks that no weight is lost.

    python faults.py FAULTS [JOBS AT ONCE] [FIRST SEED]

Each job is a group of processes on the CPU, forked from this one. Every rank also trains all experts by itself, and
compares the copies that it holds with those after every step and every recovery.
"""

import collections
import enum
import gc
import mmap
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.distributed as dist

import shunter
from shunter import _exchange

RANKS, EXPERTS, WIDTH = 5, 6, 8
FAULTS_PER_JOB = 4
TIMEOUT = 6
# A job that makes no step for this long has hung, even on a machine that is far too busy.
PATIENCE = 300
MOST_FAILURES = 10
# On a busy machine, set-up can outlast the timeout. Such a job shows nothing, and another takes its place.
MOST_FALSE_STARTS = 100
EXCLUDED, FALSE_START = 3, 4


class Stage(enum.IntEnum):
    START = 0
    SWAP = 1
    LAYER = 2
    SUM = 3
    RECOVERY = 4


class FalseStart(Exception):
    pass


class Trainer:
    def __init__(self, seed, show):
        self.seed, self.show, self.steps = seed, show, 0
        self.group = shunter.ExpertGroup(EXPERTS)
        self.seating = self.group.seat(shunter.Placement.default(EXPERTS, RANKS), seats=EXPERTS)
        self.whole = torch.arange(1.0, 1 + EXPERTS * WIDTH).view(EXPERTS, WIDTH).requires_grad_()
        self.mine = torch.zeros(EXPERTS, WIDTH, requires_grad=True)
        self.optimizer = torch.optim.SGD([self.mine, self.whole], lr=0.25, momentum=0.5)
        for tensor in self.mine, self.whole:
            self.optimizer.state[tensor]["momentum_buffer"] = torch.ones(EXPERTS, WIDTH)
        self.load(self.seating.local_experts)

    def pairs(self):
        momenta = (self.optimizer.state[tensor]["momentum_buffer"] for tensor in (self.mine, self.whole))
        return (self.mine.detach(), self.whole.detach()), tuple(momenta)

    def load(self, experts):
        for expert in experts:
            for mine, whole in self.pairs():
                mine[self.seating.local_experts.index(expert)] = whole[expert]

    def check(self, spared=()):
        for seat, expert in enumerate(self.seating.local_experts):
            for mine, whole in self.pairs():
                assert expert in spared or torch.equal(mine[seat], whole[expert]), f"expert {expert} is lost"

    def held(self):
        lost = self.group.lost()
        return [() if rank in lost else experts for rank, experts in enumerate(self.seating.placement.ranks)]

    def swap(self):
        dice, lost = random.Random(f"{self.seed} {self.steps}"), self.group.lost()
        living, ranks = [rank for rank in range(RANKS) if rank not in lost], [[] for _ in range(RANKS)]
        for expert in dice.sample(range(EXPERTS), EXPERTS):
            for rank in dice.sample(living, min(dice.randint(1, 3), len(living))):
                ranks[rank].append(expert)
        # Only an expert whose every copy was on a lost rank may have to be loaded again.
        self.orphans |= set(range(EXPERTS)).difference(*self.held())
        missing = self.seating.swap(shunter.Placement(EXPERTS, ranks), [self.mine], self.optimizer)
        assert self.orphans.issuperset(missing), f"the experts {missing} are lost"
        self.load(missing)
        self.check()

    def layer(self):
        x = torch.full((EXPERTS, WIDTH), 1.0 + self.group.rank, dtype=torch.bfloat16)
        routed = self.group.dispatch(x, torch.arange(EXPERTS)[:, None], torch.ones(EXPERTS, 1), seating=self.seating)
        assert torch.equal(self.group.combine(routed.rows, routed), x)
        # However many copies an expert has, their gradients add up to the same.
        self.whole.grad = (torch.arange(EXPERTS)[:, None] + torch.arange(WIDTH) + self.steps) % 5 - 2.0
        self.mine.grad, held = torch.ones(EXPERTS, WIDTH), self.held()
        for seat, expert in enumerate(self.seating.local_experts):
            first, *others = (rank for rank in range(RANKS) if expert in held[rank])
            if first == self.group.rank:
                self.mine.grad[seat] = self.whole.grad[expert] - len(others)

    def finish_step(self):
        if self.seating.steps > self.steps:
            self.optimizer.step()
            self.steps += 1
            self.orphans = set()
        self.optimizer.zero_grad()
        self.check(spared=self.orphans)

    def recover(self):
        """Returns whether this rank goes on."""
        while True:
            try:
                self.group.recover()
                return True
            except shunter.BrokenError as error:
                if error.cause == "excluded":
                    return False
                time.sleep(0.2)

    def train(self):
        self.orphans, recovered = set(), False
        while True:
            try:
                self.show(Stage.SWAP, self.steps)
                if recovered:
                    state = self.steps, self.seating.placement, self.group.lost()
                    _exchange.agree(self.group._calls, f"their state, which is {state} here", state)
                recovered = False
                self.swap()
                self.show(Stage.LAYER, self.steps)
                self.layer()
                self.show(Stage.SUM, self.steps)
                self.seating.sum_gradients([self.mine])
            except shunter.BrokenError as error:
                assert error.cause and error.ranks, error
                self.show(Stage.RECOVERY, self.steps)
                if not (recovered := self.recover()):
                    return self.check(spared=self.orphans)
            self.finish_step()


class Job:
    """Starts the ranks, and injects faults."""

    def __init__(self, seed, folder):
        self.dice, self.injected = random.Random(seed), []
        # Each rank shows its stage and its steps here.
        self.progress = memoryview(mmap.mmap(-1, 16 * RANKS)).cast("q")
        self.pids, self.thaws, self.killed = {}, {}, set()
        per_node = self.dice.choice([RANKS, 3])
        for rank in range(RANKS):
            self.pids[rank] = os.fork() or self.run_rank(rank, seed, per_node, folder)

    def run_rank(self, rank, seed, per_node, folder):
        def show(stage, steps):
            self.progress[rank], self.progress[RANKS + rank] = stage, steps

        try:
            os.environ["SHUNTER_RANKS_PER_NODE"] = str(per_node)
            os.dup2(os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
            try:
                trainer = Trainer(seed, show)
            except shunter.ShunterError:
                os.write(2, f"rank {rank}: {traceback.format_exc()}".encode())
                os._exit(FALSE_START)
            trainer.train()
            os._exit(EXCLUDED)
        except BaseException:
            os.write(2, f"rank {rank}: {traceback.format_exc()}".encode())
        finally:
            os._exit(1)

    def watch(self, done):
        """Thaws and reaps ranks until something is true, or none is left."""
        deadline = time.monotonic() + PATIENCE
        while self.pids and not done():
            assert time.monotonic() < deadline, f"the job hangs, with the stages and steps {self.progress.tolist()}"
            for rank, pid in list(self.pids.items()):
                left_behind = max(self.progress[RANKS:]) > self.progress[RANKS + rank] + 2
                if rank in self.thaws and (left_behind or self.thaws[rank] < time.monotonic()):
                    del self.thaws[rank]
                    os.kill(pid, signal.SIGCONT)
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    del self.pids[rank]
                    code = os.waitstatus_to_exitcode(status)
                    if code == FALSE_START and not self.injected:
                        raise FalseStart
                    assert code == EXCLUDED or (rank in self.killed and code < 0), f"rank {rank} ended with {code}"
            time.sleep(0.01)

    def await_steps(self, count):
        goal = max(self.progress[RANKS:]) + count
        self.watch(lambda: all(self.progress[RANKS + rank] >= goal for rank in self.pids))

    def inject(self):
        if self.injected and self.dice.random() < 0.5:
            # This one is meant for the recovery from the last, if that comes to one.
            goal = max(self.progress[RANKS:]) + 2
            self.watch(
                lambda: any(self.progress[r] == Stage.RECOVERY or self.progress[RANKS + r] > goal for r in self.pids)
            )
        else:
            self.await_steps(1)
            # However long a step takes, this spreads the faults over its stages.
            stage, goal = self.dice.choice([Stage.SWAP, Stage.LAYER, Stage.SUM]), max(self.progress[RANKS:]) + 2
            self.watch(lambda: any(self.progress[r] == stage or self.progress[RANKS + r] > goal for r in self.pids))
        time.sleep(10 ** self.dice.uniform(-4, -1))
        running = sorted(set(self.pids) - self.killed - set(self.thaws))
        if len(running) < 2:
            return
        rank, kind = self.dice.choice(running), self.dice.choice(["kill", "freeze"])
        os.kill(self.pids[rank], signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        self.injected.append(f"{kind} in {Stage(self.progress[rank]).name.lower()}")
        if kind == "kill":
            self.killed.add(rank)
        else:
            self.thaws[rank] = time.monotonic() + self.dice.uniform(0, TIMEOUT + 10)

    def stop(self):
        for pid in self.pids.values():
            os.kill(pid, signal.SIGKILL)
        for pid in self.pids.values():
            os.waitpid(pid, 0)


def play(seed):
    """Returns the faults of one job, or None after a false start, and what went wrong, if anything."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(seed, folder)
        try:
            for _ in range(FAULTS_PER_JOB):
                job.inject()
            job.await_steps(2)
        except FalseStart:
            return None, Path(folder, "log").read_text()
        except AssertionError as error:
            return job.injected, f"seed {seed}, after {job.injected}: {error}\n{Path(folder, 'log').read_text()}"
        finally:
            job.stop()
    return job.injected, None


def main(faults, at_once=4, seed=0):
    os.environ.update(SHUNTER_DEVICE="cpu", SHUNTER_HEAP="16MiB", SHUNTER_TIMEOUT=f"{TIMEOUT}s", SHUNTER_TRACE="off")
    torch.set_num_threads(1)
    # The first optimizer imports much of PyTorch, which the ranks then inherit.
    torch.optim.SGD([torch.zeros(1)]).step()
    gc.freeze()
    injected, failures, false_starts, jobs = collections.Counter(), 0, 0, set()
    with ProcessPoolExecutor(at_once, get_context("fork")) as pool:
        while True:
            wanted = faults - injected.total() if failures < MOST_FAILURES else 0
            while len(jobs) < at_once and FAULTS_PER_JOB * len(jobs) < wanted:
                jobs.add(pool.submit(play, seed := seed + 1))
            if not jobs:
                break
            done, jobs = wait(jobs, return_when=FIRST_COMPLETED)
            for faults_of_job, failure in (job.result() for job in done):
                if faults_of_job is None and (false_starts := false_starts + 1) <= min(faults, MOST_FALSE_STARTS):
                    continue
                injected.update(faults_of_job)
                failures += failure is not None
                print(failure or f"{injected.total()} faults, {failures} failed jobs", flush=True)
    print(dict(sorted(injected.items())), f"{failures} failed jobs, {false_starts} false starts")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
