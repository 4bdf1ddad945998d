"""`Learner`: the compiled update of any loss."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.data import PrioritizedSampler, ReplayBuffer

from modularl_td3 import checks, defaults
from modularl_td3.columns import Columns, Key, flat
from modularl_td3.errors import InputError
from modularl_td3.learners.optimizer import PhaseOptimizer
from modularl_td3.learners.options import PerPhase, by_phase, phases_of, with_options
from modularl_td3.learners.phase_runner import PRIORITY, PhaseRunner, loss_key
from modularl_td3.learners.weight_checks import BorrowedNetworks, UntrainedWeights
from modularl_td3.modules.normalizer import keep_stored_formula
from modularl_td3.objectives.phase import LearningRate, Phase
from modularl_td3.objectives.soft_update import SoftUpdate, target_names
from modularl_td3.objectives.support.functional import layers_of
from modularl_td3.objectives.support.params import share_when_copied
from modularl_td3.replay.feeder import Feeder, is_rowwise, plain_rows
from modularl_td3.replay.layout import Layout
from modularl_td3.storage import versions


class Learner:
    """Runs the phases of any TorchRL `LossModule`, each as one compiled step.

    Each option from `lr` to `scheduler` is one value, or a dict by the phases' names. It fills in
    what a `Phase` leaves open, and is refused where that declares another value. `lr`,
    `max_grad_norm`, `tau` and `batch_size` may be assigned to, and count from the next update.

    Args:
        phases: by default those that `loss.phases()` returns. A loss without that method has one:
            the sum of its outputs named "loss…", over `loss.parameters()`, then the soft update.
        lr: Adam's learning rate, by default 3e-4, or a function that gives it for a count of
            updates. A single one serves only the phases that have none of their own.
        betas, eps: Adam's constants, by default PyTorch's.
        max_grad_norm, weight_decay, decoupled_weight_decay: as in `Phase`; off by default.
        optimizer, scheduler: your own, by the name of their phase, in place of Adam.
        tau: the fraction of the way that a soft update moves the target networks.
        batch_size: the size of the batches that `learn` draws.
        autocast: a dtype, such as `torch.bfloat16`, to run the objectives in.
        compile: False runs plain eager PyTorch.

    >>> from torchrl.modules import MLP, Actor, ValueOperator
    >>> from torchrl.objectives import DDPGLoss
    >>> critic = ValueOperator(MLP(4, 1), in_keys=["observation", "action"])
    >>> learner = Learner(DDPGLoss(Actor(MLP(3, 1)), critic), compile=False)
    >>> state, ones = torch.randn(8, 3), torch.ones(8, 1)
    >>> after = {"observation": state + 1, "reward": ones, "done": ones.bool()}
    >>> batch = TensorDict(observation=state, action=ones, next=after, batch_size=[8])
    >>> [name for name in sorted(learner.update(batch).keys()) if name.startswith("loss")]
    ['loss_actor', 'loss_value']
    """

    def __init__(
        self,
        loss: nn.Module,
        *,
        phases: Iterable[Phase] | None = None,
        lr: PerPhase[LearningRate] = None,
        betas: PerPhase[tuple[float, float]] = None,
        eps: PerPhase[float] = None,
        max_grad_norm: PerPhase[float] = None,
        weight_decay: PerPhase[float] = None,
        decoupled_weight_decay: PerPhase[bool] = None,
        optimizer: PerPhase[Optimizer] = None,
        scheduler: PerPhase[Any] = None,
        tau: float = defaults.TAU,
        batch_size: int = defaults.BATCH_SIZE,
        autocast: torch.dtype | None = None,
        compile: bool = True,
    ) -> None:
        if not isinstance(loss, nn.Module):
            raise InputError(f"loss is a {type(loss).__name__}. Give a TorchRL LossModule.")
        phases = with_options(
            phases_of(loss, phases),
            optimizer=optimizer,
            scheduler=scheduler,
            lr=lr if isinstance(lr, Mapping) else None,
            betas=betas,
            eps=eps,
            max_grad_norm=max_grad_norm,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        common_lr = None if isinstance(lr, Mapping) else lr
        if common_lr is not None and all(phase.weights is None for phase in phases):
            raise InputError("Your own optimizers have their own learning rates, so leave lr out.")
        self.loss: Any = loss
        self.batch_size = batch_size
        self.critic_updates = 0
        self._lr = defaults.LR if lr is None else lr
        self._tau = checks.amount("tau", tau, most=1)
        moves_targets = target_names(loss) and any(phase.moves_targets for phase in phases)
        self._targets = SoftUpdate(loss, tau=tau) if moves_targets else None
        options: dict[str, Any] = {"lr": common_lr, "autocast": autocast, "compile": compile}
        self._runners = {
            one.name: PhaseRunner(one, loss, self._targets, **options) for one in phases
        }
        self._modules = nn.ModuleDict({"loss": loss, **self._optimizers()})
        self._borrowed = BorrowedNetworks(loss)
        self._feeder = Feeder(compile=compile)
        self._reports: dict[Key, list[Tensor]] = defaultdict(list)  # by their names
        self._untrained = UntrainedWeights(loss, list(self._runners.values()))
        self._built = True

    def update(self, batch: TensorDictBase) -> TensorDict:
        """Run the phases that are due. Return their scalar metrics, on the device.

        The priorities that the loss writes, each row's squared TD error, go into the batch.
        """
        if not isinstance(batch, TensorDictBase) or not batch.ndim:
            raise InputError("The batch must be a TensorDict with a batch_size, such as [256].")
        with self._learning(repeating=False):
            priority = self._update(flat(batch), Layout.of(batch))
        if priority is not None:
            priority = priority.view(batch.shape) if priority.numel() == batch.numel() else priority
            batch.set(loss_key(self.loss, "priority", "td_error"), priority)
        return self._metrics()

    def learn(self, replay_buffer: ReplayBuffer, num_updates: int) -> TensorDict:
        """Update on `num_updates` fresh batches, and return the metrics' means.

        A prioritised buffer gets |δ| as the new priority of each row.
        """
        if checks.count("num_updates", num_updates, least=0):
            prioritised = isinstance(replay_buffer.sampler, PrioritizedSampler)
            is_plain = bool(plain_rows(replay_buffer))
            with self._learning(repeating=is_plain or is_rowwise(replay_buffer)):
                self._feeder.run(
                    replay_buffer,
                    self._update_with_priorities if prioritised else self._update,
                    times=num_updates,
                    batch_size=self.batch_size,
                    part_slices=is_plain or self._takes_slices(),
                    weight_key=loss_key(self.loss, "priority_weight", "priority_weight"),
                )
        return self._metrics()

    def reset_optimizers(self, *phases: str) -> None:
        """Forget the moments and step counts of the named phases' optimisers, or of all.

        Rates, schedules, pruning masks and the count of updates stay.
        """
        optimizers = self._optimizers()
        for name in by_phase("reset_optimizers", dict.fromkeys(phases, 1) or 1, list(optimizers)):
            optimizers[name].reset()

    def state_dict(self) -> dict[str, Any]:
        """Return the networks, their targets, the optimisers and the count of updates."""
        return {
            "format_version": versions.current("learner"),
            "critic_updates": self.critic_updates,
            "modules": dict(self._modules.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned, in this release or an earlier one."""
        state = versions.upgrade(
            "learner", state, state["format_version"], source="The learner's state"
        )
        saved = state["modules"]
        own = {key: value for key, value in saved.items() if key.startswith("loss.")}
        keep_stored_formula(self.loss, own, "loss.")
        # Through its own method, where TorchRL's losses first create what they make late.
        self.loss.load_state_dict({key.removeprefix("loss."): value for key, value in own.items()})
        optimizers = nn.ModuleDict(self._optimizers())
        optimizers.load_state_dict({key: saved[key] for key in saved if key not in own})
        self.critic_updates = state["critic_updates"]

    @property
    def phases(self) -> list[Phase]:
        return [runner.phase for runner in self._runners.values()]

    @property
    def lr(self) -> Any:
        """Assigning to it sets the rate of every phase, or of those that a dict names."""
        return self._lr

    @lr.setter
    def lr(self, lr: PerPhase[LearningRate]) -> None:
        optimizers = self._optimizers()
        rates: dict[str, Any] = by_phase("lr", lr, list(optimizers))
        for name, rate in rates.items():
            optimizers[name].set_lr(rate)
        self._lr = lr  # type: ignore[assignment]

    @property
    def max_grad_norm(self) -> Any:
        """Each phase's limit, or None. Assigning to it works as for `lr`."""
        return {name: one.limit.item() or None for name, one in self._optimizers().items()}

    @max_grad_norm.setter
    def max_grad_norm(self, limit: PerPhase[float]) -> None:
        optimizers = self._optimizers()
        limits = {k: v or 0 for k, v in limit.items()} if isinstance(limit, Mapping) else limit or 0
        for name, value in by_phase("max_grad_norm", limits, list(optimizers)).items():
            optimizers[name].clip(value)

    @property
    def tau(self) -> float:
        return self._tau

    @tau.setter
    def tau(self, tau: float) -> None:
        tau = checks.amount("tau", tau, most=1)
        if self._targets is None:
            raise InputError("tau has no effect, as this learner makes no soft update. Leave it.")
        self._targets.tau = self._tau = tau

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._batch_size = checks.count("batch_size", size, least=1)

    # Arguments that cannot be assigned to afterwards. A user's subclass may use these names.
    _fixed: tuple[str, ...] = (
        *("loss", "phases", "betas", "eps", "weight_decay", "decoupled_weight_decay"),
        *("optimizer", "scheduler", "autocast", "compile"),
    )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(type(self)).get("_fixed", ()) and "_built" in vars(self):
            raise InputError(
                f"{name} cannot be changed on a learner. Build a new one with it, and give that "
                "this one's state_dict()."
            )
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict) -> Self:
        share_when_copied(self.loss, memo)
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _optimizers(self) -> dict[str, PhaseOptimizer]:
        return {
            name: one.optimizer for name, one in self._runners.items() if one.optimizer is not None
        }

    @contextmanager
    def _learning(self, *, repeating: bool) -> Iterator[None]:
        """Surround a run of updates. With `repeating`, only rates are worked out between them."""
        self._borrowed.check()
        self._untrained.before_updates()
        self._device = next(chain(self._modules.parameters(), self._modules.buffers())).device
        rates = [
            one.lr_schedule for one in self._optimizers().values() if callable(one.lr_schedule)
        ]
        quiet = all(type(rate) is defaults.LinearDecay for rate in rates)
        with ExitStack() as stack:
            for runner in self._runners.values() if repeating else ():
                # A scheduler may change more than a rate, and a user's optimiser holds the rate.
                if runner.phase.scheduler is None and (not rates or runner.phase.optimizer is None):
                    stack.enter_context(runner.step.repeating(undisturbed=quiet))
            yield
        self._untrained.after_updates()

    def _update(self, columns: Columns, layout: Layout) -> Tensor | None:
        """Return each row's squared TD error, if the loss writes it."""
        if next(iter(columns.values())).device != self._device:
            columns = {key: column.to(self._device) for key, column in columns.items()}
        count, priority = self.critic_updates, None
        for runner in self._runners.values():
            if (count + 1) % runner.every:
                continue
            results = runner.run(columns, layout, count)
            written = results.pop(PRIORITY, None)
            priority = written if priority is None else priority
            for report, values in results.items():
                self._reports[report.metrics].append(values)
        vars(self)["critic_updates"] = count + 1
        return priority

    def _takes_slices(self) -> bool:
        """`BatchNorm1d` would take the time dimension for its features."""
        return not any(isinstance(layer, nn.BatchNorm1d) for layer in layers_of(self.loss))

    def _update_with_priorities(self, columns: Columns, layout: Layout) -> Tensor:
        if (priority := self._update(columns, layout)) is None:
            raise InputError(
                "The buffer is prioritised, but the loss writes no priorities. Make it set "
                "batch['td_error'] to each row's squared error, or sample uniformly."
            )
        return priority

    def _metrics(self) -> TensorDict:
        reports, self._reports = self._reports, defaultdict(list)
        metrics: dict[str, Tensor] = {}
        for names, rows in reports.items():
            means = rows[0] if len(rows) == 1 else torch.stack(rows).mean(0)
            for name, mean in zip(names, means.unbind(), strict=True):
                metrics.setdefault(name, mean)  # of the first phase that reports it
        return TensorDict(metrics)
