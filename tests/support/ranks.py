"""Runs a function on every rank of a trainer or a sampler, each forked from a process that has imported it."""

import gc
import importlib
import multiprocessing
import os
import pickle
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing.connection import wait

import torch

from postrain.errors import PostrainError

KV_CACHE_BYTES = 1 << 24
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "OMP_NUM_THREADS": "1",
}


def _work(pipe, jobs, job, build, args):
    torch.set_num_threads(1)
    try:
        engines = [jobs.build(*build)] if build[0] else []
        result = getattr(jobs, job)(*engines, *args)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    except PostrainError as error:
        result = error
    except BaseException:
        result = RuntimeError(traceback.format_exc())
    pipe.send_bytes(pickle.dumps(result))
    pipe.recv_bytes()  # stay until the parent ends us, so that no peer fails first because we left


@cache
def _prepared(module):
    """Does once what every rank would do for some seconds after its fork."""
    from numba.core.registry import cpu_target

    jobs = importlib.import_module(module)
    importlib.import_module("postrain.nvfp4.cpu")
    cpu_target.target_context.refresh()
    gc.freeze()
    return jobs


def _fork_ranks(module, count, job, config, folder, device, pickled_args):
    os.environ.update(ENVIRONMENT, CUDA_VISIBLE_DEVICES="-1")
    jobs = _prepared(module)
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        pipes = []
        processes = []
        results = {}
        try:
            for rank in range(count):
                ours, theirs = context.Pipe()
                build = (config, folder, device, rank, f"file://{scratch}/store")
                processes.append(
                    context.Process(target=_work, args=(theirs, jobs, job, build, pickle.loads(pickled_args)))
                )
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = wait(waiting, timeout=300)
                assert ready, "the ranks hang"
                for pipe in ready:
                    results[pipe] = pipe.recv_bytes()
                    if isinstance(error := pickle.loads(results[pipe]), Exception):
                        raise error
            return [results[pipe] for pipe in pipes]
        finally:
            for process in processes:
                process.kill()
                process.join()


@cache
def _parent(_module):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _work_on_a_gpu(pipe, module, job, build, pickled_args):
    os.environ.update(ENVIRONMENT, POSTRAIN_TEST_DEVICE=build[2])
    _work(pipe, importlib.import_module(module), job, build, pickle.loads(pickled_args))


def _spawn_rank(module, job, config, folder, device, pickled_args):
    """A process that has used CUDA cannot fork. Like an actor, this one is killed and never shuts its engine down."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as scratch:
        build = (config, folder, device, 0, f"file://{scratch}/store")
        process = context.Process(target=_work_on_a_gpu, args=(theirs, module, job, build, pickled_args))
        process.start()
        theirs.close()
        try:
            assert ours.poll(timeout=1200), "the rank hangs"  # a first start compiles kernels
            result = pickle.loads(ours.recv_bytes())
        finally:
            process.kill()
            process.join()
    if isinstance(result, Exception):
        raise result
    return result


def _run(module, count, job, config, folder, args, device):
    if device != "cpu":
        return [_spawn_rank(module, job, config, folder, device, pickle.dumps(args))]
    future = _parent(module).submit(_fork_ranks, module, count, job, config, folder, device, pickle.dumps(args))
    return [pickle.loads(result) for result in future.result()]


def on_trainers(job, config, folder, *args, device="cpu"):
    """The result of `trainer_jobs.<job>(trainer, *args)` on each rank. The first error is raised here."""
    return _run("tests.support.trainer_jobs", config.trainer.workers, job, config, folder, args, device)


def on_samplers(job, config, folder, *args, device="cpu"):
    """The same for `sampler_jobs`."""
    return _run("tests.support.sampler_jobs", config.rollout.ranks, job, config, folder, args, device)


def in_process_of(side, job, *args):
    """Runs `<side>_jobs.<job>(*args)` where that side's engine is imported, but none is built."""
    return _run(f"tests.support.{side}_jobs", 1, job, None, None, args, "cpu")[0]
