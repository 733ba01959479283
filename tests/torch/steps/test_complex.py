"""Complex values may be anywhere in a step but in the recurrence."""

import pytest
import torch
from torch import fft

from rnnprims.cells import TraceError
from rnnprims.torch import scan
from rnnprims.torch.steps import capture
from tests.support.scans import check, leaf, loop

T, N, H = 3, 4, 4  # shapes alone would not tell rows from units
LENGTHS = [2, 0, 3, 1]
EMITTED = pytest.mark.usefixtures("without_kernels")


def filtered(v, w):
    spectrum = fft.rfft(v, 2 * H)
    spectrum[:, 3:] = 0
    return fft.irfft(spectrum.mul_(w[0, 0]))[:, :H]


def rescaled(v, w):
    z = v + w[0]
    with torch.no_grad():
        z *= 2
    return z.sin().real


# Of a real (N, H), and a complex (H, H) weight.
THROUGH_COMPLEX = {
    "parts": lambda v, w: (z := torch.exp(-v.exp() + 1j * v)).real * z.imag,
    "a spectrum": lambda v, w: fft.fft(v).abs() + fft.hfft(fft.ihfft(v) * w[0, :3]),
    "a filter": filtered,
    "a change without gradients": rescaled,
    "polar": lambda v, w: (torch.polar(v.exp(), v) + w).angle(),
    "a product": lambda v, w: (v.to(w.dtype) @ w.mH).real,
    "conjugates": lambda v, w: (z := v * w).conj().imag + (z.conj_physical() * z.conj()).real,
    "pairs": lambda v, w: torch.view_as_real(
        torch.view_as_complex(v.view(N, 2, 2)) * w[0, :2]
    ).flatten(1),
}


@EMITTED
@pytest.mark.parametrize("lengths", [None, LENGTHS])
@pytest.mark.parametrize("name", THROUGH_COMPLEX)
def test_complex_values_of_weights_of_x_and_for_y(name, lengths):
    function, u, pairs = THROUGH_COMPLEX[name], leaf(N, H), leaf(H, H, 2)

    def step(h, x):
        w = torch.view_as_complex(pairs)
        h = torch.tanh(h * function(u, w) + function(x, w))
        return h, function(h, w)

    check(step, leaf(N, H), leaf(T, N, H), [u, pairs], lengths=lengths)


def test_a_linear_recurrent_unit_on_the_kernels_is_recorded_only_once(monkeypatch):
    nu, theta, b, c = leaf(H), leaf(H), leaf(H, H, 2), leaf(H, H, 2)

    def step(h, x):
        decay = torch.exp(-nu.exp() + 1j * theta).conj()  # whose imaginary part is negated lazily
        u = x.cdouble() @ torch.view_as_complex(b)
        h = (
            decay.real * h[0] - decay.imag * h[1] + u.real,
            decay.real * h[1] + decay.imag * h[0] + u.conj().imag,
        )
        return h, (torch.complex(*h) @ torch.view_as_complex(c)).real

    problem = step, (leaf(N, H), leaf(N, H)), leaf(T, N, H), [nu, theta, b, c]
    check(*problem)
    monkeypatch.delattr(capture, "_record")
    theta.detach().add_(1)
    check(*problem, lengths=LENGTHS)


@EMITTED
def test_a_matrix_may_decay_by_complex_weights():
    rates = leaf(3, 5)

    def step(memory, x):
        decay, key = torch.exp(1j * rates - 0.5), fft.fft(x)
        memory = memory * decay.real + decay.imag * key.abs()[:, None]
        return memory, (memory * key.imag[:, None]).sum(2)

    check(step, leaf(N, 3, 5), leaf(T, N, 5), [rates], lengths=LENGTHS)


@EMITTED
@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_x_and_y_may_be_complex_and_a_number_may_change(lengths):
    init, xs = leaf(N, H), torch.randn(T, N, H, dtype=torch.cdouble, requires_grad=True)
    for turn, given in (1j, xs), (2 - 1j, xs.conj()):

        def step(h, x, turn=turn):
            return torch.tanh(h * x.imag + (turn * x).real), h * x

        found = [run(step, init, given, lengths=lengths)[1] for run in (scan, loop)]
        slopes = [torch.autograd.grad(ys, (init, xs), xs.detach()) for ys in found]
        torch.testing.assert_close(*zip(found, slopes, strict=True), rtol=0, atol=1e-9)


@pytest.mark.parametrize("complex_ones", ["neither", "carry", "init and carry"])
def test_a_complex_value_in_the_recurrence_is_refused_at_its_line(complex_ones):
    decay = leaf(H)

    def step(h, x):
        turned = h * torch.exp(1j * decay)
        return turned if "carry" in complex_ones else turned.real + x, None

    with pytest.raises(TraceError, match=r"complex value in the recurrence.*\n.*\n +turned = "):
        scan(step, leaf(N, H) * (1j if "init" in complex_ones else 1), leaf(T, N, H))


def test_a_complex_init_is_not_cast_to_a_real_carry():
    with pytest.raises(TraceError, match="complex value in the recurrence"):
        scan(lambda h, x: (h.abs() + x, None), torch.randn(N, H) * 1j, leaf(T, N, H))


def test_a_change_through_a_part_is_refused():
    def step(h, x):
        z = fft.fft(x)
        z.imag = x
        return h + z.abs(), None

    with pytest.raises(TraceError, match=r"view of another type.*torch\.complex"):
        scan(step, leaf(N, H), torch.randn(T, N, H))


@EMITTED
@pytest.mark.parametrize(
    "mixing", [lambda v: fft.fft(v, dim=0), lambda v: torch.view_as_complex(v.T.contiguous())]
)
def test_complex_values_that_mix_rows_are_refused_with_lengths(mixing):
    with pytest.raises(TraceError, match="mix the rows"):
        scan(lambda h, x: (h + mixing(x).abs(), h), leaf(2, H), leaf(T, 2, H), lengths=[1, 3])
