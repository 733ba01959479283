from unittest import mock

import pytest

from rnnprims.conf import target
from rnnprims.conf.target import INSTRUCTION_SETS, host_target
from rnnprims.runtime import system

X86 = "x86_64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("best", "triple", "features"),
    [
        ("portable", X86, "+sse2,+avx,-avx2"),
        ("portable", X86, "+avx2,-fma,+f16c"),
        ("avx2", X86, "+avx2,+fma,+f16c,+avx512f,-avx512bw"),
        ("avx2_vnni", X86, "+avx2,+fma,+f16c,+avxvnni"),
        ("avx512", X86, "+avx2,+fma,+f16c,+avx512f,+avx512bw,-avx512vnni"),
        ("avx512_vnni", X86, "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vnni"),
        ("avx512_bf16", X86, "+avx512f,+avx512bw,+avx512vnni,+avx512bf16,-amx-bf16"),
        ("neon", "arm64-apple-darwin", ""),
        ("neon_dot", "aarch64-unknown-linux-gnu", "+neon,+dotprod"),
        ("portable", "riscv64-unknown-linux-gnu", "+v"),
    ],
)
def test_the_best_set_that_the_cpu_has_is_chosen(best, triple, features, monkeypatch):
    monkeypatch.setattr(target, "host_cpu", lambda: (triple, "", features))
    assert target._best_instruction_set.__wrapped__(wants_amx=True) == best


@pytest.mark.parametrize(
    ("wanted", "granted", "best"),
    [(True, True, "avx512_amx"), (True, False, "avx512_vnni"), (False, True, "avx512_vnni")],
)
def test_amx_is_requested_only_if_wanted_and_its_cpus_never_get_vdpbf16ps(
    wanted, granted, best, monkeypatch
):
    features = ",".join(f"+{need}" for need in INSTRUCTION_SETS["avx512_amx"].needs)
    monkeypatch.setattr(target, "host_cpu", lambda: (X86, "", features))
    monkeypatch.setattr(system, "request_amx", request := mock.Mock(return_value=granted))
    assert target._best_instruction_set.__wrapped__(wanted) == best
    assert request.called == wanted


def test_the_environment_can_choose_another_sets_tiles(monkeypatch):
    for name, chosen in INSTRUCTION_SETS.items():
        monkeypatch.setenv("RNNPRIMS_ISA", name)
        assert (host_target().name, host_target().tiles) == (name, chosen.tiles)
    monkeypatch.setenv("RNNPRIMS_ISA", "sve")
    with pytest.raises(ValueError, match=r"^RNNPRIMS_ISA: expected one of .*avx2"):
        host_target()
