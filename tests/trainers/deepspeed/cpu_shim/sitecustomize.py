"""With no GPU, accelerate picks no backend and counts one process. This gives each rank gloo."""

import os

if "LOCAL_RANK" in os.environ:
    from accelerate.state import DistributedType, PartialState

    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
