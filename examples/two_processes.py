"""One run whose chains are divided between two processes, which talk through ``jax.distributed``.

    python examples/two_processes.py

Both processes make the same call, tune one kernel together, and get all of the draws. On a
cluster, start ``work`` once on each machine, with the address of the first.
"""

import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc

NUM_PROCESSES = 2
COUNTS = np.array([3, 7, 4, 6, 2, 5, 8, 5])


def logdensity(rate, counts):
    """Poisson counts with an Exp(1) prior. The posterior is Gamma(41, 9), whose mean is 4.556."""
    return jnp.sum(counts * jnp.log(rate) - rate) - rate


def estimate_rate(num_chains, counts=COUNTS):
    samples = jmcmc.sample(
        jax.random.key(0),
        logdensity,
        1.0,
        args=(counts,),
        support=jmcmc.support.positive,
        num_chains=num_chains,
        num_draws=200,
        devices=jax.devices(),  # Those of all processes.
    )
    return {
        "ok": bool(samples.ok),
        "step_size": float(np.exp(samples.kernel.log_step_size)),
        "draws": np.asarray(samples.draws),
    }


def work(address, process_id, task, *arguments):
    jax.distributed.initialize(address, NUM_PROCESSES, process_id, coordinator_bind_address=address)
    result = task(*arguments)
    jax.distributed.shutdown()
    return result


def in_each_process(task, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    with ProcessPoolExecutor(NUM_PROCESSES, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(work, address, process_id, task, *arguments)
            for process_id in range(NUM_PROCESSES)
        ]
        return [job.result() for job in jobs]


def main(num_chains=64):
    results = in_each_process(estimate_rate, num_chains)
    for process_id, result in enumerate(results):
        print(
            f"Process {process_id}: mean {result['draws'].mean():.3f}, "
            f"step size {result['step_size']:.3f}, ok {result['ok']}"
        )
    return results


if __name__ == "__main__":
    main()
