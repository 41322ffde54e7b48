"""One round: actors work under faults until the counts are reached, are audited, and leave."""

import select
import signal
import time
from dataclasses import dataclass

from tests.chaos import actor as actors
from tests.chaos import excuses
from tests.chaos.orders import DELETED, FAMILIES, LASTING, ROLES, SEATS, Fault, Order, strategies_of
from tests.chaos.processes import Line, Process
from tests.harness import PATIENCE

_KILLED = ["publisher", "daemon", "updater", "reader", "worker", "daemon"]
_KILLED += ["streamer", "publisher", "updater", "streamer", "loader", SEATS[-1]]
_KILLED += ["builder", "broadcaster", "daemon", "builder", "broadcaster"]
_STOPPED = ["daemon", "updater", "worker", "publisher", "reader", "loader", "streamer"]
_STOPPED += ["broadcaster", "builder"]
_FORKED = ["publisher", "reader", "updater", "loader", "streamer", "broadcaster", "builder"]
_SIGNALLED = ["publisher", "reader", "updater", "streamer", "broadcaster", "builder"]
_FILLED_UNDER = ["publisher", "updater", "builder", "broadcaster"]  # whose order finds no room
_CHECKS = ["audit", "recheck"]  # orders that do not count as operations
_ORDERS_OF_A_CHILD = 6
_PARCELS_UNDER_WAY = 2  # so that a crash finds some
_LONG_STOP = 7  # seconds: more than a restarted daemon waits for a holder
_TICK = 0.01  # seconds between looks at what no message announces
_STEPS_OF_A_WORKER = 1500  # about what its share of an epoch takes


@dataclass(eq=False)
class Member:
    process: Process
    line: Line
    seat: int | None  # a child has none
    order: Order | None = None
    num_orders: int = 0
    audited: bool = False

    @property
    def role(self):
        return "child" if self.seat is None else SEATS[self.seat]

    def __str__(self):
        return f"pid {self.process.pid}, in {self.order}"


