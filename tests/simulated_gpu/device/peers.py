"""The other ranks. Only the first rank of each engine is real; driver/nccl.c has their part in NCCL's calls."""

import functools
import os
from unittest.mock import patch


def imagine_host_groups(c10d):
    """Python objects travel on the host, where a real group would wait for its other members."""
    new_group = c10d._new_group_with_tag

    def imagined_group(ranks=None, timeout=None, backend=None, *args, **kwargs):
        import torch.testing._internal.distributed.fake_pg  # noqa: F401

        alone = c10d.get_world_size() == 1 or c10d.get_backend() != "nccl"
        return new_group(ranks, timeout, "fake" if backend == "gloo" and not alone else backend, *args, **kwargs)

    def all_gather_object(object_list, obj, *_, **__):
        """Of tensor-parallel ranks, only the first lists results."""
        object_list[:] = [obj] + [[] if isinstance(obj, list) else obj] * (len(object_list) - 1)

    def gather_object(obj, object_gather_list, *_, **__):
        object_gather_list[:] = [obj] * len(object_gather_list)

    def scatter_object_list(scatter_object_output_list, scatter_object_input_list, *_, **__):
        scatter_object_output_list[0] = scatter_object_input_list[0]

    c10d._new_group_with_tag = imagined_group
    if int(os.environ["SIMULATED_GPU_ENGINE_RANKS"]) > 1:
        for collective in (all_gather_object, gather_object, scatter_object_list):
            setattr(c10d, collective.__name__, collective)


class _SymmetricMemory:
    """Every peer's buffer is this rank's own. There is no multicast, so sums go through NCCL."""

    multicast_ptr = 0

    def __init__(self, tensor, _group):
        self.tensor = tensor

    def barrier(self, channel=0):
        pass

    def get_buffer(self, _peer, shape, dtype, offset):
        return self.tensor.view(dtype).flatten()[offset:].view(shape)


def imagine_symmetric_memory(symmetric_memory):
    import torch

    symmetric_memory.empty = torch.empty
    symmetric_memory.rendezvous = _SymmetricMemory


def imagine_vllms_peers(parallel_state):
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * group.size()
    MessageQueue.wait_until_ready = lambda _: None

    def sum_on_the_host(group, table):
        """Data-parallel ranks describe their batches in a column each. The others' are as large as the first's."""
        return table.copy_(table[:, :1].clone()) if group.world_size > 1 else table

    parallel_state.GroupCoordinator.cpu_all_reduce_ = sum_on_the_host


def sample_for_all_ranks(data_parallel):
    """The first data-parallel rank also takes the requests of the others, which have no model."""
    data_parallel.DataParallelRanks.is_mine = lambda *_: True


def train_for_all_ranks(policy):
    """The first data-parallel replica also takes the samples of the others."""
    plan_packs = policy.plan_packs
    policy.plan_packs = lambda samples, tokens, _replicas, share: plan_packs(samples, tokens, 1, share)


def answer_for_all_ranks(samplers):
    """In the opening checks, the other ranks' logprobs and completions are the first's."""
    score = samplers.SamplerGroup.score
    generate_all = samplers.Replica.generate_all
    latest = {}  # the first rank's completions, by seed

    def score_or_imagine(self, texts):
        results = score(self, texts)
        return [results[0] if result is None else result for result in results]

    def generate_or_imagine(self, requests, decoding):
        if own := [request for request in requests if request.group == 0]:
            latest.update(zip((request.seed for request in own), generate_all(self, own, decoding), strict=True))
        return [latest[request.seed] for request in requests]

    samplers.SamplerGroup.score = score_or_imagine
    samplers.Replica.generate_all = generate_or_imagine


def imagine_shards(checkpoint):
    """Each other rank saves what the first has, as its own experts."""
    write = checkpoint.write

    def write_for_all(folder, state):
        part = write(folder, state)
        experts = {key: tensor for key, (tensor, offset) in state.items() if offset is not None}
        for rank in range(1, checkpoint.dist.get_world_size() if checkpoint.dist.get_backend() == "nccl" else 1):
            with patch.object(checkpoint, "dist", get_rank=lambda rank=rank: rank):
                theirs = write(folder, {key: (tensor, rank * len(tensor)) for key, tensor in experts.items()})
            part.checksums.update(theirs.checksums)
            for key, digests in theirs.digests.items():
                part.digests[key].update(digests)
        return part

    checkpoint.write = write_for_all


class Peer:
    """A rank that computes nothing. As a trainer, its experts have an adapter of zeros."""

    def __init__(self, setup):
        self.config = setup.config
        self.folder = setup.model_folder
        self.rank = setup.rank
        self.store = self._join(setup.rendezvous, setup.rank, setup.config.trainer.workers)

    def _join(self, rendezvous, member, size):
        import torch.distributed as dist

        return next(dist.rendezvous(rendezvous, member, size))

    @functools.cached_property
    def spec(self):
        from postrain.adapter.spec import AdapterSpec
        from postrain.models import read_architecture

        return AdapterSpec(read_architecture(self.folder, self.config.model.layers), self.config.lora)

    def adapter_shard(self, layers, probe=None):
        import torch

        from postrain.adapter.spec import Shard

        count = self.spec.architecture.experts.count // self.config.trainer.ep
        factors = {name: factor for name, factor in self.spec.factors_of(layers).items() if factor.per_expert}
        zero = torch.zeros((), dtype=torch.bfloat16)
        return Shard({name: zero.expand(count, *each.shape[1:]) for name, each in factors.items()}, self.rank * count)

    def open_channel(self, membership):
        self.member = membership.rank
        if not membership.via_ipc:
            self.channel = self._join(membership.rendezvous, membership.rank, membership.world_size)

    def post_adapter(self, layers, probe):
        from postrain.adapter.channel import ShardHeader

        shard = self.adapter_shard(layers)
        return ShardHeader(
            {name: each.shape for name, each in shard.tensors.items()}, shard.expert_offset, self.member, None
        )

    def audit(self):
        from postrain.memory.audit import Audit

        return Audit({}, [])

    def generate(self, new, steps):
        return {}

    def finish_save(self, wait):
        return True

    def __getattr__(self, method):
        return lambda *_: None


def imagine_actors(host):
    def first_rank_only(build):
        def build_or_imagine(self, setup, *rest):
            if setup.rank == 0:
                return build(self, setup, *rest)
            with self._building(setup):
                self._engine = Peer(setup)

        return build_or_imagine

    host.Host.import_trainer = first_rank_only(host.Host.import_trainer)
    host.Host.build_trainer = first_rank_only(host.Host.build_trainer)
    host.Host.build_sampler = first_rank_only(host.Host.build_sampler)
