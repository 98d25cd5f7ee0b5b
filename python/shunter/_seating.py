"""A placement table that is in force, and the methods that keep the experts' tensors in line with it."""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from shunter import _checks, _exchange
from shunter._abi import Kind
from shunter._calls import Calls
from shunter._errors import RefusedError, ShunterError
from shunter._placement import Placement, Placer


class Seating:
    """A placement table that is in force, as `ExpertGroup.seat` returns it.

    Every rank has the same number of seats. A seat is room for one expert's weights, and holds a copy of an expert or
    is empty. A rank keeps its experts in tensors whose first dimension runs over its seats.

    The methods are collective. If one raises `BrokenError`, the recovery leaves all survivors with the old tensors and
    table, or all with the new ones. It is then safe to repeat the call.
    """

    def __init__(self, calls: Calls, name: str, experts: int, placement: Placement, seats: int | None) -> None:
        self._calls, self._group, self._name, self._experts = calls, calls.group, name, experts
        with calls.collective(Kind.DISPATCH):
            self._check_table(placement)
        if Placer.unclaimed(calls.group) != placement:
            _exchange.agree(calls, "their placement tables", placement)
        self._placer = Placer(calls.group, placement, 0 if seats is None else seats)
        self._all_seats = self._placer.seats
        with torch.inference_mode(False):
            self._index = torch.tensor(self._placer.number, device="cpu")
        calls.placers[self._placer.number] = self._placer
        # A checkpoint that has saved the index routes by the table again in its backward pass.
        self._index.untyped_storage().placer = self._placer  # type: ignore[attr-defined]
        # What is staged writes to this, and must not refer to the Seating, which it would keep alive.
        self._latest_sum = _LatestSum()

    @property
    def placement(self) -> Placement:
        """The table that is in force."""
        return self._placer.placement

    @property
    def seats(self) -> int:
        """The number of seats on each rank."""
        return self._placer.seats_per_rank

    @property
    def local_experts(self) -> tuple[int, ...]:
        """The ids of the experts in this rank's first seats. Any further seats are empty."""
        return self.placement.ranks[self._group.rank]

    @property
    def steps(self) -> int:
        """The number of `sum_gradients` calls that have taken effect. After a recovery all ranks have the same."""
        return self._placer.steps

    def plan(self, counts: Tensor, replicas: int | None = None) -> Placement:
        """Returns a table that evens out the load, from how often this rank's tokens chose each expert.

        `replicas` is the number of extra copies in all, by default enough to fill the seats. Lost ranks get nothing.
        """
        with self._calls.collective(Kind.DISPATCH):
            mine = _checks.integers("counts", counts)
            if len(mine) != self._experts:
                raise ShunterError(f"counts has {len(mine)} values, but there are {self._experts} experts")
        _exchange.agree(self._calls, "the number of replicas", replicas)
        total = _exchange.gather(self._calls, torch.tensor(mine, device="cpu")).sum(dim=0)
        survivors = self._survivors()
        room = len(survivors) * min(self.seats, self._experts)
        if room < self._experts + (replicas or 0):
            wanted = f"{self._experts} experts and {replicas or 0} replicas"
            raise ShunterError(f"{len(survivors)} ranks with {self.seats} seats each have no room for {wanted}")
        replicas = room - self._experts if replicas is None else replicas
        table = Placement.plan(total, len(survivors), replicas, [self._group.node_of[rank] for rank in survivors])

        def spread(lists: Sequence[Sequence[int]]) -> list[Sequence[int]]:
            by_rank = dict(zip(survivors, lists, strict=True))
            return [by_rank.get(rank, ()) for rank in range(self._group.size)]

        return Placement(self._experts, spread(table.ranks), table.shares and spread(table.shares))

    def swap(
        self, placement: Placement, tensors: Iterable[Tensor], optimizer: torch.optim.Optimizer | None = None
    ) -> list[int]:
        """Puts another table in force, and moves the tensors, and the optimizer's state for them, to match.

        All stay at their addresses, so graphs need no new capture. Returns those of this rank's experts whose every
        copy was lost: their seats are zero, for the caller to fill.
        """
        with self._calls.collective(Kind.DISPATCH):
            self._check_table(placement)
            if placement.seats_per_rank > self.seats:
                raise ShunterError(
                    f"the table gives a rank {placement.seats_per_rank} experts, but it has {self.seats} seats"
                )
            moving = self._with_state(self._check_tensors(tensors), optimizer)
        if self._placer.completed and placement == self.placement:
            # A recovery has finished this swap, and the ranks on which it returned may not repeat it.
            return self._take_unfilled()
        # Seats that such a swap has left zero, without the caller's knowledge, hold no copy.
        blank = [expert in self._placer.unfilled for expert in self.local_experts]
        blank += [False] * (self.seats - len(blank))
        description = "swap", self._placer.number, placement, _describe(moving)
        notes = _exchange.agree(self._calls, "their placement tables or their tensors", description, blank)

        me, holders = self._group.rank, self._holders(notes)
        targets: list[list[int]] = [[] for _ in range(self.seats)]
        coming, missing = [], []
        for rank in self._survivors():
            for seat, expert in enumerate(placement.ranks[rank]):
                if expert not in holders:
                    missing += [expert] if rank == me else []
                elif (rank, seat) not in holders[expert]:
                    source, its_seat = self._nearest(holders[expert], rank)
                    targets[its_seat] += [rank] if source == me else []
                    coming += [(source, its_seat, seat)] if rank == me else []
        # All arrives before anything changes, since a rank may die meanwhile.
        arrivals = [_exchange.exchange(self._calls, tensor, targets) for tensor in moving]
        mine, unfilled, inference = placement.ranks[me], self._placer.unfilled, torch.is_inference_mode_enabled()
        filled = [seat for _, _, seat in sorted(coming)]
        empty = [*map(mine.index, missing), *range(len(mine), self.seats)]

        def apply() -> None:
            with torch.inference_mode(inference), torch.no_grad():
                for tensor, arrived in zip(moving, arrivals, strict=True):
                    tensor[filled], tensor[empty] = arrived, 0
            unfilled[:] = missing

        self._placer.stage(apply)
        self._placer.swap(placement)
        return self._take_unfilled()

    def sum_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Gives every copy of an expert the sum of their gradients, to the same bits. Call it before each step.

        It does nothing to gradients that it has summed already.
        """
        with self._calls.collective(Kind.DISPATCH):
            trained = [tensor for tensor in self._check_tensors(parameters) if tensor.grad is not None]
            gradients = [tensor.grad for tensor in trained if tensor.grad is not None]
        if self._summed_already(trained, gradients):
            return
        holders, latest = self._holders(), self._latest_sum
        shared = {seat: holders[expert] for seat, expert in enumerate(self.local_experts) if len(holders[expert]) > 1}
        targets = [[rank for rank, _ in shared.get(seat, ())] for seat in range(self.seats)]
        order = [seat for _, seat in sorted((copy, seat) for seat, copies in shared.items() for copy in copies)]
        totals = []
        for gradient in gradients if any(len(copies) > 1 for copies in holders.values()) else ():
            arrived = _exchange.exchange(self._calls, gradient, targets)
            for seat in shared:
                total = torch.zeros_like(gradient[seat], dtype=torch.promote_types(gradient.dtype, torch.float32))
                for index in (index for index, owner in enumerate(order) if owner == seat):
                    total += arrived[index]
                totals.append((gradient, seat, total.to(gradient.dtype)))
        staged, writing = _Versions(gradients), False

        def apply() -> None:
            nonlocal writing
            # The caller may have cleared the gradients between the error and the recovery.
            if writing := writing or staged.match(gradients):
                with torch.no_grad():
                    for gradient, seat, total in totals:
                        gradient[seat] = total
                latest.note(gradients)
            latest.parameters = _Versions(trained)

        self._placer.stage(apply)
        self._placer.step()

    def _summed_already(self, parameters: list[Tensor], gradients: list[Tensor]) -> bool:
        """Reports whether a call of sum_gradients repeats the last one, and refuses one that would set copies apart."""
        summed, completed = self._latest_sum.has(gradients), self._placer.completed
        if completed and summed is not False:
            # A recovery has finished this sum, and the ranks on which it returned may not repeat it.
            return True
        stepped = completed and not self._latest_sum.parameters.match(parameters)
        description = "sum", self._placer.number, _describe(gradients)
        notes = _exchange.agree(
            self._calls,
            "their seatings or their gradients' shapes",
            description,
            [-1 if summed is None else summed, stepped],
        )
        sharing = sorted({rank for copies in self._holders().values() if len(copies) > 1 for rank, _ in copies})
        for column, what, advice in (
            (0, "has summed these gradients already", "start the step anew on all ranks"),
            (1, "has stepped since the sum that a recovery finished", "their copies differ, so load the experts again"),
        ):
            did, did_not = ([rank for rank in sharing if notes[rank][column] == value] for value in (1, 0))
            if did and did_not:
                raise RefusedError(
                    f"rank {did[0]} {what}, but rank {did_not[0]} has not; {advice}", did_not, cause="mismatch"
                )
        return {notes[rank][0] for rank in sharing or notes} - {-1} == {1}

    def _take_unfilled(self) -> list[int]:
        missing, self._placer.unfilled[:] = self._placer.unfilled[:], []
        return missing

    def _survivors(self) -> list[int]:
        return sorted(set(range(self._group.size)).difference(self._group.lost()))

    def _holders(self, blank: dict[int, list[int]] | None = None) -> dict[int, list[tuple[int, int]]]:
        """Returns the rank and the seat of each expert's surviving copies, by rank. It leaves out blank seats."""
        holders: dict[int, list[tuple[int, int]]] = {}
        for rank in self._survivors():
            for seat, expert in enumerate(self.placement.ranks[rank]):
                if blank is None or not blank[rank][seat]:
                    holders.setdefault(expert, []).append((rank, seat))
        return holders

    def _nearest(self, copies: list[tuple[int, int]], rank: int) -> tuple[int, int]:
        node_of = self._group.node_of
        return min(copies, key=lambda copy: (node_of[copy[0]] != node_of[rank], (copy[0] - rank) % len(node_of)))

    def _check_table(self, placement: object) -> None:
        if not isinstance(placement, Placement):
            raise ShunterError(f"placement must be a Placement, not {type(placement).__name__}")
        if (placement.experts, len(placement.ranks)) != (self._experts, self._group.size):
            raise ShunterError(
                f"the table has {placement.experts} experts on {len(placement.ranks)} ranks, "
                f"but the group has {self._experts} on {self._group.size}"
            )

    def _check_tensors(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        self._placer.check()
        # Iterating over a tensor would give its rows.
        listed = [tensors] if isinstance(tensors, Tensor) else list(dict.fromkeys(tensors))
        for tensor in listed:
            if not isinstance(tensor, Tensor) or tensor.shape[:1] != (self.seats,) or tensor.numel() == 0:
                found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
                raise ShunterError(
                    f"each tensor must have values for each of the {self.seats} seats, but one is {found}"
                )
        return listed

    def _with_state(self, tensors: list[Tensor], optimizer: torch.optim.Optimizer | None) -> list[Tensor]:
        if any(tensor.is_leaf and tensor.grad is not None and tensor.grad.any() for tensor in tensors):
            raise ShunterError("a tensor has a gradient, which would stay behind; swap after the step and zero_grad")
        if not torch.is_inference_mode_enabled() and any(tensor.is_inference() for tensor in tensors):
            raise ShunterError("a tensor was made in inference mode, so the swap must run in that mode too")
        states = [] if optimizer is None else [optimizer.state.get(tensor, {}) for tensor in tensors]
        # What has no dimensions, such as a count of steps, is the same for all experts.
        per_seat = [value for state in states for value in state.values() if isinstance(value, Tensor) and value.dim()]
        return self._check_tensors([*tensors, *per_seat])


class _Versions:
    """Tells whether tensors are the same as before, and have not been written to through PyTorch."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self._marks = [(weakref.ref(tensor), tensor._version) for tensor in tensors]

    def match(self, tensors: Sequence[Tensor]) -> bool:
        return len(tensors) == len(self._marks) and all(
            earlier() is tensor and version == tensor._version
            for (earlier, version), tensor in zip(self._marks, tensors, strict=True)
        )


class _LatestSum:
    """A record of the parameters and gradients as the latest sum of gradients left them."""

    def __init__(self) -> None:
        self.parameters, self._gradients = _Versions(), _Versions()
        # The replay of a graph changes these, but no version.
        self._norms: list[Tensor] = []

    def note(self, gradients: list[Tensor]) -> None:
        self._gradients, self._norms = _Versions(gradients), list(map(_norm, gradients))

    def has(self, gradients: list[Tensor]) -> bool | None:
        """Reports whether the gradients are as it left them. For zeros that cannot be told, and it returns None."""
        if not (gradients and self._gradients.match(gradients)):
            return False
        if not all(map(torch.equal, map(_norm, gradients), self._norms)):
            return False
        return any(norm.any() for norm in self._norms) or None


def _norm(gradient: Tensor) -> Tensor:
    """Returns the bits of each seat's norm, so that a NaN equals itself."""
    wide = torch.promote_types(gradient.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(gradient.detach().reshape(len(gradient), -1), dim=1, dtype=wide)
    return norms.view(torch.uint8)


def _describe(tensors: list[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]
