#!/usr/bin/env bash
# The GPU tests, then the benchmark of each GPU path. With an ACDC directory as its argument, also
# EPOCHS (default 10) epochs at paper scale. Results go to OUT (default outputs/gpu).
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
out=${OUT:-outputs/gpu}
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"
mkdir -p "$out"
status=0

"$python" -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'No GPU found.')" || exit 1
# Only the files with GPU tests: others import libraries that an offline machine may lack.
grep -rlE --include='test_*.py' 'mark.gpu|DEVICES' tests | xargs "$python" -m pytest -q -m gpu |
  tee "$out/tests.txt" || status=1

bench() {
  "$python" -m convformer bench -m trainer.device=cuda bench.steps=30 "$@" |
    tee -a "$out/bench.jsonl" || status=1
}
bench fix=convformer,none,layerscale,reattention,refiner
bench trainer.compile=false trainer.graph=false,true

if [ $# -gt 0 ]; then
  "$python" train.py -m fix=convformer,none "dataset.root=$1" "trainer.epochs=${EPOCHS:-10}" \
    | tee "$out/acdc.md" || status=1
fi
exit $status
