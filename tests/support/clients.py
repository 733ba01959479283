"""A server whose clients come, go, change rows and send chunks of any length."""

import numpy as np


def serve_clients(net, reference, rng, events, compare, send=np.asarray, receive=np.asarray):
    """Compares each client with a stream of `reference` that it has to itself. Padding and empty
    rows get NaN. `send` and `receive` take arrays to the server and back."""
    desc, stream = net.desc, net.stream(2)
    clients = {row: reference.stream() for row in range(2)}

    def laid_out(sequence):
        return np.ascontiguousarray(sequence.swapaxes(0, 1) if desc.batch_first else sequence)

    def advance():
        steps = int(rng.integers(1, 6))
        x = rng.standard_normal((steps, stream.batch, desc.input_size), np.float32)
        lengths, sides = rng.integers(0, steps + 1, stream.batch), {}
        if getattr(desc.cell, "attention", False):
            sides["attention"] = rng.random(x.shape[:2], np.float32)
        is_padding = np.arange(steps)[:, None] >= lengths
        x[is_padding | ~np.isin(range(stream.batch), [*clients])] = np.nan
        sent = {name: send(side) for name, side in sides.items()}
        y = laid_out(receive(stream.step(send(laid_out(x)), lengths=lengths, **sent)))
        assert not y[is_padding].any()
        for row, alone in clients.items():
            own = np.s_[: lengths[row], row : row + 1]
            expected = alone.step(laid_out(x[own]), **{n: side[own] for n, side in sides.items()})
            compare(y[own], laid_out(expected))

    def empty_row():
        if len(clients) == stream.batch:
            stream.resize(stream.batch + int(rng.integers(1, 4)))
            return stream.batch - 1, True
        return int(rng.choice([row for row in range(stream.batch) if row not in clients])), False

    for event in rng.permutation(np.resize(["join", "move", "join", "leave"], events)):
        client = int(rng.choice([*clients]))
        if event == "join":
            row, is_new = empty_row()
            clients[row] = reference.stream()
            if not is_new:
                stream.reset([row])
        elif event == "move":
            row, _ = empty_row()
            stream.set_state([row], stream.get_state([client]))
            clients[row] = clients.pop(client)
        elif len(clients) > 1:
            compare(stream.get_state([client]), clients.pop(client).state)
            stream.resize(max(clients) + 1)
        advance()
    for row, alone in clients.items():
        compare(stream.get_state(np.arange(stream.batch) == row), alone.state)
