"""Where on this machine each run of a sweep starts, and when."""

from dataclasses import dataclass

from fl_lightning.runtime.cluster import available_cores
from fl_lightning.runtime.sharing import (
    MOST_ON_A_CARD,
    USABLE_SHARE,
    cores_on_a_gpu,
    free_host_memory,
)
from fl_lightning.study.footprint import Footprint
from fl_lightning.study.task import Task


@dataclass(frozen=True)
class Slot:
    """A share of the machine, for one run at a time."""

    gpus: list[str]
    devices: int | None


class Machine:
    """Gives each run the next free slot."""

    def __init__(self, slots: list[Slot]) -> None:
        self._free = [*slots]
        self._taken: dict[str, Slot] = {}

    def admit(self, task: Task) -> Slot | None:
        """None if it has to wait."""
        if self._free:
            self._taken[task.run.id] = self._free.pop(0)
        return self._taken.get(task.run.id)

    def hear(self, task: Task, footprint: Footprint) -> None:
        pass

    def release(self, task: Task, has_failed: bool) -> bool:
        """Whether to start it again."""
        self._free.append(self._taken.pop(task.run.id))
        return False


@dataclass
class _Tenant:
    card: str
    kind: str
    cores: int
    had_company: bool = False


class SharedCards(Machine):
    """Lets small runs share a GPU, which one of them would leave idle between its kernels.

    Each kind of run starts alone on a card, and is joined only once it has shown what it takes. The
    margins are wide, since its peak may still lie ahead. An empty card takes any run.
    """

    def __init__(self, slots: list[Slot]) -> None:
        self._cards = [card for slot in slots for card in slot.gpus]
        self._cores, self._host_free = available_cores(), free_host_memory()
        self._card_free: dict[str, int] = {}
        self._needs: dict[str, tuple[int, int]] = {}
        self._tenants: dict[str, _Tenant] = {}
        # By id, the kind of each run that has failed in company, unless it also fails alone.
        self._crowded_out: dict[str, str] = {}

    def admit(self, task: Task) -> Slot | None:
        new = _Tenant("", task.kind, cores_of(task))
        for card in sorted(self._cards, key=lambda card: len(self._on(card))):
            if not (others := self._on(card)) or self._may_join(new, card):
                for tenant in [*others, new]:
                    tenant.card, tenant.had_company = card, bool(others)
                self._tenants[task.run.id] = new
                return Slot([card], devices=1)
        return None

    def hear(self, task: Task, footprint: Footprint) -> None:
        tenant = self._tenants[task.run.id]
        if not tenant.had_company:
            self._card_free[tenant.card] = footprint.card_free
        on_card, on_host = self._needs.get(tenant.kind, (0, 0))
        self._needs[tenant.kind] = max(on_card, footprint.on_card), max(on_host, footprint.on_host)

    def release(self, task: Task, has_failed: bool) -> bool:
        """A lack of memory shows in many ways, even as a kill, so any failure in company counts."""
        tenant = self._tenants.pop(task.run.id)
        if has_failed and tenant.had_company:
            self._crowded_out[task.run.id] = tenant.kind
        elif has_failed:
            self._crowded_out.pop(task.run.id, None)
        return has_failed and tenant.had_company

    def _on(self, card: str) -> list[_Tenant]:
        return [tenant for tenant in self._tenants.values() if tenant.card == card]

    def _may_join(self, new: _Tenant, card: str) -> bool:
        together, everyone = [*self._on(card), new], [*self._tenants.values(), new]
        # A run is small if a card has room for the most.
        small = USABLE_SHARE * self._card_free.get(card, 0) / MOST_ON_A_CARD
        kinds = {kind for kind, (on_card, _) in self._needs.items() if on_card <= small}
        kinds -= {*self._crowded_out.values()}
        if len(together) > MOST_ON_A_CARD or any(one.kind not in kinds for one in together):
            return False
        # On other cards there may be runs that have not told theirs yet.
        largest = max(on_host for _, on_host in self._needs.values())
        return (
            sum(one.cores for one in everyone) <= self._cores
            and len(everyone) * largest <= USABLE_SHARE * self._host_free
        )


def cores_of(task: Task) -> int:
    return cores_on_a_gpu(task.run.config["trainer"]["threads"])
