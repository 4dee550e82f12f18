# OpenRLHF, verl, ms-swift and the last TRL with PPO, on OpenRLHF's pins and without their GPU-only dependencies.
pip install -q torch==2.13.0
pip install -q transformers==5.15.0 ray==2.55.0 accelerate datasets einops fastapi peft pillow pylatexenc \
    requests torchdata uvicorn codetiming hydra-core tensordict==0.10.0 \
    psutil pytest pytest-timeout hypothesis sentencepiece uv \
    cryptography dacite json-repair msgspec
DS_BUILD_OPS=0 pip install -q --no-build-isolation deepspeed==0.19.6
pip install -q --no-deps openrlhf==0.11.2 trl==1.12.0 verl==0.9.1 ms-swift==4.6.0 modelscope modelscope-hub
# OpenRLHF and verl install a `tests` package, which would hide ours.
rm -r "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/tests"
for version in 0.5.7 0.6.4 0.8.11 0.10.1; do
    pip install -q --no-deps --target "$(dirname "$(command -v pip)")/../openrlhf-$version" "openrlhf==$version"
done
# verl's pin, which a test puts first on the path.
pip install -q --no-deps --target "$(dirname "$(command -v pip)")/../transformers-5.9" transformers==5.9.0
