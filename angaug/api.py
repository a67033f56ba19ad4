"""The names of `import angaug` that need torch."""

from angaug.errors import BackendUnavailable as BackendUnavailable
from angaug.heads.augmented import AugmentedMarginHead as AugmentedMarginHead
from angaug.heads.sharded import ShardedMarginHead as ShardedMarginHead
from angaug.ops.functional import margin_logits as margin_logits
from angaug.ops.functional import margin_loss as margin_loss
from angaug.ops.margin import Margin as Margin
from angaug.ops.values import Gaussian as Gaussian
