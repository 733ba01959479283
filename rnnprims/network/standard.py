"""The networks of the three standard cells, which take their cell's options as keywords.

The keywords are spelled out for `help` and for editors. `tests/network/test_standard.py` holds them
to those of the cell and of `Network`.
"""

from __future__ import annotations

from rnnprims.cells import Gru, Lstm, Rnn
from rnnprims.cells.activations import Activations
from rnnprims.network.layers import Network
from rnnprims.runtime.hints import DType, Output, StateInput, WeightsInput


class RNN(Network[Output]):
    """A `Network` of `cells.Rnn`, the vanilla RNN: `y, h = net(x)`.

    x is (T, N, C), y is (T, N, H), or 2 H wide under "bi_concat", and h is (L * D, N, H). The
    arguments that are not listed here are `Network`'s.

    Args:
        activations: a name or a `cells.Activation`; "tanh" by default.
        reverse_activations: the same for the second direction, where it differs from the first.
        clip: the limit on each gate's whole pre-activation. None or 0 means no limit.
    """

    _saved_as = "RNN"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        activations: Activations | None = None,
        reverse_activations: Activations | None = None,
        clip: float | None = None,
        direction: str = "l2r",
        merge: str = "each_layer",
        bias: bool = True,
        skip_input: bool = False,
        batch_first: bool = False,
        dropout: float = 0.0,
        dtype: DType = "float32",
        weights: WeightsInput | None = None,
        seed: int | None = None,
        initial_state: StateInput | None = None,
        flip_output: bool | str = False,
        merge_output: str | None = None,
        engine: str = "cpu",
        fpmath: str = "strict",
    ) -> None:
        cell = Rnn(activations=activations, reverse_activations=reverse_activations, clip=clip)
        super().__init__(
            cell, input_size, hidden_size, num_layers, direction=direction, merge=merge, bias=bias,
            skip_input=skip_input, batch_first=batch_first, dropout=dropout, dtype=dtype,
            weights=weights, seed=seed, initial_state=initial_state, flip_output=flip_output,
            merge_output=merge_output, engine=engine, fpmath=fpmath,
        )  # fmt: skip


class LSTM(Network[tuple[Output, Output]]):
    """A `Network` of `cells.Lstm`: `y, (h, c) = net(x)`.

    x is (T, N, C), and y is (T, N, S), or 2 S wide under "bi_concat". h is (L * D, N, S) and c is
    (L * D, N, H). S is H unless there is a projection. The arguments that are not listed here are
    `Network`'s.

    Args:
        peephole: the input and forget gates also see the old c, and the output gate the new c.
        proj_size: S, the width to which h is projected. None or 0 means no projection.
        coupled: the forget gate is 1 minus the input gate; its own weights are unused.
        cell_clip: the limit on c. None or 0 means no limit.
        activations: those of the gates, the candidate and the output, or one for all, as names or
            `cells.Activation`s. By default "sigmoid", "tanh" and "tanh".
        reverse_activations: the same for the second direction, where it differs from the first.
        clip: the limit on each gate's whole pre-activation. None or 0 means no limit.
    """

    _saved_as = "LSTM"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        peephole: bool = False,
        proj_size: int | None = None,
        coupled: bool = False,
        cell_clip: float | None = None,
        activations: Activations | None = None,
        reverse_activations: Activations | None = None,
        clip: float | None = None,
        direction: str = "l2r",
        merge: str = "each_layer",
        bias: bool = True,
        skip_input: bool = False,
        batch_first: bool = False,
        dropout: float = 0.0,
        dtype: DType = "float32",
        weights: WeightsInput | None = None,
        seed: int | None = None,
        initial_state: StateInput | None = None,
        flip_output: bool | str = False,
        merge_output: str | None = None,
        engine: str = "cpu",
        fpmath: str = "strict",
    ) -> None:
        cell = Lstm(
            peephole=peephole, proj_size=proj_size, coupled=coupled, cell_clip=cell_clip,
            activations=activations, reverse_activations=reverse_activations, clip=clip,
        )  # fmt: skip
        super().__init__(
            cell, input_size, hidden_size, num_layers, direction=direction, merge=merge, bias=bias,
            skip_input=skip_input, batch_first=batch_first, dropout=dropout, dtype=dtype,
            weights=weights, seed=seed, initial_state=initial_state, flip_output=flip_output,
            merge_output=merge_output, engine=engine, fpmath=fpmath,
        )  # fmt: skip


class GRU(Network[Output]):
    """A `Network` of `cells.Gru`: `y, h = net(x)`.

    x is (T, N, C), y is (T, N, H), or 2 H wide under "bi_concat", and h is (L * D, N, H). The
    arguments that are not listed here are `Network`'s.

    Args:
        linear_before_reset: the reset gate scales `h U + b'`, as in PyTorch and cuDNN, and the
            bias has b' as a fourth row. Otherwise it scales h before the product.
        attention: AUGRU, whose update gate is scaled by 1 minus the call's `attention`, (T, N).
        activations: those of the gates and the candidate, or one for both, as names or
            `cells.Activation`s. By default "sigmoid" and "tanh".
        reverse_activations: the same for the second direction, where it differs from the first.
        clip: the limit on each gate's whole pre-activation. None or 0 means no limit.
    """

    _saved_as = "GRU"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        linear_before_reset: bool = True,
        attention: bool = False,
        activations: Activations | None = None,
        reverse_activations: Activations | None = None,
        clip: float | None = None,
        direction: str = "l2r",
        merge: str = "each_layer",
        bias: bool = True,
        skip_input: bool = False,
        batch_first: bool = False,
        dropout: float = 0.0,
        dtype: DType = "float32",
        weights: WeightsInput | None = None,
        seed: int | None = None,
        initial_state: StateInput | None = None,
        flip_output: bool | str = False,
        merge_output: str | None = None,
        engine: str = "cpu",
        fpmath: str = "strict",
    ) -> None:
        cell = Gru(
            linear_before_reset=linear_before_reset, attention=attention, activations=activations,
            reverse_activations=reverse_activations, clip=clip,
        )  # fmt: skip
        super().__init__(
            cell, input_size, hidden_size, num_layers, direction=direction, merge=merge, bias=bias,
            skip_input=skip_input, batch_first=batch_first, dropout=dropout, dtype=dtype,
            weights=weights, seed=seed, initial_state=initial_state, flip_output=flip_output,
            merge_output=merge_output, engine=engine, fpmath=fpmath,
        )  # fmt: skip
