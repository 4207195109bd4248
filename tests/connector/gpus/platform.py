"""vLLM's own CUDA platform, which picks the attention back ends, with its memory on the host."""

from . import absent

absent.install()

from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402

H100, B200 = DeviceCapability(9, 0), DeviceCapability(10, 0)


class Cuda(NonNvmlCudaPlatform):
    device_type = "cpu"
    dispatch_key = "CPU"
    capability = H100

    @classmethod
    def get_device_capability(cls, device_id=0):
        return cls.capability

    @classmethod
    def get_device_name(cls, device_id=0):
        return "NVIDIA H100" if cls.capability == H100 else "NVIDIA B200"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    @classmethod
    def device_count(cls):
        return 16

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def is_arch_support_pdl(cls):
        """Triton's interpreter has no dependent launches."""
        return False
