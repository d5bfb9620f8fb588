"""Times `outgate serve` through E2B's Python SDK. Its argument is the number of rounds.

It prints one JSON object, with each measure's samples.
"""

import asyncio
import json
import sys
import time

from e2b import AsyncSandbox, Sandbox

AT_ONCE = 100
CALLERS = 8


def first_output() -> float:
    """Milliseconds from `create` until the first command has ended, with its output."""
    # So that the kernel has removed the last sandbox's links.
    time.sleep(0.3)
    started = time.perf_counter()
    box = Sandbox.create()
    said = box.commands.run("echo ready").stdout
    taken = time.perf_counter() - started
    assert said == "ready\n" and box.kill()
    return taken * 1e3


def round_trips(count: int) -> list[float]:
    """Milliseconds for each of so many commands in one sandbox."""
    box, samples = Sandbox.create(), []
    for number in range(count):
        started = time.perf_counter()
        said = box.commands.run(f"echo {number}").stdout
        samples.append((time.perf_counter() - started) * 1e3)
        assert int(said) == number
    box.kill()
    return samples


async def start(callers: int) -> float:
    """Seconds until AT_ONCE sandboxes run, and each has answered, with so many callers."""
    turns = asyncio.Semaphore(callers)

    async def start_one(number: int) -> AsyncSandbox:
        async with turns:
            box = await AsyncSandbox.create(request_timeout=300)
            assert int((await box.commands.run(f"echo {number}")).stdout) == number
            return box

    started = time.perf_counter()
    boxes = await asyncio.gather(*map(start_one, range(AT_ONCE)))
    taken = time.perf_counter() - started
    assert all(await asyncio.gather(*(box.is_running() for box in boxes)))
    assert all(await asyncio.gather(*(box.kill() for box in boxes)))
    await asyncio.sleep(3)
    return taken


async def crowds(rounds: int) -> dict[str, list[float]]:
    return {
        "at_once": [await start(AT_ONCE) for _ in range(rounds)],
        "rate": [AT_ONCE / await start(CALLERS) for _ in range(rounds)],
    }


def main(rounds: int) -> None:
    first_output()
    alone = {
        "first_output": [first_output() for _ in range(4 * rounds)],
        "round_trip": round_trips(40 * rounds),
    }
    print(json.dumps(alone | asyncio.run(crowds(rounds))))


main(int(sys.argv[1]))
