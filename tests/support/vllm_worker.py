"""A stand-in for a second GPU: vLLM's own worker, with every rank on the first one."""

import os

from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker


class OneGpuWorker(Worker):
    def init_device(self):
        os.environ["NCCL_HOSTID"] = f"rank-{self.rank}"  # NCCL lets ranks share a GPU only if it takes them for hosts
        first = current_platform.device_id_to_physical_device_id(0)
        self.parallel_config.assigned_physical_gpu_ids = [first] * self.parallel_config.world_size
        super().init_device()

    def count_experts(self):
        """Those that this rank holds, in each of its layers."""
        return [len(weight) for name, weight in self.get_model().named_parameters() if name.endswith("w13_weight")]