def _deal(kills, fills, random):
    first = random.randrange(1000)  # so that short rounds together reach every victim
    faults = [
        Fault(action, victims[(first + index) % len(victims)])
        for action, victims, count in [
            ("kill", _KILLED, kills),
            ("stop", _STOPPED, kills // 2),
            ("fork", _FORKED, kills // 3),
            ("signal", _SIGNALLED, kills),
            ("fill", _FILLED_UNDER, fills),
        ]
        for index in range(count)
    ]
    random.shuffle(faults)
    return faults


class Round:
    def __init__(self, run, operations, kills):
        self._run, self._random, self._operations = run, run.random, operations
        self._later = _deal(kills, kills // 10 * run.runtime.can_fill, run.random)
        run.generation += 1
        self._num_faults, self._due = len(self._later), []
        self._done = 0
        self._next_tick = 0
        self._members, self._dead = [], []
        self._expected = {}  # actors that have yet to dial: a seat, or a fork's stamp, and since
        self._stopped = []  # each process, with when it goes on
        self._parcels, self._unclaimed = [], []

    def play(self):
        for seat in range(len(SEATS)):
            self._start(seat)
        while self._members or self._expected or self._has_a_fault_in_force():
            for member in [member for member in self._members if not member.order]:
                self._instruct(member)
            lines = {member.line: member for member in self._members}
            ready, _, _ = select.select([self._run.listener, *lines], [], [], _TICK)
            for line in ready:
                if line is self._run.listener:
                    self._answer(Line(line.accept()[0]))
                elif lines[line] in self._members:
                    self._hear(lines[line])
            self._tick()

    def _has_a_fault_in_force(self):
        return self._stopped or self._run.crashes.under_way or self._run.runtime.is_full

    def _start(self, seat):
        self._expected[seat] = time.monotonic()
        actors.start(self._run.folder, self._run.daemon.address, self._run.seed, seat)

    def _remove(self, member):
        self._members.remove(member)
        if member.role != "child":  # ours to reap, so its pid is not reused in this round
            self._dead.append(member.process.pid)
        member.line.send(None)  # later actors have inherited our end, so closing it says nothing
        member.line.close()

    def _tick(self):
        now = time.monotonic()
        self._run.runtime.poll()
        if moment := self._run.crashes.poll():
            self._run.counts["kills"][f"daemon, {moment}"] += 1
            self._run.history.note(f"the serving process has died {moment}")
        if now < self._next_tick:
            return
        self._next_tick = now + _TICK
        for process, until in self._stopped:
            if now >= until:
                process.signal(signal.SIGCONT)
        self._stopped = [(process, until) for process, until in self._stopped if now < until]
        for member in self._members:
            assert not member.process.is_dead(), f"{member}, has died by itself"
            assert not member.order or now < member.order.began + PATIENCE, f"{member}, hangs"
        assert now < min(self._expected.values(), default=now) + PATIENCE, "a new actor hangs"
        self._run.check_logs()

    # Orders

    def _is_over(self):
        armed = any(member.order and member.order.fault for member in self._members)
        return self._done >= self._operations and not (self._later or self._due or armed)

    def _instruct(self, member):
        if member.audited or (member.role == "child" and member.num_orders >= _ORDERS_OF_A_CHILD):
            self._remove(member)
            return
        while len(self._later) * self._operations > self._num_faults * max(
            self._operations - self._done, 0
        ):
            self._due.append(self._later.pop())
        if member.role != "child" and self._is_over():
            member.audited = True
            order = self._order(member, "audit")
        else:
            weights = ROLES[member.role]
            ripe = len(self._parcels) > _PARCELS_UNDER_WAY
            kinds = [kind for kind in weights if kind != "receive" or ripe]
            order = self._order(member, *self._random.choices(kinds, map(weights.get, kinds)))
            self._arm(member, order)
        member.order, member.num_orders = order, member.num_orders + 1
        member.line.send(order)
        self._run.history.note(f"{member}, begins as {member.role}, with floor {order.floor}")

    def _order(self, member, kind, in_handler=False):
        family = self._random.choice(FAMILIES.get(kind, LASTING + DELETED))
        name = f"{family}/{self._random.choice(strategies_of(kind, family))}"
        if family == "served":
            self._run.generation += self._random.random() < 0.05
            name += f"/{self._run.generation}"
        # A handler has a seat of its own: its items are in no order with the interrupted call's.
        order = self._run.order(kind, name, -member.order.stamp if in_handler else member.seat)
        order.in_handler = in_handler
        if kind == "receive":
            order.parcel = self._parcels.pop(0)
            order.name = order.parcel.name
        elif kind == "audit":
            sent = [parcel for parcel in self._unclaimed if parcel.sender == member.process.pid]
            order.unclaimed = [(parcel.name, parcel.sighting.version) for parcel in sent]
            order.dead = self._dead
        return order

    def _hear(self, member):
        order = member.order
        outcome = member.line.receive()
        assert outcome, f"{member}, has died by itself"
        member.order = None
        if order.nested:
            assert outcome.nested, f"in {order}, the signal's handler has not run"
            self._judge(member, order.nested, outcome.nested)
        self._judge(member, order, outcome)

    def _judge(self, member, order, outcome):
        run = self._run
        run.history.note(f"pid {member.process.pid}, in {order}, reports", outcome)
        for ledger in (run.ledger, run.items, run.stream):
            ledger.note(order, outcome)
        was_full = run.runtime.was_full_since(order.began)
        assert was_full or not outcome.misses, f"in {order}, a cache with room has lost values"
        if order.fault:  # the order had fewer steps than that
            self._due.append(order.fault)
        if outcome.steps:
            run.steps[order.kind].append(outcome.steps)
        if outcome.error:
            why = excuses.excuse(order, outcome, run.crashes.since, self._dead, was_full)
            assert why, f"pid {member.process.pid}, in {order}:\n{outcome.traceback}"
            run.counts["allowed errors"][f"{order.kind}: {why}"] += 1
            if why in excuses.LEFT_NOTHING:
                run.ledger.refuse(order)
            return
        self._done += order.kind not in _CHECKS
        run.counts["checks" if order.kind in _CHECKS else "operations"][order.kind] += 1
        if order.parcel:
            self._unclaimed.remove(order.parcel)
        if parcel := outcome.parcel:
            assert outcome.crashed or not parcel.copied, f"{order} sent a copy, with no crash"
            self._parcels.append(parcel)
            self._unclaimed.append(parcel)

    # Faults

    def _arm(self, member, order):
        if order.kind in _CHECKS or member.role == "child":
            return
        victims = [member.role, "worker" if order.kind == "load" else None, "daemon"]
        if fault := next((fault for fault in self._due if fault.victim in victims), None):
            self._due.remove(fault)
            # The longer of two, so that the last steps of an order are reached too.
            steps = max(self._random.choices(self._run.steps[order.kind], k=2))
            order.fault = fault
            order.step = self._random.randint(
                1, _STEPS_OF_A_WORKER if fault.victim == "worker" else steps
            )

    def _order_for_a_handler(self, member):
        """Where it can, it uses the very queue, cache or stream whose call it interrupts."""
        kinds = ["put", "get", "get_again", "lease"]
        if member.order.kind in ("enqueue", "dequeue"):
            kinds = ["enqueue", "dequeue"]
        elif member.order.kind == "use_cache":
            kinds = ["use_cache"]
        elif member.order.kind in ("broadcast", "listen"):
            kinds = ["broadcast"]
        return self._order(member, self._random.choice(kinds), in_handler=True)

    def _answer(self, line):
        if caller := line.answer():
            process, (news, number, *stack) = caller
            if news == "ready":
                forks = [key for key in self._expected if isinstance(key, str)]
                del self._expected[forks[0] if number is None else number]
                self._members.append(Member(process, line, number))
                return
            trapped = [each for each in self._members if each.order and each.order.stamp == number]
            line.send(self._strike(*trapped, process, *stack) if trapped else None)
        line.close()

    def _strike(self, member, process, stack):
        """`process`, the member or its worker, waits in mid-operation. Gives what it is to do."""
        order, counts = member.order, self._run.counts
        fault, order.fault = order.fault, None
        action, victim = fault
        if victim == "daemon":
            process = self._run.crashes.serving()
            # A crash would wipe out the leaked lease that an audit is waiting on.
            if not process or any(m.order and m.order.kind == "audit" for m in self._members):
                self._due.append(fault)
                return None
        self._run.history.note(f"{member}, is at {stack}: {action} {victim}, pid {process.pid}")
        where = victim if victim == "daemon" else f"{victim} in {order.kind}"
        if action == "signal":
            order.nested = self._order_for_a_handler(member)
            counts["signals"][f"{order.nested.kind} in {order.kind}"] += 1
            return order.nested
        if action == "fill":
            self._run.runtime.fill()
            counts["full runtime folders"][where] += 1
        elif action == "fork":
            self._expected[str(order)] = time.monotonic()
            counts["forks"][where] += 1
        elif action == "stop":
            process.signal(signal.SIGSTOP)
            is_long = victim != "daemon" and counts["stops"].total() % 25 == 24
            seconds = _LONG_STOP if is_long else self._random.uniform(0, 0.4)
            self._stopped.append((process, time.monotonic() + seconds))
            counts["stops"][where] += 1
        elif victim == "daemon":
            self._run.crashes.begin(process)
        else:
            process.signal(signal.SIGKILL)
            counts["kills"][where] += 1
            if victim == "worker":
                order.worker_killed = True
            else:
                self._remove(member)
                self._start(member.seat)
        return action
