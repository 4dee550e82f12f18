"""Real vLLM servers on the CPU."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress


class VllmServer:
    """It starts in the background, so that several can load at once."""

    def __init__(self, model, log, *flags):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self._url, self._log = f"http://127.0.0.1:{port}", log
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
        command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--enforce-eager"]
        command += ["--distributed-executor-backend", "uni"]
        cpu = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
        cpu["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # one process fewer to start
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command, env=os.environ | cpu, stdout=output, stderr=output, start_new_session=True
            )

    def wait(self):
        """Its URL, once it is ready."""
        while self._process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"{self._url}/health", timeout=30):
                return self._url
            time.sleep(0.5)
        raise RuntimeError(f"vLLM stopped:\n{self._log.read_text()[-6000:]}")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
