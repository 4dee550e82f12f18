DS_BUILD_OPS=0 pip install -q --no-deps --no-build-isolation deepspeed==0.19.6
# OpenRLHF installs a `tests` package, which would hide ours.
rm -r "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/tests"
