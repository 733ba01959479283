"""First use imports and compiles. Neither a fork, a signal nor gevent may catch it halfway."""

import pytest

from tests.support import isolation

USES = """
net, x = rp.LSTM(3, 4), np.ones((2, 1, 3))
net(x.tolist(), lengths=[1]), net.stream().step(x[0]), net.vjp(x)[1](np.ones((2, 1, 4)))
net.quantize(x)(x), net.astype("bfloat16")(x), str(rp.PrimitiveDesc(net.desc))
rp.LSTM(3, 4, flip_output=True)(x)
net(np.ones((2, 1, 3), "f4")[::-1], out=np.ones((2, 1, 4), "f2"))
pickle.loads(pickle.dumps(net))(x), net(x[:, 0], batch_sizes=[1, 1])
net.save(sys.argv[1]), rp.load(sys.argv[1])(x)
rp.RNN(1, 1)(np.zeros((1 << 25, 0, 1))), rp.RNN(4200, 4200, seed=0)
"""
# A fork runs these hooks, the last registered first, so ours runs once rnnprims's has let it go.
FORK_DURING_EACH_IMPORT = """
import os, pickle, sys, threading, time
allowed = threading.Event()
os.register_at_fork(before=allowed.set)
import numpy as np, rnnprims as rp
unguarded, forker = [], threading.Thread()

def fork():
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)

def try_to_fork(event, arguments):
    global forker
    if event == "import":
        if allowed.is_set() or not forker.is_alive():
            allowed.clear()
            (forker := threading.Thread(target=fork)).start()
            time.sleep(0.02)
        time.sleep(0.001)
        unguarded.extend(arguments[:1] if allowed.is_set() else ())

sys.addaudithook(try_to_fork)
{}
assert forker.ident and not unguarded, unguarded
"""


@pytest.mark.posix
def test_a_fork_waits_for_every_import_on_first_use(tmp_path):
    code = FORK_DURING_EACH_IMPORT.format(USES)
    isolation.finish(isolation.start("-c", code, tmp_path / "net.npz"))


INTERRUPTED = """
import random, signal, sys, numpy as np, rnnprims as rp
from rnnprims import reference
name, module = sys.argv[1:]
pending = [getattr(signal, name)]

def interrupt(event, arguments):
    if event == "import" and arguments[0].startswith(module) and pending:
        signal.raise_signal(pending.pop())

signal.signal(pending[0], signal.default_int_handler)
sys.addaudithook(interrupt)
try:
    rp.GRU(3, 4)(np.ones((2, 1, 3)))
    from rnnprims.cpu import gemm
    from rnnprims.jit import executors
    executors.load(gemm.ceil_div)  # which no build has compiled
    sys.exit("the signal was lost")
except KeyboardInterrupt:
    assert signal.getsignal(getattr(signal, name)) is signal.default_int_handler
import numba
assert numba.njit(lambda a: a.sum())(np.ones(3)) == 3
if module == "numba.core.cpu":  # one whole compilation is enough
    net, x = rp.GRU(3, 4), np.ones((2, 1, 3))
    assert np.allclose(net(x)[0], reference.forward(net.desc, net.weights, x)[0], atol=1e-6)
"""


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("SIGINT", "numba.core.cpu"),
        ("SIGTERM", "llvmlite.binding.value"),
        ("SIGINT", "numba.cpython.listobj"),  # which the first compilation imports
    ],
)
def test_a_signal_during_first_use_is_raised_and_spoils_nothing(name, module, tmp_path):
    cold = {"RNNPRIMS_CACHE_DIR": tmp_path}
    isolation.finish(isolation.start("-c", INTERRUPTED, name, module, env=cold))


GEVENT = """
from gevent import monkey; monkey.patch_all()
import gevent, gevent.event, tracemalloc, numpy as np, rnnprims as rp
x = np.ones((50, 32, 8), np.float32)
kinds = [rp.LSTM, rp.GRU, rp.RNN] * 3
found = gevent.get_hub().threadpool.map(lambda kind: kind(8, 300, seed=0)(x)[0], kinds)
assert all(np.array_equal(y, kind(8, 300, seed=0)(x)[0]) for kind, y in zip(kinds, found))

net, idle = rp.LSTM(8, 512), gevent.event.Event()
net(x[:3])
tracemalloc.start()
greenlets = [gevent.spawn(lambda: (net(x[:3]) and None, idle.wait())) for _ in range(100)]
gevent.idle()
assert tracemalloc.get_traced_memory()[0] < 10 << 20
"""


def test_gevents_threads_share_first_use_and_its_greenlets_share_scratch():
    isolation.finish(isolation.start("-c", GEVENT), 90)


HANDLERS = """
import faulthandler, signal, sys, rnnprims as rp
seen = []
signal.signal(signal.SIGTERM, lambda *_: seen.append("term"))
faulthandler.register(signal.SIGTERM, sys.stdout, chain=True)

def interrupt(event, arguments):
    if event == "import" and arguments[0] == "llvmlite.binding" and not seen:
        seen.append("sent")
        signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGTERM)

sys.addaudithook(interrupt)
try:
    rp.GRU(3, 4)
except KeyboardInterrupt:
    signal.raise_signal(signal.SIGTERM)
assert seen == ["sent", "term", "term"], seen
"""


@pytest.mark.posix
def test_first_use_loses_no_signal_and_no_handler_that_c_code_has_installed():
    assert isolation.finish(isolation.start("-c", HANDLERS)).count("most recent call first") == 2
