"""The augmented head for millions of identities."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from angaug import distributed
from angaug.heads.augmented import AugmentedMarginHead
from angaug.heads.base import Rows, new_weight
from angaug.heads.sampling import RowUpdates, sample_classes
from angaug.ops import checks
from angaug.ops.backend import reduce
from angaug.ops.sharded import sharded_losses
from angaug.ops.values import Gaussian


class ShardedMarginHead(AugmentedMarginHead):
    """An `AugmentedMarginHead` whose classes are divided among the ranks, and may be sampled.

    Make it on every rank after `init_process_group`, or in a lone process, and keep it outside DDP.
    Each rank passes its own rows, any number of them, and gets the loss of all ranks' rows.

    Args:
        sample_rate: the share of its classes that a rank uses in a training step. The batch's own
            are always among them.

    Attributes:
        weight: the centres of this rank's classes, from `first_class` on.
    """

    sharded = True
    shard: Tensor

    def __init__(
        self,
        dim: int,
        class_counts: Sequence[int] | Tensor,
        *arguments: Any,
        sample_rate: float = 1.0,
        **options: Any,
    ) -> None:
        checks.within("sample_rate", sample_rate, 1)
        super().__init__(dim, class_counts, *arguments, **options)
        self.sample_rate = sample_rate
        self.updates: RowUpdates | None = None
        self.register_buffer("shard", torch.tensor(self._place()))
        for buffer in (self.covariance, self.seed):
            buffer.copy_(distributed.from_first(buffer.cpu()))

    def _new_weight(self, classes: int, dim: int) -> nn.Parameter:
        rank, ranks = distributed.rank(), distributed.ranks()
        if ranks == 1:
            return new_weight(classes, dim)
        if classes < ranks:
            raise ValueError(f"{classes} classes cannot be divided among {ranks} ranks")
        own = distributed.share(classes, rank, ranks)
        self.first_class = own.start
        # Ranks are often seeded alike, and their centres must not be.
        seed = int(torch.randint(2**62, ())) + rank
        return new_weight(
            len(own), dim, torch.Generator(torch.get_default_device()).manual_seed(seed)
        )

    def _place(self) -> list[int]:
        return [self.first_class, len(self.weight)]

    def update_sampled_rows_only(self, optimizer: torch.optim.Optimizer) -> None:
        """Makes the weight's gradient sparse, and `optimizer` leave the other centres alone.

        Without this a sampled step still reads and writes every centre. It suits optimisers whose
        state starts at zero and is kept for each element, such as SGD, Adam and AdamW.
        """
        self.updates = self.updates or RowUpdates(self.weight)
        self.updates.attach(optimizer)

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        progress: float | Tensor | None = None,
        *,
        reduction: str = "mean",
    ) -> Tensor:
        """With `reduction="none"`, the losses of all ranks' rows, in the order of the ranks."""
        checks.batch(embeddings, self.weight, labels)
        checks.reduction(reduction)
        (sizes,) = distributed.numbers([len(labels)], labels.device)
        embeddings, labels = (distributed.gather(x, sizes) for x in (embeddings, labels.long()))
        return super().forward(embeddings, labels, progress, reduction=reduction)

    def losses(self, rows: Rows) -> Tensor:
        return super().forward(rows.embeddings, rows.labels, rows.progress, reduction="none")

    def _loss(
        self,
        embeddings: Tensor,
        labels: Tensor,
        noise: Gaussian | Tensor | None,
        augment: Tensor | None,
        reduction: str,
    ) -> Tensor:
        checks.label_range(labels, len(self.class_counts))
        if self.shard.tolist() != self._place():
            raise RuntimeError(
                "this rank's centres were replaced by another's. Keep ShardedMarginHead outside "
                "DistributedDataParallel, and save it with whole_state_dict()"
            )
        weight, labels = self.weight, labels - self.first_class
        if self.training and self.sample_rate < 1:
            seed = hash((int(self.seed), int(self.step), self.first_class))
            chosen, labels = sample_classes(labels, len(weight), self.sample_rate, seed)
            weight = self.updates.take(chosen) if self.updates else weight.index_select(0, chosen)
        options: dict[str, Any] = {"margin": self.margin, "backend": self.backend}
        operands = self._operands(embeddings, weight)
        return reduce(
            sharded_losses(*operands, labels, noise, augment=augment, **options), reduction
        )

    def model_state(self) -> dict[str, Tensor]:
        return {key: value for key, value in self.state_dict().items() if key != "shard"}

    def whole_state_dict(self) -> dict[str, Tensor] | None:
        """On rank 0, the state with every centre, and None on the others. All must call it.

        It loads into an `AugmentedMarginHead`, and into this head on any number of ranks.
        """
        weight = distributed.gather_on_first(
            self.weight, len(self.class_counts), self.weight.device
        )
        return None if weight is None else self.model_state() | {"weight": weight}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        weight = state.get(f"{prefix}weight")
        if weight is not None and len(weight) == len(self.class_counts):
            state[f"{prefix}weight"] = weight.narrow(0, *self._place())
            state[f"{prefix}shard"] = torch.tensor(self._place())
        super()._load_from_state_dict(state, prefix, *rest)
