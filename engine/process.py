"""The engine process: starts the engine, then runs its loop between the two sockets of `protocol.py`."""

import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable

import msgspec
import zmq

from paceline.engine.config import EngineConfig
from paceline.engine.errors import StartupError
from paceline.engine.protocol import Command, Event, Failed, commands_address, events_address

logger = logging.getLogger(__name__)


def _exit_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


def _serve(config: EngineConfig, commands: zmq.Socket[bytes], send: Callable[[Event], None]) -> None:
    # Steps come in every size, and fixed segments would fragment until a graph could not be captured.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    import torch  # slow, so it comes after the watch on the parent is set

    from paceline.engine.startup import start
    from paceline.kernels import runtime

    torch.set_grad_enabled(False)
    engine, ready = start(config)
    runtime.report_compiles(lambda kernel: logger.warning("A request waited for a kernel to compile: %s", kernel))
    gc.freeze()
    send(ready)
    decode = msgspec.msgpack.Decoder(Command).decode
    while True:
        wait_ms = 0 if engine.busy else None if engine.idle else 1
        while commands.poll(wait_ms):
            engine.handle(decode(commands.recv()))
            wait_ms = 0
        engine.step(send)


def main(folder: str, settings: str) -> int:
    # The API process decides when to stop, so that open requests can finish.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the watchdog asks for stacks
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("paceline").setLevel(logging.INFO)

    context = zmq.Context()
    commands, events = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    commands.connect(commands_address(folder))
    events.set_hwm(0)
    events.connect(events_address(folder))

    def send(event: Event) -> None:
        events.send(msgspec.msgpack.encode(event))

    try:
        _serve(msgspec.json.decode(settings, type=EngineConfig), commands, send)
    except StartupError as error:
        send(Failed(str(error)))
    except Exception as error:
        logger.exception("The engine failed.")
        send(Failed(f"The engine failed: {type(error).__name__}: {error}"))
    context.destroy(linger=2000)
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
