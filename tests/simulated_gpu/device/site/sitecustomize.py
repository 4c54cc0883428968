"""Python runs this as it starts, in every process of a simulated node. Each part is installed with its library."""

import importlib
import importlib.abc
import importlib.util
import sys

import tests.support.tracing.sitecustomize  # noqa: F401  # which this file hides from Python

# After the module on the left is imported, this function of the package `device` is called with it.
PARTS = {
    "torch": "operators:install",
    "torch.distributed.distributed_c10d": "peers:imagine_host_groups",
    "torch.distributed._symmetric_memory": "peers:imagine_symmetric_memory",
    "torch.nn.attention.bias": "cuda_only:allow_causal_bias",
    "triton.runtime.jit": "triton_kernels:install",
    "triton.runtime.autotuner": "triton_kernels:skip_autotuning",
    "tilelang.jit": "tilelang_kernels:install",
    "vllm.distributed.parallel_state": "peers:imagine_vllms_peers",
    "vllm.distributed.device_communicators.cuda_wrapper": "vllm_kernels:use_this_runtime",
    "vllm.v1.worker.gpu_worker": "vllm_kernels:install",
    "postrain.cluster.host": "peers:imagine_actors",
    "postrain.cluster.samplers": "peers:answer_for_all_ranks",
    "postrain.sampler.data_parallel": "peers:sample_for_all_ranks",
    "postrain.trainer.policy": "peers:train_for_all_ranks",
    "postrain.trainer.checkpoint": "peers:imagine_shards",
}


class AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self):
        self.searching = set()

    def find_spec(self, name, path, target=None):
        if name not in PARTS or name in self.searching:
            return None
        self.searching.add(name)
        spec = importlib.util.find_spec(name)
        self.searching.remove(name)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            part, _, function = PARTS[name].partition(":")
            getattr(importlib.import_module(f"tests.simulated_gpu.device.{part}"), function)(module)

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, AfterImport())
