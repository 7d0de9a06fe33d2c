"""A script: random spans, kernels and waits on several streams and devices, from the seeds it is given."""

import json
import random
import sys

import torch

import otel_torch
from tests.clocks.truth import MS, SECOND, Witness
from tests.simcuda import controls


def run(seed, witness):
    choose = random.Random(seed)
    streams = [torch.cuda.default_stream(device) for device in (0, 1)]
    streams += [torch.cuda.Stream(device) for device in (0, 0, 1)]

    def block(depth):
        for _ in range(choose.randint(1, 4)):
            action = choose.random()
            if action < 0.45 and depth < 5:
                stream = choose.choice(streams) if choose.random() < 0.4 else torch.cuda.current_stream()
                with (
                    torch.cuda.device(stream.device),
                    torch.cuda.stream(stream),
                    witness.span(f"seed {seed}"),
                ):
                    block(depth + 1)
            elif action < 0.8:
                controls.kernel(int(10 ** choose.uniform(2, 9.5)))
            elif action < 0.87:
                torch.cuda.current_stream().wait_stream(choose.choice(streams))
            elif action < 0.97:
                controls.skip(int(10 ** choose.uniform(3, 9.5)))
            else:
                otel_torch.flush(0.003)  # has the resolver look while only some of the work is done

    for stream in streams:
        with torch.cuda.stream(stream):
            controls.kernel(choose.choice([1, MS, SECOND]))
    for _ in range(6):
        block(0)
        controls.drain(choose.choice(streams))
    controls.drain(*streams)
    assert otel_torch.flush(60)


def main():
    controls.state.drift_ppm, controls.state.tick_ns = int(sys.argv[1]), 32
    otel_torch.configure(stall_timeout=float("inf"))
    witness = Witness()
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        run(seed, witness)
    assert controls.state.host_syncs == 0
    print(json.dumps(witness.truths))


if __name__ == "__main__":
    main()
