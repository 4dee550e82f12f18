DS_BUILD_OPS=0 pip install -q --no-deps --no-build-isolation deepspeed==0.19.6
# OpenRLHF and verl install a `tests` package, which would hide ours.
rm -r "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/tests"
for version in 0.5.7 0.6.4 0.8.11 0.10.1; do
    pip install -q --no-deps --target "$(dirname "$(command -v pip)")/../openrlhf-$version" "openrlhf==$version"
done
# verl's pin, which a test puts first on the path.
pip install -q --no-deps --target "$(dirname "$(command -v pip)")/../transformers-5.9" transformers==5.9.0
# The TRL that ms-swift pins, and the oldest that we admit.
for version in 0.29.1 1.6.0; do
    pip install -q --no-deps --target "$(dirname "$(command -v pip)")/../trl-$version" "trl==$version"
done
