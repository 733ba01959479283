"""A file of torch.save names public names only."""

import io
import zipfile

import pytest

from rnnprims import cells
from tests.support.pickles import private_names
from tests.support.user_cells import Leaky

torch = pytest.importorskip("torch")
rt = pytest.importorskip("rnnprims.torch")


class Theirs(torch.nn.GRU):
    pass


class Ours(rt.GRU):
    pass


MODULES = {
    **{name: lambda name=name: getattr(rt, name)(5, 6) for name in rt.__all__ if name[0] in "GL"},
    "RNN": lambda: rt.RNN(5, 6),
    "RNNCell": lambda: rt.RNNCell(5, 6),
    "subclass": lambda: Ours(5, 6),
    "swapped subclass": lambda: rt.swap_modules(Theirs(5, 6)),
    "frozen": lambda: rt.swap_modules(torch.nn.LSTM(5, 6).eval(), frozen=True, dtype="int8"),
    "recurrent": lambda: rt.Recurrent(cells.Lstm(peephole=True), 5, 6),
    "user": lambda: rt.Recurrent(Leaky(0.25), 5, 6),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_saved_module_has_its_class_and_its_results(name):
    module, x = MODULES[name](), torch.randn(4, 5)
    with torch.no_grad():
        expected = module(x)  # whatever this leaves in the module must not be stored
        torch.save([module, rt.swap_modules], file := io.BytesIO())
        with zipfile.ZipFile(file) as archive:
            assert not private_names(archive.read("archive/data.pkl"))
        loaded, _ = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert type(loaded) is type(module)
        torch.testing.assert_close(loaded(x), expected, rtol=0, atol=0)
