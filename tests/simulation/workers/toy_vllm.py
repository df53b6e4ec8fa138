"""A model of one of vLLM's engine cores: its scheduler, its NIXL connector, and our plug-in around the real `Holds`.

vLLM turns every millisecond while it has a job that cannot run. This one turns on each change and each beat.
"""

from operator import attrgetter

import msgspec

from kvrelay.workers.engine.step import Finish
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.child.holds import Holds
from tests.simulation.workers.toy_job import ToyJob
from tests.simulation.workers.toy_pool import ToyPool
from tests.simulation.world import Process

_BY_AGE = attrgetter("arrival")


class ToyVllm(Process):
    def __init__(self, cluster, worker, rank):
        super().__init__(cluster.world, worker.seat, f"{worker.name} vLLM")
        self._cluster, self._scenario, self._worker, self._rank = cluster, cluster.scenario, worker, rank
        self.pool = ToyPool(self._scenario.num_blocks[self.seat], self._scenario.hasher, self.world.counts)
        self.jobs = {}  # By number. One that has ended stays while the connector keeps its blocks.
        self.holds = Holds()
        self.stalls_until = 0.0  # A step that begins before then outlasts `--step-timeout-s`.
        self.busy_until = 0.0  # The end of its last step that was longer than usual.
        self._from_front, self._orders, self._loads_ended = [], [], []
        self._running = []
        self._load = messages.Load(free_blocks=self.pool.num_free)
        self._is_turning = self._is_stirred = False
        self._turns = self._preemptions = 0
        self._number = self.world.rng.randrange(20)  # The adapter was not there for its first beats.
        self.after(messages.BEAT_S * self.world.rng.random(), self._beat)

    def do(self, action, *args):
        self.alive = self.alive and self._worker.alive
        super().do(action, *args)

    def take(self, order):
        (self._from_front if isinstance(order, messages.ToFront) else self._orders).append(order)
        self._stir()

    def _stir(self):
        self._is_stirred = True
        if not self._is_turning:
            self._is_turning = True
            self.after(0.001 * self.world.rng.random(), self._begin_turn)

    def _beat(self):
        self.after(messages.BEAT_S, self._beat)
        self._send(messages.Step(self._load))
        if self.jobs:
            self._stir()

    def _begin_turn(self):
        self._is_stirred, had_jobs = False, bool(self.jobs)
        if not (self._read_front() or had_jobs):
            self._is_turning = False
            return
        step = self._schedule()
        seconds = self._worker.draw_seconds() * 1.1 if step else 0.0
        if step and self.world.now < self.stalls_until:
            self.stalls_until, seconds = 0.0, self._worker.stall()
        if seconds > 2 * self._scenario.step_s:
            self.busy_until = self.world.now + seconds
        if step and self.world.trace:
            self.world.log(self.name, "step " + "; ".join(f"{j.number} to {end} in {j.blocks}" for j, end in step))
        self.after(seconds, self._end_turn, step, seconds)

    def _read_front(self, kinds=messages.ToFront):
        """Says whether a job came or went."""
        has_changed = False
        while self._from_front and isinstance(self._from_front[0], kinds):
            if isinstance(order := self._from_front.pop(0), messages.Add):
                self.jobs[order.job] = job = ToyJob(order, self.world.now)
                if order.constraint:
                    job.state = "compiling"
                    self.after(self.world.rng.uniform(0, 3 * self._scenario.step_s), self._compiled, job)
            elif (job := self.jobs.get(order.job)) and job.state != "ended":
                self.world.reach(f"vLLM: aborts a job that is {job.state}", self.name, job.number)
                self._end(job, keeps_blocks=job.state == "loading")
            else:
                self.world.reach(f"vLLM: an abort comes too late{' for a lease' if job else ''}", self.name, order.job)
                continue
            has_changed = True
        return has_changed

    def _compiled(self, job):
        if job.state == "compiling":
            job.state = "waiting"
            self._stir()

    def _schedule(self):
        """Each job of the step, with the position that it is computed up to."""
        pool, step, preemptions = self.pool, {}, self._preemptions
        budget = self._scenario.config.max_num_batched_tokens
        for job in list(self._running):
            end = min(len(job.tokens), job.num_computed + budget)
            while job.state == "running" and pool.lacking(job, end) > pool.num_free:
                victim = max(self._running, key=_BY_AGE)
                budget += step.pop(victim, victim.num_computed) - victim.num_computed
                self._preempt(victim)
            if job.state == "running" and end > job.num_computed:
                pool.allocate(job, end)
                step[job], budget = end, budget - (end - job.num_computed)
        waiting = [job for job in self.jobs.values() if job.state in ("waiting", "received")]
        for job in sorted(waiting, key=lambda it: (not it.blocks, it.arrival)):
            is_full = not budget or len(self._running) == self._scenario.config.max_num_seqs
            if is_full or self._preemptions > preemptions or not self._admit(job, budget):
                break
            if job.state == "running":
                step[job] = end = min(len(job.tokens), job.num_computed + budget)
                budget -= end - job.num_computed
        return list(step.items())

    def _preempt(self, job):
        self.world.reach("vLLM: preemption", self.name, job.number)
        self._running.remove(job)
        self.pool.free(job)
        job.state = "waiting"
        self._preemptions += 1
        self._is_stirred = True

    def _admit(self, job, budget):
        pool, length, hit, reserved = self.pool, len(job.tokens), [], 0
        if job.state == "received":
            pool.cache(job)
            job.num_computed = length - 1
        elif not job.wants_scores:
            hit = pool.match(job)
        if job.ticket:  # A load cannot be preempted, so it leaves room for the prompts that have begun.
            reserved = sum(pool.lacking(it, len(it.tokens)) for it in self._running if it.tokens == it.add.tokens)
        if pool.lacking(job, length, hit) > pool.num_free - reserved:
            return False
        job.num_computed += len(hit) * pool.size
        job.hits = job.hits or (job.num_computed, length - job.num_computed if job.ticket else 0)
        if job.ticket:
            pool.allocate(job, length, hit)
            self._start_load(job, len(hit))
        else:
            pool.allocate(job, min(length, job.num_computed + budget), hit)
            job.state = "running"
            self._running.append(job)
        return True

    def _start_load(self, job, first):
        address, remote = msgspec.msgpack.decode(job.ticket)
        self.world.log(self.name, f"job {job.number} loads {address} {remote[first:]} into {job.blocks[first:]}")
        job.state, job.ticket, job.num_computed, job.is_copying = "loading", b"", len(job.tokens), True
        pairs = list(zip(remote, job.blocks, strict=True))[first:]
        self.world.rng.shuffle(pairs)
        self._schedule_copy(job, self._cluster.workers[address].vllm, pairs)

    def _schedule_copy(self, job, source, pairs):
        # The world's timer and not the process's: a device goes on copying into a frozen process.
        stall_s, fails = self._cluster.faults.meddle_with_copy(self)
        delay = stall_s + self._scenario.copy_s * self.world.rng.random()
        self.world.after(delay, self._copy, job, source, pairs, fails)

    def _copy(self, job, source, pairs, fails):
        if not (self.alive and self._worker.alive):
            return
        fails = fails or not (source.alive and source._worker.alive)
        if source.frozen and self._scenario.reads_need_source and not fails:
            self.world.after(0.05, self._copy, job, source, pairs, fails)
            return
        remote, local = pairs.pop()
        self.pool.overwrite(local, ["torn"] * self.pool.size if fails else source.pool.memory[remote])
        self.world.counts["vLLM: a load reads a block that was freed"] += remote in source.pool._free and not fails
        if pairs and not fails:
            self._schedule_copy(job, source, pairs)
        else:
            self.world.log(self.name, f"the load of job {job.number} {'fails' if fails else 'ends'}")
            self._loads_ended.append((job, fails))
            job.is_copying = False
            self.do(self._stir)

    def _end_turn(self, step, seconds):
        for job, end in step:
            if self._worker.is_poisoned(self._worker.request_ids[job.number], end):
                self._worker.lose_vllm()
                return
        chunks = [(job.number, job.num_computed, end) for job, end in step if end - job.num_computed > 1]
        for job, end in step:
            self.pool.compute(job, end)
            self.pool.cache(job)
        self._read_front(messages.Abort)  # vLLM looks for aborts between a step and its outputs.
        outputs = [self._sample(job) for job, end in step if job.state == "running" and end == len(job.tokens)]
        outputs += self._settle_holds()
        holds, events = self.holds, self.pool.take_events()
        load = messages.Load(
            len(self._running), self.pool.num_free, self._preemptions, [*holds.leased], [*holds.loaded]
        )
        self._turns += 1
        if has_news := step or outputs or events or load != self._load:
            self._send(messages.Step(load, seconds or 1e-4, len(step) - len(chunks), chunks, outputs, events))
        self._is_turning = False
        if has_news or self._is_stirred:
            self._stir()

    def _sample(self, job):
        generated = job.sample()
        if generated.finish:
            if job.add.exports:
                generated.ticket = msgspec.msgpack.encode((self._worker.address, job.blocks))
                self.holds.leased.add(job.number)
            self._end(job, keeps_blocks=job.add.exports)
        return generated

    def _settle_holds(self):
        """Returns the outputs of the loads that have failed."""
        outputs, ended, self._loads_ended = [], self._loads_ended, []
        for job, has_failed in ended:
            self.holds.loaded.add(job.number)
            if job.state == "ended":
                self.world.reach("vLLM: a load ends after its abort", self.name, job.number)
            elif has_failed:
                self._end(job, keeps_blocks=True)
                outputs.append(messages.Generated(job.number, [], Finish("error", "vLLM ended the request.")))
        if self.holds:
            orders, self._orders = self._orders, []
            sent, received = self.holds.settle(orders, lambda number: self.jobs[number].state == "ended")
            for number in sorted(sent | received):
                if (job := self.jobs[number]).state == "loading":
                    job.state = "received"
                else:
                    self._end(job, keeps_blocks=False)
        return outputs

    def _end(self, job, *, keeps_blocks):
        if job.state == "running":
            self._running.remove(job)
        job.state = "ended"
        if not keeps_blocks:
            self.pool.free(self.jobs.pop(job.number))

    def _send(self, step):
        self._number += 1
        step.rank, step.number, step.turns, self._load = self._rank, self._number, self._turns, step.load
        self._worker.hear(step)
