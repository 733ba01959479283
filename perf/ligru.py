"""Training a user-defined cell, beside the same equations as a loop in PyTorch."""

import torch

from perf import backward, ours
from perf.peers import PYTORCH
from perf.problem import Problem
from perf.timing import Contender, check_agreement
from perf.user_cells import LiGru
from rnnprims.torch import Recurrent

# A unit that rounding puts on the other side of relu's corner changes the gradients.
_TOLERANCE = 1e-2


class _Loop(torch.nn.Module):
    """One LiGRU layer on the parameters of `twin`, with one input product for all steps."""

    def __init__(self, twin: torch.nn.Module) -> None:
        super().__init__()
        self.twin = twin

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        named = dict(self.twin.named_parameters())
        bias = named["bias_l0"].flatten()
        recurrent = named["weight_hh_l0"].T
        h, outputs = x.new_zeros(x.shape[1], len(recurrent)), []
        for sums in torch.nn.functional.linear(x, named["weight_ih_l0"], bias).unbind():
            update, candidate = torch.addmm(sums, h, recurrent).chunk(2, dim=1)
            h = torch.lerp(candidate.relu(), h, update.sigmoid())
            outputs.append(h)
        return torch.stack(outputs), h


def contenders(problem: Problem, threads: int) -> dict[str, Contender]:
    torch.manual_seed(0)
    module = Recurrent(LiGru(), problem.shape.input_size, problem.shape.hidden_size)
    mine, theirs = (backward.contender(m, problem, threads) for m in (module, _Loop(module)))
    label = f"{problem.shape.name}, LiGRU against its loop"
    check_agreement(label, mine.outputs(), theirs.outputs(), _TOLERANCE)
    return {ours.NAME: mine, PYTORCH: theirs}
